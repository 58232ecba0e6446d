import numpy as np
import pytest
import torch
from PIL import Image

from tintproof import InputError, mix

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (4, 5, 6, 3), dtype=np.uint8)
WEIGHTS = RANDOM.random((4, 3, 3))
TENSOR = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)


def equations(image, weights, scale, bias):
    """Equations 1-3 as printed, in float64, then clipped."""
    red, green, blue = np.moveaxis(image.astype(float), -1, 0)
    channels = [scale * ((a * red + b * green + c * blue) / 3) + bias for a, b, c in weights]
    return np.clip(np.stack(channels, -1), 0, 255)


@pytest.mark.parametrize(("scale", "bias"), [(2, 0), (1, 30), (4, -60)])
def test_follows_the_equations(scale, bias):
    exact = np.stack([equations(image, weights, scale, bias) for image, weights in zip(PIXELS, WEIGHTS, strict=True)])
    assert np.abs(mix(PIXELS, WEIGHTS, scale, bias) - exact).max() <= 0.5 + 1e-4
    assert np.allclose(mix(PIXELS / 255, WEIGHTS, scale, bias) * 255, exact)


def test_bright_values_clip_and_do_not_wrap():
    assert (mix(np.full((2, 2, 3), 200, np.uint8), np.ones((3, 3))) == 255).all()


def test_every_level_survives_the_identity():
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, 2)
    assert (mix(levels, np.eye(3), scale=3) == levels).all()


def test_tensors_arrays_and_pictures_agree():
    array = mix(PIXELS[0], WEIGHTS[0])
    assert (mix(TENSOR[0], WEIGHTS[0]).permute(1, 2, 0).numpy() == array).all()
    assert (np.asarray(mix(Image.fromarray(PIXELS[0]), WEIGHTS[0].tolist())) == array).all()


def test_agrees_with_pillows_matrix_conversion():
    picture = Image.fromarray(PIXELS[0])
    theirs = picture.convert("RGB", tuple(np.c_[WEIGHTS[0] / 3, [30] * 3].ravel()))
    assert np.abs(np.asarray(mix(picture, WEIGHTS[0], 1, 30), int) - np.asarray(theirs)).max() <= 1


def test_alpha_is_kept():
    picture = Image.fromarray(PIXELS[0]).convert("RGBA")
    picture.putalpha(77)
    assert mix(picture, WEIGHTS[0]).getchannel("A").getextrema() == (77, 77)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_keeps_dtype_and_input_and_equals_one_by_one(dtype):
    images = TENSOR.clone() if dtype == torch.uint8 else (TENSOR / 255).to(dtype)
    before = images.clone()
    mixed = mix(images, WEIGHTS)
    assert mixed.dtype == dtype
    assert torch.equal(images, before)
    assert torch.equal(mixed, torch.stack([mix(*pair) for pair in zip(images, WEIGHTS, strict=True)]))


def test_clips_of_a_batch_each_take_one_matrix():
    clips = TENSOR[:, None].expand(4, 2, 3, 5, 6)
    assert torch.equal(mix(clips, WEIGHTS)[:, 1], mix(TENSOR, WEIGHTS))


def test_the_overshoot_of_resampling_is_not_taken_for_centering():
    enlarged = torch.nn.functional.interpolate(TENSOR / 255, scale_factor=3, mode="bicubic")
    assert enlarged.min() < -0.05
    assert mix(enlarged, WEIGHTS).shape == enlarged.shape


def test_empty_batch():
    assert mix(torch.zeros(0, 3, 4, 4), torch.zeros(0, 3, 3)).shape == (0, 3, 4, 4)


def test_views_with_negative_strides():
    assert (mix(PIXELS[..., ::-1], WEIGHTS[:, :, ::-1]).astype(int) - mix(PIXELS, WEIGHTS)).max() <= 1


def test_gradients_reach_images_and_weights():
    images = (TENSOR[:2, :, :2, :2].double() / 600 + 0.05).requires_grad_()
    assert torch.autograd.gradcheck(mix, (images, torch.tensor(WEIGHTS[:2], requires_grad=True)))


def test_autocast_changes_nothing():
    with torch.autocast("cpu"):
        inside = mix(TENSOR / 255, WEIGHTS)
    assert torch.equal(inside, mix(TENSOR / 255, WEIGHTS))


@pytest.mark.parametrize(
    ("images", "weights", "message"),
    [
        (TENSOR.float(), WEIGHTS, "divide 0..255 floats"),
        ((TENSOR / 255 - 0.5) / 0.2, WEIGHTS, "before normalizing"),
        (TENSOR / 255 - 0.45, WEIGHTS, "centering"),
        (TENSOR.long(), WEIGHTS, "uint8"),
        (TENSOR.numpy(), WEIGHTS, r"\(\.\.\., H, W, 3\)"),
        (torch.from_numpy(PIXELS), WEIGHTS, r"\(\.\.\., 3, H, W\)"),
        (TENSOR, WEIGHTS[:2], r"or \(4, 3, 3\)"),
        (Image.new("I;16", (2, 2)), WEIGHTS[0], "8-bit"),
        ("cat.jpg", WEIGHTS[0], "not a str"),
    ],
)
def test_refuses_what_it_would_get_wrong(images, weights, message):
    with pytest.raises(InputError, match=message):
        mix(images, weights)
