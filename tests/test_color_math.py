"""The real-world shifts, against colour-science, scikit-image and torchvision."""

import colour
import numpy as np
import pytest
import torch
from skimage import color
from torchvision.transforms.v2 import functional as tv

from tintproof.attacks import parse_attack
from tintproof.color.camera import white_point
from tintproof.color.spaces import ciede2000, mean_difference, to_lab, to_uint8
from tintproof.runtime.randomness import Draws

RGB = np.random.default_rng(0).random((30, 30, 3))
RGB[0, :3] = [[0, 0, 0], [1, 1, 1], [0.5, 0.5, 0.5]]


def planar(array):
    return torch.tensor(array, dtype=torch.float32).permute(2, 0, 1)[None]


def shifted(text, rgb=RGB):
    attack = parse_attack(text)
    parameters = attack.draw(Draws.keyed(0, "", 0, ["a"]))
    return attack.apply(planar(rgb), parameters).clamp(0, 1)[0].permute(1, 2, 0).numpy(), parameters[0].numpy()


def assert_same(ours, theirs, levels=0.1):
    assert np.abs(ours - np.clip(theirs, 0, 1)).max() * 255 < levels


def in_linear_light(change):
    return colour.cctf_encoding(np.clip(change(colour.cctf_decoding(RGB)), 0, 1))


@pytest.mark.parametrize(("kelvin", "tint"), [(2700, 0), (4000, 0.015), (6500, -0.015), (10000, 0)])
def test_white_points_have_the_stated_temperature_and_tint(kelvin, tint):
    uv = colour.UCS_to_uv(colour.XYZ_to_UCS(white_point(kelvin, tint).numpy()))
    assert np.abs(uv - colour.temperature.CCT_to_uv_Ohno2013([kelvin, tint])).max() < 3e-4


def test_white_balance_is_a_bradford_transform_in_linear_light():
    srgb = colour.RGB_COLOURSPACES["sRGB"]
    whites = white_point(6500, 0).numpy(), white_point(3000, 0.01).numpy()
    adaptation = colour.adaptation.matrix_chromatic_adaptation_VonKries(*whites, "Bradford")
    matrix = np.linalg.inv(srgb.matrix_RGB_to_XYZ) @ adaptation @ srgb.matrix_RGB_to_XYZ
    ours, _ = shifted("white-balance:kelvin=3000,tint=0.01")
    assert_same(ours, in_linear_light(lambda light: light @ matrix.T), levels=0.5)
    assert ours[0, 2, 0] > ours[0, 2, 1] > ours[0, 2, 2]  # A warm lamp turns gray orange.


def test_exposure_doubles_the_light_with_each_stop():
    assert_same(shifted("exposure:stops=-2")[0], in_linear_light(lambda light: light / 4))


def test_gamma_and_saturation():
    for text, theirs in (("gamma:power=2", tv.adjust_gamma), ("saturation:factor=2", tv.adjust_saturation)):
        assert_same(shifted(text)[0], theirs(planar(RGB), 2)[0].permute(1, 2, 0).numpy())


def test_hue():
    hsv = color.rgb2hsv(RGB)
    hsv[..., 0] = (hsv[..., 0] - 30 / 360) % 1
    assert_same(shifted("hue:degrees=-30")[0], color.hsv2rgb(hsv))


def test_hsv_search_shifts_as_its_paper_does():
    hsv = color.rgb2hsv(RGB)
    hsv[..., 0], hsv[..., 1] = (hsv[..., 0] + 0.25) % 1, np.clip(hsv[..., 1] + 0.3, 0, 1)
    ours = parse_attack("hsv-search").apply(planar(RGB), torch.tensor([[90, 0.3]]))
    assert_same(ours[0].permute(1, 2, 0).numpy(), color.hsv2rgb(hsv))


def test_channel_order():
    assert_same(shifted("channel-order:order=gbr")[0], RGB[..., [1, 2, 0]])


def test_a_camera_matrix_stays_near_the_identity_and_keeps_grays():
    ours, matrix = shifted("camera-matrix:leak=0.2")
    assert 0.05 < np.abs(matrix.reshape(3, 3)[~np.eye(3, dtype=bool)]).max() <= 0.2
    assert_same(ours[0, :3], RGB[0, :3])


@pytest.mark.parametrize(
    ("mixup", "written", "read"),
    [
        ("limited-as-full", (601, True), (601, False)),
        ("full-as-limited", (601, False), (601, True)),
        ("601-as-709", (601, False), (709, False)),
        ("709-as-601", (709, False), (601, False)),
    ],
)
def test_video_mixups(mixup, written, read):
    def coding(standard, limited):
        ranges = (16 / 255, 235 / 255, -112 / 255, 112 / 255) if limited else (0, 1, -0.5, 0.5)
        return colour.WEIGHTS_YCBCR[f"ITU-R BT.{standard}"], ranges

    (weights, ranges), (other_weights, other_ranges) = coding(*written), coding(*read)
    video = colour.RGB_to_YCbCr(RGB, weights, out_range=ranges)
    assert_same(
        shifted(f"video-range:mixup={mixup}")[0], colour.YCbCr_to_RGB(video, other_weights, in_range=other_ranges)
    )


def test_stain_scales_hematoxylin_and_eosin():
    stains = RGB * [0.1, 0.1, 0.02]
    ours, factors = shifted("stain:change=0.5", color.hed2rgb(stains))
    assert_same(ours, color.hed2rgb(stains * [*factors, 1]))


def test_water_follows_beer_and_lambert():
    """Two meters and then three are five, and red fades first."""
    five, _ = shifted("underwater:meters=5")
    assert_same(shifted("underwater:meters=3", shifted("underwater:meters=2")[0])[0], five)
    assert five[0, 1, 0] < five[0, 1, 1] < five[0, 1, 2]


def test_ciede2000():
    other = RGB[::-1, ::-1].copy()
    assert np.abs(to_lab(planar(RGB))[0].permute(1, 2, 0).numpy() - color.rgb2lab(RGB)).max() < 0.02
    labs = color.rgb2lab(RGB), color.rgb2lab(other)
    theirs = colour.delta_E(*labs, method="CIE 2000")
    assert np.abs(ciede2000(*map(planar, labs))[0].numpy() - theirs).max() < 1e-3
    pixels = (to_uint8(planar(each)) for each in (RGB, other))
    assert mean_difference(*pixels).item() == pytest.approx(theirs.mean(), abs=0.02)
