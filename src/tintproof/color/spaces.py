"""Pixels and color spaces: 8 bits and floats, linear light, HSV, CIELAB, and how different two colors look."""

import math

import torch
from torch import Tensor

# Resampling overshoots 0..1 at sharp edges: a few values by this much, and all together by very little.
_LARGEST_OVERSHOOT, _MEAN_OVERSHOOT = 0.5, 0.02
_NEGATIVE_SHARE = 0.25

CLIPPED = 0.98  # From here on, a value in a photo stands for any brighter one.

LINEAR_TO_XYZ = torch.tensor(
    [[0.4124564, 0.3575761, 0.1804375], [0.2126729, 0.7151522, 0.0721750], [0.0193339, 0.1191920, 0.9503041]]
)
# The shares of red and blue in a video standard's luma.
BT601, BT709 = (0.299, 0.114), (0.2126, 0.0722)

# An orthonormal basis of RGB: brightness, red against blue, and green against both.
_AXES = torch.tensor([[1.0, 1.0, 1.0], [1.0, 0.0, -1.0], [1.0, -2.0, 1.0]])
OPPONENT = _AXES / _AXES.norm(dim=1, keepdim=True)

_SAMPLED_SIDE = 16


def to_float(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, copy=True).div_(255)


def to_uint8(images: Tensor) -> Tensor:
    """Clip, then round. Casting alone would wrap bright values around to dark ones."""
    return (images.clamp(0, 1) * 255).round_().to(torch.uint8)


def all_levels(device: torch.device) -> Tensor:
    """A gray uint8 image `(1, 3, 1, 256)` with each level once. What becomes of it is a table for `looked_up`."""
    return torch.arange(256, dtype=torch.uint8, device=device).expand(1, 3, 1, 256)


def looked_up(tables: Tensor, pixels: Tensor) -> Tensor:
    """Replace uint8 `pixels` from one table `(1, 3, 1, 256)`, or from one for each image."""
    return tables.expand(*pixels.shape[:3], 256).gather(3, pixels.long())


def is_in_unit_range(images: Tensor) -> bool:
    """False for floats in 0..255, and for those that were centered or normalized."""
    if images.numel() == 0:
        return True
    images = images.detach()
    low, high = map(float, images.aminmax())
    if low >= 0 and high <= 1:
        return True
    if not (low >= -_LARGEST_OVERSHOOT and high <= 1 + _LARGEST_OVERSHOOT):
        return False
    below, above = (float(excess.float().relu().mean()) for excess in (-images, images - 1))
    return below + above <= _MEAN_OVERSHOOT and below <= _NEGATIVE_SHARE * float(images.float().relu().mean()) + 1e-4


def affine(images: Tensor, matrix: Tensor, offset: Tensor | float = 0.0) -> Tensor:
    """Return `matrix @ rgb + offset` at every pixel, unclipped.

    `matrix` is `(..., 3, 3)` and a tensor `offset` is `(..., 3)`, over the images' leading dimensions.
    """
    # Not a matmul: autocast and TF32 would lower its precision, and its rounding varies with the batch size.
    columns = matrix.to(images)[..., None, None].unbind(-3)
    red, green, blue = images.unsqueeze(-4).unbind(-3)
    shift = offset.to(images)[..., None, None] if isinstance(offset, Tensor) else offset
    mixed = columns[0] * red
    mixed += columns[1] * green
    mixed += columns[2] * blue
    mixed += shift
    return mixed


def to_linear(images: Tensor) -> Tensor:
    """Undo sRGB's transfer curve, so that values are proportional to light."""
    return torch.where(images <= 0.04045, images / 12.92, ((images + 0.055) / 1.055) ** 2.4)


def from_linear(light: Tensor) -> Tensor:
    """Clip as a sensor would, and apply sRGB's transfer curve."""
    light = light.clamp(0, 1)
    # The straight part lies below the curved one up to the knee, and above it from there on.
    return torch.minimum(light * 12.92, 1.055 * light.clamp(min=0.0031308) ** (1 / 2.4) - 0.055)


def to_hsv(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Hue in turns, saturation and value, each `(..., 1, H, W)`."""
    red, green, blue = images.split(1, -3)
    value = images.amax(-3, keepdim=True)
    chroma = value - images.amin(-3, keepdim=True)
    safe = chroma.clamp(min=1e-12)
    sixths = torch.where(value == green, 2 + (blue - red) / safe, 4 + (red - green) / safe)
    sixths = torch.where(value == red, (green - blue) / safe, sixths)
    return sixths / 6 % 1, chroma / value.clamp(min=1e-12), value


def from_hsv(hue: Tensor, saturation: Tensor, value: Tensor) -> Tensor:
    sector = (hue.new_tensor([5, 3, 1]).view(3, 1, 1) + hue * 6) % 6
    return value * (1 - saturation * torch.minimum(sector, 4 - sector).clamp(0, 1))


def to_lab(images: Tensor) -> Tensor:
    """CIELAB, relative to sRGB's white."""
    relative = affine(to_linear(images), LINEAR_TO_XYZ / LINEAR_TO_XYZ.sum(1, keepdim=True))
    knee = 6 / 29
    x, y, z = torch.where(relative > knee**3, relative ** (1 / 3), relative / (3 * knee**2) + 4 / 29).unbind(-3)
    return torch.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], -3)


def ycbcr_matrix(standard: tuple[float, float]) -> Tensor:
    """From RGB to luma in 0..1 and two color differences in -0.5..0.5."""
    red, blue = standard
    luma, primaries = torch.tensor([red, 1 - red - blue, blue]), torch.eye(3)
    return torch.stack([luma, (primaries[2] - luma) / (2 - 2 * blue), (primaries[0] - luma) / (2 - 2 * red)])


def chroma_matrix(saturation: Tensor, radians: Tensor) -> Tensor:
    """For each image, the matrix that scales and turns the two color differences, and keeps luma."""
    cosine, sine = saturation * radians.cos(), saturation * radians.sin()
    one, zero = torch.ones_like(radians), torch.zeros_like(radians)
    turn = torch.stack([one, zero, zero, zero, cosine, -sine, zero, sine, cosine], 1).unflatten(1, (3, 3))
    to_ycbcr = ycbcr_matrix(BT601).double()
    matrix: Tensor = torch.linalg.solve(to_ycbcr, turn.cpu().double() @ to_ycbcr).float()
    return matrix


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
