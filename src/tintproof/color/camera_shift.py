"""How one camera's colors differ from another's, in seven settings that are all zero where nothing differs."""

import torch
from torch import Tensor

from tintproof.color.pixels import affine
from tintproof.color.spaces import chroma_matrix, from_linear, to_linear

# Exposure is in stops and hue in radians. Haze is a share of white. The others are logarithms of factors.
SETTINGS = ("exposure", "warmth", "tint", "gamma", "saturation", "hue", "haze")

# What the first three do to the logarithms of the red, green and blue gains.
_GAINS = torch.tensor([[0.6931, 0.6931, 0.6931], [1, -0.2, -1], [-0.715, 0.285, -0.715]])


def channel_gains(settings: Tensor) -> Tensor:
    """On linear light. Against a real lamp, these fit as well as a full matrix does."""
    return (settings[..., :3, None] * _GAINS.to(settings)).sum(-2).exp()


def settings_for(gains: Tensor) -> Tensor:
    """The inverse of `channel_gains`, with the other settings at zero."""
    return torch.cat([torch.linalg.solve(_GAINS.T, gains.log()), torch.zeros(len(SETTINGS) - 3)])


def shifted(images: Tensor, settings: Tensor, black_level: Tensor) -> Tensor:
    """Images `(N, 3, H, W)` in 0..1 under settings `(N, 7)` or `(1, 7)`, in the order in which a camera works.

    `black_level` is the RGB that the camera records without any light, and which no lamp changes.
    """
    gamma, saturation, hue, haze = settings[:, 3:].unbind(1)
    exposed = _lit(images, channel_gains(settings), black_level)
    colored = affine(exposed.pow(_per_image(gamma.exp())), chroma_matrix(saturation.exp(), hue))
    return (colored + _per_image(haze) * (1 - colored)).clamp(0, 1)


def unshifted(images: Tensor, settings: Tensor, black_level: Tensor) -> Tensor:
    """The inverse of `shifted`, wherever that did not clip."""
    gamma, saturation, hue, haze = settings[:, 3:].unbind(1)
    colored = (images - _per_image(haze)) / (1 - _per_image(haze))
    exposed = affine(colored, chroma_matrix((-saturation).exp(), -hue)).clamp(0, 1)
    return _lit(exposed.pow(_per_image((-gamma).exp())), 1 / channel_gains(settings), black_level)


def _lit(images: Tensor, gains: Tensor, black_level: Tensor) -> Tensor:
    dark = to_linear(black_level.to(images)).view(3, 1, 1)
    return from_linear(dark + (to_linear(images) - dark) * gains[..., None, None])


def _per_image(values: Tensor) -> Tensor:
    return values[:, None, None, None]
