"""Conversions between sRGB and the spaces in which cameras, people and codecs describe color."""

import torch
from torch import Tensor

from tintproof.color.pixels import affine

LINEAR_TO_XYZ = torch.tensor(
    [[0.4124564, 0.3575761, 0.1804375], [0.2126729, 0.7151522, 0.0721750], [0.0193339, 0.1191920, 0.9503041]]
)
# The shares of red and blue in a video standard's luma.
BT601, BT709 = (0.299, 0.114), (0.2126, 0.0722)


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
