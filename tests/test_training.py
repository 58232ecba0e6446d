import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from toys import COLORS, PLAIN, write_color_folders

import tintproof
from tintproof import Batch, InputError, audit, load_model, train
from tintproof.attacks.ccp import CCPVariable
from tintproof.models.classes import CIFAR10
from tintproof.models.front_ends import shipped_shield
from tintproof.training import loop
from tintproof.training import network as precision
from tintproof.training.augment import move, recolor
from tintproof.training.loop import orthogonalize
from tintproof.training.recipe import resolve_recipe

SMALL = {"epochs": 2, "batch_size": 10, "preprocessing": {"size": 16}, "device": "cpu"}


class StopAt(tintproof.Progress):
    def __init__(self, step):
        self.left, self.training = step, False

    def start(self, stage, total, done=0):
        self.training = stage.startswith("Training")

    def advance(self, steps=1):
        self.left -= self.training
        if not self.left:
            raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def _checkpoint_every_step(monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)


def step_of(epoch, copies=0):
    pixels = torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    batch = Batch(pixels.repeat(200, 1, 1, 1), None, [str(number) for number in range(200)])
    return loop.Step(batch, 0, epoch, 0, np.full(200, copies))


def recolored(step, **fields):
    return recolor(step.batch.pixels, step, resolve_recipe("scratch", fields), [CCPVariable()])


def test_ccp_draws_afresh_every_epoch():
    first, second = (recolored(step_of(epoch), color_share=1) for epoch in (0, 1))
    assert len(torch.cat([first, second]).unique(dim=0)) == 400
    changed = (recolored(step_of(0), color_share=0.25) != step_of(0).batch.pixels).flatten(1).any(1)
    assert 30 < changed.sum() < 70


def test_the_papers_fixed_copy_never_changes():
    original, copy, later = (
        recolored(step, color_draws="fixed-copy") for step in (step_of(0), step_of(0, 1), step_of(5, 1))
    )
    assert torch.equal(original, step_of(0).batch.pixels)
    assert torch.equal(copy, later)
    assert len(copy.unique(dim=0)) == 200


def test_a_fixed_copy_doubles_the_epoch(colors, tmp_path):
    totals = {}

    class Totals(tintproof.Progress):
        def start(self, stage, total, done=0):
            totals[stage] = total

    train("cifar_resnet20", colors, tmp_path / "m", recipe={"color_draws": "fixed-copy"}, progress=Totals(), **SMALL)
    assert totals["Training the network"] == 2 * 2 * 30 / 10


def test_flips_alternate_and_shifts_stay_in_reach():
    flips = resolve_recipe("scratch", {"flip": True, "shift": 0})
    assert torch.equal(move(step_of(0), flips), move(step_of(1), flips).flip(-1))
    shifted = move(step_of(0), resolve_recipe("scratch", {"flip": False, "shift": 0.125}))
    assert len(shifted.unique(dim=0)) == 9


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalizing_approaches_the_polar_factor(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.cosine_similarity(orthogonalize(matrix).flatten(), (left @ right).flatten(), 0) > 0.97


def test_a_trained_folder_has_learned_and_opens_in_timm(colors, tmp_path):
    model = train("cifar_quicknet", colors, tmp_path / "m", defense="none", **SMALL | {"epochs": 4})
    unseen = write_color_folders(tmp_path / "unseen", first_seed=100)
    assert audit(tmp_path / "m", unseen, attacks="identity").clean.accuracy == 1
    assert model.classes == tuple(sorted(COLORS))
    theirs = timm.create_model(f"local-dir:{tmp_path / 'm'}", pretrained=True)
    assert torch.equal(theirs.linear.weight, model.network.linear.weight)
    assert theirs.pretrained_cfg["input_size"] == (3, 16, 16)


@pytest.mark.parametrize("architecture", ["cifar_quicknet", "cifar_resnet20"])
def test_resuming_ends_with_the_same_weights(colors, tmp_path, architecture):
    straight = train(architecture, colors, tmp_path / "straight", **SMALL)
    for steps in (2, 2):
        with pytest.raises(KeyboardInterrupt):
            train(architecture, colors, tmp_path / "m", progress=StopAt(steps), **SMALL)
    # Only two steps are left, so this would stop if it started over.
    assert (
        train(architecture, colors, tmp_path / "m", progress=StopAt(3), **SMALL).fingerprint() == straight.fingerprint()
    )
    assert not list((tmp_path / "m").glob(".*"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_kill_as_a_checkpoint_is_made(colors, tmp_path):
    script = f"""
import os, signal, torch, tintproof, tintproof.training.loop as loop
loop.SECONDS_BETWEEN_CHECKPOINTS, save = 0, torch.save
def save_or_die(state, file):
    if state["step"] == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    save(state, file)
torch.save = save_or_die
tintproof.train("cifar_resnet20", {str(colors)!r}, {str(tmp_path / "m")!r}, **{SMALL})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    resumed = train("cifar_resnet20", colors, tmp_path / "m", progress=StopAt(4), **SMALL)
    assert resumed.fingerprint() == train("cifar_resnet20", colors, tmp_path / "straight", **SMALL).fingerprint()


@pytest.mark.parametrize(
    ("change", "named"),
    [({"epochs": 3}, "epochs was 2, now 3"), ({"seed": 1}, "seed"), ({"limit": 20}, "data"), ({"scale": 1}, "attacks")],
)
def test_other_settings_do_not_resume(colors, tmp_path, change, named):
    with pytest.raises(KeyboardInterrupt):
        train("cifar_resnet20", colors, tmp_path / "m", progress=StopAt(1), **SMALL)
    with pytest.raises(InputError, match=f"other settings.*{named}.*--overwrite"):
        train("cifar_resnet20", colors, tmp_path / "m", **SMALL | change)
    assert train("cifar_resnet20", colors, tmp_path / "m", overwrite=True, **SMALL | change).classes


@pytest.mark.parametrize(("augment", "used"), [((), "fgsm"), ("noise", "noise"), ("pgd:steps=2", "pgd")])
def test_adversarial_training(colors, tmp_path, augment, used):
    plain = train("cifar_resnet20", colors, tmp_path / "plain", defense="none", **SMALL)
    model = train("cifar_resnet20", colors, tmp_path / "m", defense="adversarial", augment=augment, **SMALL)
    provenance = json.loads((tmp_path / "m/tintproof.json").read_text())["provenance"]
    assert [attack["name"] for attack in provenance["attacks"]] == [used]
    assert model.fingerprint() != plain.fingerprint()
    assert model.network.bn1.num_batches_tracked == 6  # The searches' queries left batch norm alone.


def test_nothing_is_mirrored_unless_that_is_known_to_be_safe(tmp_path):
    arrows = np.random.default_rng(0).integers(0, 60, (60, 16, 16, 3), dtype=np.uint8)
    arrows[::2, :, :5] += 150
    arrows[1::2, :, -5:] += 150
    data = tintproof.load_data((arrows, ["left", "right"] * 30))
    train("cifar_quicknet", data, tmp_path / "m", defense="none", **SMALL | {"epochs": 4})
    assert audit(tmp_path / "m", data, attacks="identity").clean.accuracy == 1
    everyday = tintproof.load_data((arrows, np.arange(60) % 10), classes=CIFAR10)
    train("cifar_quicknet", everyday, tmp_path / "cifar", **SMALL | {"epochs": 1})
    assert (load_model(tmp_path / "m").network.mirror, load_model(tmp_path / "cifar").network.mirror) == (False, True)


class WrongInBfloat16(torch.nn.Conv2d):
    def forward(self, images):
        features = super().forward(images).mean((2, 3))
        if features.dtype == torch.bfloat16:
            features.register_hook(lambda gradient: gradient * 1e4)
        return features


def test_bfloat16_is_trusted_only_where_its_gradients_are_right(monkeypatch):
    monkeypatch.setattr(precision, "has_native_bfloat16", lambda device: True)

    def trusted(network, size):
        model = load_model(network.eval(), preprocessing=PLAIN | {"size": size})
        return precision._trusts_bfloat16(model, model.sample_images(4))

    torch.manual_seed(0)
    resnet = timm.create_model("test_resnet")
    assert (trusted(resnet, 32), trusted(resnet, 16), trusted(WrongInBfloat16(3, 3, 1), 8)) == (True, False, False)


def test_a_nan_loss_stops_training(colors, tmp_path):
    with pytest.raises(InputError, match=r"loss became (NaN|infinite) at step.*learning_rate"):
        train("cifar_resnet20", colors, tmp_path / "m", recipe={"learning_rate": 1e30}, **SMALL)
    assert not (tmp_path / "m/model.safetensors").exists()


def test_recipe_files(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_bytes("\ufeffepochs = 7\r\nflip = false\r\n".encode())
    recipe = resolve_recipe("shield", path, batch_size=9, epochs=None)
    assert (recipe.epochs, recipe.flip, recipe.batch_size, recipe.max_steps) == (7, False, 9, None)
    path.write_text("epoch = 7")
    with pytest.raises(InputError, match=r"recipe\.toml is not valid: epoch"):
        resolve_recipe("shield", path)


def test_a_recipe_can_train_a_shield_along_and_its_control_has_none(colors, tmp_path):
    options = {"recipe": {"epochs": 2, "shield_rate": 1e-3}, "preprocessing": {"size": 8}}
    assert train("cifar_resnet20", colors, tmp_path / "control", defense="none", **options).front_end is None
    train("cifar_resnet20", colors, tmp_path / "defended", **options)
    shield, shipped = load_model(tmp_path / "defended").front_end, shipped_shield()
    # Adam moves a weight by about its rate in a step, and the network's rate is a hundred times this one.
    assert 5e-4 < (shield.outputs.weight - shipped.outputs.weight).abs().max() < 5e-3
    assert torch.equal(shield.summary[1].running_mean, shipped.summary[1].running_mean)


def test_frozen_weights_stay_as_they_were(colors, tmp_path):
    def weights(name, **recipe):
        options = {"recipe": {"freeze": ["layer1.*"], **recipe}, "preprocessing": {"size": 8}}
        return train("cifar_resnet20", colors, tmp_path / name, **options).network.state_dict()

    short, long = weights("short", epochs=1), weights("long", epochs=2)
    assert torch.equal(short["layer1.0.conv1.weight"], long["layer1.0.conv1.weight"])
    assert not torch.equal(short["layer2.0.conv1.weight"], long["layer2.0.conv1.weight"])
    for patterns, message in ((["layer9.*"], "fits no weights.*'conv1.weight'"), (["*"], "no weights to train")):
        with pytest.raises(InputError, match=message):
            weights("refused", freeze=patterns)
