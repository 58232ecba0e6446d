"""A few numbers for each photo, by which two sets of photos can be compared."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

_SAMPLES_ACROSS, _LAYOUT_SIDE = 24, 32
# Added before a logarithm, so that noise in the blacks does not pass for a color.
_FLARE = 0.04
_BLACK_LEVEL, _LEAST_RANGE = 0.04, 0.03
_STEADY_BLACK = 3 / 255
_QUANTILES = torch.tensor([0.03, 0.2, 0.5, 0.8, 0.97])


def color_samples(pixels: Tensor) -> Tensor:
    """A grid of single pixels. Averaging neighbors would make colors that a shift treats differently."""
    return F.interpolate(pixels, (_SAMPLES_ACROSS, _SAMPLES_ACROSS), mode="nearest-exact")


def black_level_of(images: Tensor) -> Tensor:
    """The darkest color, if it is dark and the same in most photos. Otherwise they do not show it, and it is zero."""
    low, middle, high = images.flatten(2).quantile(0.05, 2).quantile(torch.tensor([0.25, 0.5, 0.75]), 0)
    is_shown = (high - low).max() <= _STEADY_BLACK and middle.max() <= 2 * _BLACK_LEVEL
    return middle if is_shown else torch.zeros(3)


def layout_statistics(images: Tensor) -> NDArray[np.float64]:
    """What no shift in color changes much: the detail at each scale, and how the middle and the top stand out."""
    gray = F.adaptive_avg_pool2d(images.mean(1, keepdim=True), _LAYOUT_SIDE)
    gray = (gray - gray.mean((2, 3), keepdim=True)) / (gray.std((2, 3), keepdim=True) + _FLARE / 4)
    edges = gray.diff(dim=2)[..., 1:].abs() + gray.diff(dim=3)[..., 1:, :].abs()
    margin = _LAYOUT_SIDE // 4
    middle = (..., slice(margin, -margin), slice(margin, -margin))
    places = [gray[middle], gray[..., :margin, :], edges[middle] / (edges.mean((2, 3), keepdim=True) + _FLARE)]
    places = [each / 5 for each in places]  # To the scale of the details, so that a like change matters alike.
    details = [F.avg_pool2d(gray, scale).diff(dim=axis).abs() for scale in (1, 2, 4) for axis in (2, 3)]
    return torch.stack([each.mean((1, 2, 3)) for each in (*places, *details)], 1).double().numpy()


def color_statistics(images: Tensor) -> NDArray[np.float64]:
    """For each photo, logarithms that the methods of color constancy go by, and the spread of its tones and colors."""
    edges = images.diff(dim=2).abs().mean((2, 3)) + images.diff(dim=3).abs().mean((2, 3))
    colors = images.flatten(2)
    shades_of_gray, white_patch = colors.pow(6).mean(2).pow(1 / 6), colors.topk(6).values.mean(2)
    lights = [_opponents(each) for each in (shades_of_gray, white_patch, edges)]

    planes = _opponents(colors)
    tones = planes[:, 0].sort(1).values[:, (_QUANTILES * (planes.shape[2] - 1)).long()]
    # A camera's black level has a color of its own, which no lamp changes.
    brightness = colors.mean(1, keepdim=True)
    is_lit = ((brightness - _BLACK_LEVEL) / _BLACK_LEVEL).clamp(0, 1)
    shadows = is_lit / (brightness + _FLARE) ** 3 + 1e-6
    shadow_color = (planes[:, 1:] * shadows).sum(2) / shadows.sum(2)
    casts = _weighted_quantiles(planes[:, 1:], is_lit * brightness.clamp(max=0.3) + 1e-6)
    lowest, low, median, high, highest = casts.unbind(2)
    ranges = [(each + _LEAST_RANGE).log() for each in (highest - lowest, high - low)]
    return torch.cat([*lights, tones, shadow_color, lowest, median, highest, *ranges], 1).double().numpy()


def _weighted_quantiles(planes: Tensor, weights: Tensor) -> Tensor:
    ordered, order = planes.sort(2)
    shares = weights.expand_as(planes).gather(2, order).cumsum(2)
    return ordered.gather(2, torch.searchsorted(shares, shares[..., -1:] * _QUANTILES))


def _opponents(colors: Tensor) -> Tensor:
    """From RGB along the second axis to the logarithms of brightness, red over blue, and green over both."""
    red, green, blue = (colors + _FLARE).log().unbind(1)
    return torch.stack([(red + green + blue) / 3, red - blue, green - (red + blue) / 2], 1)
