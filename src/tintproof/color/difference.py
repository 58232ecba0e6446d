"""How different two colors look: CIEDE2000, as Sharma, Wu and Dalal (2005) set it out."""

import math

import torch
from torch import Tensor

from tintproof.color.pixels import to_float
from tintproof.color.spaces import to_lab

_SAMPLED_SIDE = 16


def mean_difference(first: Tensor, second: Tensor) -> Tensor:
    """Each pair of uint8 images' mean CIEDE2000, over a grid of at most 16x16 pixels. About 1 is just visible."""
    down, across = (math.ceil(side / _SAMPLED_SIDE) for side in first.shape[-2:])
    one, other = (to_lab(to_float(images[..., ::down, ::across])) for images in (first, second))
    return ciede2000(one, other).mean((-2, -1))


def ciede2000(first: Tensor, second: Tensor) -> Tensor:
    """From two CIELAB images `(..., 3, H, W)` to `(..., H, W)`. Angles are in degrees."""
    lightness, a, b = torch.stack([first, second]).unbind(-3)
    a = a * (1.5 - _vividness(a.hypot(b).mean(0)) / 2)
    chroma, hue = a.hypot(b), b.atan2(a).rad2deg() % 360

    turn = (hue[1] - hue[0] + 180) % 360 - 180
    mean_hue = (hue[0] + turn / 2) % 360
    mean_chroma, from_middle = chroma.mean(0), (lightness.mean(0) - 50) ** 2
    waves = ((-0.17, 1, -30), (0.24, 2, 0), (0.32, 3, 6), (-0.20, 4, -63))
    hue_weight = 1 + sum(size * (times * mean_hue + phase).deg2rad().cos() for size, times, phase in waves)

    in_lightness = (lightness[1] - lightness[0]) / (1 + 0.015 * from_middle / (20 + from_middle).sqrt())
    in_chroma = (chroma[1] - chroma[0]) / (1 + 0.045 * mean_chroma)
    in_hue = 2 * chroma.prod(0).sqrt() * (turn / 2).deg2rad().sin() / (1 + 0.015 * mean_chroma * hue_weight)
    blueness = (-(((mean_hue - 275) / 25) ** 2)).exp()
    rotation = -2 * _vividness(mean_chroma) * (60 * blueness).deg2rad().sin()
    return torch.sqrt(in_lightness**2 + in_chroma**2 + in_hue**2 + rotation * in_chroma * in_hue)


def _vividness(chroma: Tensor) -> Tensor:
    return torch.sqrt(chroma**7 / (chroma**7 + 25.0**7))
