"""The signatures by which `tintproof.duplicates` recognizes an image."""

import math

import numpy as np
import torch
from torch import Tensor

from tintproof.duplicates import FREQUENCIES, Signatures

# Below this, in levels, a cosine is absent, and its sign would be rounding's.
_FAINTEST = 1e-3
_LUMA = torch.tensor([0.299, 0.587, 0.114])


def signatures_of(pixels: Tensor) -> Signatures:
    """From uint8 `(N, 3, H, W)` to `(N, SIGNATURE_BYTES)`."""
    height, width = pixels.shape[-2:]
    spectra = (_cosines(height) @ (pixels.cpu().double() @ _cosines(width).T)).flatten(2)
    brightness = _LUMA.double() @ spectra[..., 1:]
    signs = np.packbits((brightness > _FAINTEST).numpy(), axis=1)
    return np.hstack([signs, spectra[..., 0].round().byte().numpy()])


def _cosines(side: int) -> Tensor:
    centers = (torch.arange(side, dtype=torch.float64) + 0.5) / side
    return (math.pi * torch.arange(FREQUENCIES)[:, None] * centers).cos() / side
