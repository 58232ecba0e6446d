import copy
import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from test_training import StopAt
from toys import COLORS, PLAIN, small_network, write_color_folders, write_parquet

from tintproof import InputError, export, harden, load_data, load_model, load_report
from tintproof.data.sources import open_data
from tintproof.defense import loop
from tintproof.defense.evaluation import divide
from tintproof.models.folder import read_shield
from tintproof.models.shield import SHIPPED_SHIELD

IMAGES = torch.rand(7, 3, 8, 8, generator=torch.Generator().manual_seed(0))
QUICK = {"attacks": "bgr", "batch_size": 8, "device": "cpu"}


def same(one, other):
    return all(torch.equal(value, other.state_dict()[key]) for key, value in one.state_dict().items())


@pytest.fixture
def custom():
    torch.manual_seed(0)
    return load_model(small_network().eval(), preprocessing=PLAIN, classes=COLORS)


def test_the_shipped_shield_needs_no_data_and_says_so(custom, tmp_path):
    result = harden(custom, out=tmp_path / "m")
    assert (result.comparison, result.note.startswith("Not audited")) == (None, True)
    assert same(result.model.shield, read_shield(SHIPPED_SHIELD))
    with pytest.raises(InputError, match="needs training images"):
        harden(custom, out=tmp_path / "n", method="finetune")


@pytest.mark.parametrize("method", ["shield", "finetune", "both"])
def test_each_method_changes_its_own_part_and_never_the_source(custom, colors, tmp_path, method):
    before = copy.deepcopy(custom)
    result = harden(custom, colors, out=tmp_path / "m", method=method, **QUICK)
    assert same(custom, before)
    assert custom.shield is None
    assert same(result.model.network, before.network) == (method == "shield")
    assert (result.model.shield is None) == (method == "finetune")
    assert method == "finetune" or not same(result.model.shield, read_shield(SHIPPED_SHIELD))

    reloaded = load_model("toys:small_network", tmp_path / "m")
    assert torch.allclose(reloaded(IMAGES), result.model(IMAGES), atol=1e-5)
    assert load_report(tmp_path / "m/audits/after").provenance.model.fingerprint == reloaded.fingerprint()
    assert result.note in result.page.read_text("utf-8")
    with pytest.raises(InputError, match=r"package.module:factory --weights"):
        load_model(tmp_path / "m")


def test_a_timm_model_becomes_a_folder_that_loads_by_itself(tmp_path):
    source = load_model(timm.create_model("test_resnet", num_classes=3).eval(), preprocessing=PLAIN, classes=COLORS)
    hardened = harden(source, out=tmp_path / "m").model
    assert torch.allclose(load_model(tmp_path / "m")(IMAGES), hardened(IMAGES), atol=1e-5)
    with pytest.raises(InputError, match="which is an input"):
        harden(tmp_path / "m", out=tmp_path / "m", overwrite=True)


def test_a_timm_model_edited_by_hand_is_stored_as_weights(tmp_path):
    network = timm.create_model("test_resnet", num_classes=3)
    network.act1 = torch.nn.Tanh()
    harden(load_model(network, preprocessing=PLAIN), out=tmp_path / "m")
    assert json.loads((tmp_path / "m/tintproof.json").read_text())["base"] == "weights"


def test_without_labels_a_finetune_learns_the_originals_clean_answers(tmp_path):
    linear = torch.nn.Linear(3, 3)
    linear.load_state_dict({"weight": 10 * torch.eye(3), "bias": torch.zeros(3)})
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), linear)
    reds = write_color_folders(tmp_path / "data", 60, ["red"]) / "red"
    recipe = {"optimizer": "adamw", "learning_rate": 0.5, "epochs": 10}
    model = load_model(network, preprocessing=PLAIN)
    result = harden(model, reds, out=tmp_path / "m", method="finetune", augment="bgr", recipe=recipe, **QUICK)
    assert (result.comparison.attacks["bgr"].before, result.comparison.attacks["bgr"].after) == (1, 0)
    assert result.comparison.clean_answers_changed == 0


def test_resuming_inside_either_stage_ends_with_the_same_weights(custom, colors, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    options = {"method": "both", "epochs": 2, **QUICK}
    straight = harden(custom, colors, out=tmp_path / "straight", **options).model
    for steps in (4, 8):
        with pytest.raises(KeyboardInterrupt):
            harden(custom, colors, out=tmp_path / "m", progress=StopAt(steps), **options)
    assert same(harden(custom, colors, out=tmp_path / "m", progress=StopAt(5), **options).model, straight)


def divided(data, eval_data=None):
    return divide(open_data(data), None, eval_data and open_data(eval_data), 0, lambda images: images)


def test_audits_on_the_datas_own_split(tmp_path):
    write_parquet(tmp_path / "train.parquet", [0, 1, 2] * 2)
    write_parquet(tmp_path / "test.parquet", [0, 1, 2], first_seed=50)
    division = divided(tmp_path)
    assert (division.training.split, len(division.training), division.evaluation.split) == ("train", 6, "test")


def test_holds_images_out_and_says_that_the_model_may_have_seen_them(colors):
    division = divided(colors)
    assert sorted([*division.training.ids, *division.evaluation.ids]) == load_data(colors).ids
    assert (len(division.evaluation), "may have seen" in division.note) == (6, True)


def test_never_trains_on_an_image_that_it_audits_on(colors, tmp_path):
    division = divided(colors, write_color_folders(tmp_path / "copies", 4))
    assert (len(division.training), division.training.passed_over) == (18, {"also among the audited images": 12})
    with pytest.raises(InputError, match="too few images"):
        divided(colors, colors)


def test_onnx_gives_the_same_answers_at_any_batch_size(custom, tmp_path):
    resized = load_model(custom, preprocessing={"size": (40, 52), "mean": 0.4, "std": (0.2, 0.3, 0.4)})
    model = harden(resized, out=tmp_path / "m").model
    path = export(model, tmp_path / "deploy/model.onnx")
    session = onnxruntime.InferenceSession(path)
    images = torch.nn.functional.interpolate(IMAGES, (40, 52), mode="bilinear")
    for batch in (images, images[:1], images.mean(1, keepdim=True).repeat(1, 3, 1, 1)):
        assert np.allclose(session.run(None, {"images": batch.numpy()})[0], model(batch).detach(), atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["tintproof"])["classes"] == list(COLORS)
    assert list(path.parent.iterdir()) == [path]
    assert b"site-packages" not in path.read_bytes()
    with pytest.raises(InputError, match="--overwrite"):
        export(model, path)
