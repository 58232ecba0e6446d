"""Segmenters and their masks, against scikit-learn, and zero-shot models, against transformers."""

import json
import string

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.metrics import jaccard_score
from test_harden import divided
from torch import nn
from torchvision import models
from toys import COLORS, stored, write_color_folders

import tintproof
from tintproof import InputError, audit, load_data, load_model

SIDE = 24
AS_THEY_ARE = {"size": SIDE, "mean": 0, "std": 1}


class Strongest(nn.Conv2d):
    """Each pixel's strongest channel, if it is bright. Otherwise the first class."""

    def __init__(self):
        super().__init__(3, 3, 1)
        self.load_state_dict({"weight": 10 * torch.eye(3)[..., None, None], "bias": torch.tensor([0, -2.0, -2.0])})


def segmenter():
    return load_model(Strongest(), preprocessing=AS_THEY_ARE, classes=COLORS)


def scenes(count, seed=0):
    """Masks with a border to ignore, and pictures of them in which some patches have the wrong color."""
    random = np.random.default_rng(seed)
    masks = random.integers(3, size=(count, 4, 4))
    shown = np.where(random.random(masks.shape) < 0.15, 1, masks)
    masks, shown = (each.repeat(6, 1).repeat(6, 2) for each in (masks, shown))
    masks[:, :3] = 255
    pictures = 60 + 90 * np.eye(3)[shown] + random.integers(0, 20, (count, SIDE, SIDE, 1))
    return pictures.astype(np.uint8), masks.astype(np.uint8)


def write(root, pictures, masks, image="images/{}.png", mask="masks/{}.png", as_picture=Image.fromarray):
    for number, pair in enumerate(zip(pictures, masks, strict=True)):
        for name, picture in ((image, Image.fromarray(pair[0])), (mask, as_picture(pair[1]))):
            (root / name.format(number)).parent.mkdir(parents=True, exist_ok=True)
            picture.save(root / name.format(number))
    return root


def predicted(pictures):
    return Strongest()(torch.from_numpy(pictures.copy()).permute(0, 3, 1, 2) / 255).argmax(1).numpy()


def test_each_class_and_their_mean_are_scikit_learns(tmp_path):
    pictures, masks = scenes(20)
    report = audit(segmenter(), write(tmp_path / "data", pictures, masks), tmp_path / "run", attacks="bgr")
    clean, swapped = (
        jaccard_score(masks[masks < 3], predicted(each)[masks < 3], average=None)
        for each in (pictures, pictures[..., ::-1])
    )
    assert [each.score for each in report.clean.per_class] == pytest.approx(clean)
    assert (report.clean.score, report.attacks["bgr"].score) == pytest.approx((clean.mean(), swapped.mean()))
    assert report.clean.further["pixels ignored"].value == pytest.approx(3 / SIDE)
    assert report.attacks["bgr"].examples
    assert tintproof.compare(tmp_path / "run", tmp_path / "run").attacks["bgr"].change == 0
    assert tintproof.gate(tmp_path / "run", max_drop="5%").outcome == "failed"


def test_without_masks_the_flip_rate_is_the_share_of_pixels():
    pictures, _ = scenes(20)
    changed = predicted(pictures) != predicted(pictures[..., ::-1])
    assert audit(segmenter(), pictures, attacks="bgr").attacks["bgr"].flip_rate == pytest.approx(changed.mean())


def with_a_palette(mask):
    picture = Image.fromarray(mask).convert("P")
    picture.putpalette(np.random.default_rng(0).integers(0, 255, 768, np.uint8).tobytes())
    return picture


@pytest.mark.parametrize(
    "layout",
    [
        {"image": "val/images/{}.png", "mask": "val/masks/{}_mask.png"},
        {"image": "images/validation/{}.png", "mask": "annotations/validation/{}.png"},
        {"image": "val/{}.png", "mask": "valannot/{}.png"},
        {"image": "JPEGImages/{}.png", "mask": "SegmentationClass/{}.png", "as_picture": with_a_palette},
        {"as_picture": lambda mask: Image.fromarray(mask).convert("RGB")},
        {"as_picture": lambda mask: Image.fromarray(mask.astype(np.uint16))},
        {"as_picture": lambda mask: Image.fromarray(mask.repeat(2, 0).repeat(2, 1))},
        {
            "image": "leftImg8bit/val/ulm/{}_leftImg8bit.png",
            "mask": "gtFine/val/ulm/{}_gtFine_labelIds.png",
            "as_picture": lambda mask: Image.fromarray(np.uint8([7, 8, 11, 0])[mask.clip(max=3)]),
        },
    ],
    ids=["suffix", "ADE20K", "CamVid", "VOC", "RGB", "16 bits", "larger", "Cityscapes"],
)
def test_each_layout_gives_the_same_score(tmp_path, layout):
    plain, other = (write(tmp_path / name, *scenes(10), **each) for name, each in (("a", {}), ("b", layout)))
    assert len({audit(segmenter(), each, attacks="identity").clean.score for each in (plain, other)}) == 1


@pytest.mark.parametrize(
    ("images", "masks"), [("JPEGImages", "Annotations"), ("val/images", "val/masks"), ("val", "valannot")]
)
def test_frames_that_count_from_0_in_each_video_keep_their_own_masks(tmp_path, images, masks):
    pictures, truths = scenes(10)
    for video, rows in (("a", slice(5)), ("b", slice(5, 10))):
        write(
            tmp_path / "videos", pictures[rows], truths[rows], *(f"{top}/{video}/{{}}.png" for top in (images, masks))
        )
    plain, videos = (
        audit(segmenter(), each, attacks="identity").clean
        for each in (write(tmp_path / "plain", pictures, truths), tmp_path / "videos")
    )
    assert (videos.images, videos.score) == (10, plain.score)


def test_images_of_one_name_beside_one_mask_are_refused(tmp_path):
    for video in "ab":
        write(tmp_path, *scenes(3), f"images/{video}/{{}}.png")
    with pytest.raises(InputError, match="have the same name"):
        load_data(tmp_path)


def test_hardening_reports_on_a_test_split_that_has_masks(tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        write(tmp_path / split, *scenes(25, seed))
    splits = divided(tmp_path)
    assert (splits.choosing.split, splits.report.split) == ("val", "test")


def test_one_channel_at_a_stride_goes_with_masks_of_0_and_255(tmp_path):
    pictures, _ = scenes(10)
    is_green = pictures.argmax(3) == 1

    def green(images):
        return 20 * nn.functional.avg_pool2d(images[:, 1:2] - 0.45, 2)

    data = write(tmp_path, pictures, 255 * is_green.astype(np.uint8))
    assert audit(load_model(green, preprocessing=AS_THEY_ARE), data, attacks="identity").clean.score > 0.98


def test_a_mask_follows_its_images_crop(tmp_path):
    pictures, _ = scenes(10)
    wide = np.concatenate([pictures, pictures[::-1]], 2)
    report = audit(segmenter(), write(tmp_path, wide, wide.argmax(3).astype(np.uint8)), attacks="identity")
    assert report.clean.score == 1


def test_masks_in_colors_are_refused_and_a_class_called_mask_is_a_class(tmp_path):
    pictures, masks = scenes(3)
    colored = write(tmp_path / "a", pictures, masks, as_picture=lambda mask: with_a_palette(mask).convert("RGB"))
    with pytest.raises(InputError, match="mask in colors"):
        audit(segmenter(), colored)
    photos = np.random.default_rng(0).integers(0, 255, (2, 3, SIDE, SIDE, 3), np.uint8)
    assert load_data(write(tmp_path / "b", *photos, "no_cover/{}.png", "mask/{}.png")).label_kind == "one class"


def test_it_is_hardened_against_the_dark_and_exported(tmp_path):
    for seed, split in enumerate(("train", "test")):
        write(tmp_path / "data" / split, *scenes(60, seed))
    options = {"method": "both", "conditions": "stops=-5..0", "recipe": {"epochs": 10}}
    result = tintproof.harden(segmenter(), tmp_path / "data", out=tmp_path / "model", **options)
    assert result.comparison.attacks["exposure"].change > 0.3
    exported = load_model(tintproof.export(load_model(Strongest(), tmp_path / "model"), tmp_path / "m.onnx"))
    assert audit(exported, tmp_path / "data", attacks="identity").clean.score == pytest.approx(
        result.comparison.clean.after
    )


def test_torchvisions_and_transformers_segmenters_give_their_own_masks(tmp_path):
    image = torch.rand(1, 3, 64, 64)
    source = models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=4).eval()
    torch.save(source.state_dict(), tmp_path / "last.pt")
    model = load_model(
        "torchvision:lraspp_mobilenet_v3_large", tmp_path / "last.pt", preprocessing=AS_THEY_ARE | {"size": 64}
    )
    assert torch.allclose(model(image), source(image)["out"])

    config = transformers.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[8] * 4, num_attention_heads=[1] * 4, num_labels=4
    )
    network = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessor(size={"height": 64, "width": 64})
    network.save_pretrained(tmp_path / "hf"), processor.save_pretrained(tmp_path / "hf")
    picture, model = Image.fromarray(scenes(1)[0][0]), load_model(tmp_path / "hf")
    (wanted,) = processor.post_process_semantic_segmentation(
        network(**processor(picture, return_tensors="pt")), [(64, 64)]
    )
    assert (model(model.prepare(picture)[None])[0].argmax(0) == wanted).float().mean() > 0.999


def test_the_streets_score_as_an_independent_script_has_them(real_data):
    folder = real_data / "real-light/streets"
    model = load_model(f"{folder}/net.py:build", folder / "model.safetensors", config=folder / "model.toml")
    scores = [audit(model, folder / name, attacks="identity").clean.score for name in ("home.zip", "dusk.zip")]
    assert scores == pytest.approx([0.3513, 0.1436], abs=5e-4)


@pytest.fixture
def clip(tmp_path):
    letters = [letter + ending for letter in string.ascii_lowercase for ending in ("", "</w>")]
    vocabulary = {token: number for number, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    text = small | {"vocab_size": len(vocabulary), "bos_token_id": 52, "eos_token_id": 53}
    config = transformers.CLIPConfig(text_config=text, vision_config=small | {"image_size": 16, "patch_size": 8})
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    parts = transformers.CLIPModel(config).eval(), images, transformers.CLIPTokenizer(vocabulary, [])
    for part in parts:
        part.save_pretrained(tmp_path / "clip")
    return tmp_path / "clip", *parts


def test_a_zero_shot_model_gives_transformers_logits_and_keeps_them_in_a_folder(clip, tmp_path):
    folder, network, processor, tokenizer = clip
    picture = Image.fromarray(scenes(1)[0][0])
    texts = tokenizer([f"something {name}" for name in COLORS], padding=True, return_tensors="pt")
    wanted = network(**texts, **processor(picture, return_tensors="pt")).logits_per_image
    model = load_model(folder, classes=COLORS, prompt="something {}")
    for each in (model, load_model(folder, stored(model, tmp_path / "stored"))):
        assert torch.allclose(each(each.prepare(picture)[None]), wanted, atol=1e-4)


def test_a_zero_shot_model_takes_its_classes_from_the_data(clip, cli, tmp_path):
    data = write_color_folders(tmp_path / "data")
    cli("audit", clip[0], data, "--prompt", "all {}", "--attack", "bgr", "--out", tmp_path / "run")
    assert json.loads((tmp_path / "run/report.json").read_text())["provenance"]["model"]["classes"] == sorted(COLORS)
    with pytest.raises(InputError, match="Pass --classes"):
        audit(clip[0], load_data(data, labeled=False))
