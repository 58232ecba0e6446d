"""Shots of the camera model as 3D lookup tables, which a data loader applies several times sooner than the model."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn import functional as F

from tintproof.color.camera import NOISE_LENGTH, Shot, noise_sequence, photographed, with_grain
from tintproof.color.pixels import to_float, to_uint8

_KNOTS = 13
_SHOTS_AT_ONCE = 32


class Lights:
    """Each image takes two numbers in 0..1. The first picks its shot, and the second its noise."""

    def __init__(self, shots: Tensor) -> None:
        shot, knots = Shot.unpacked(shots), torch.linspace(0, 1, _KNOTS)
        self._grains = (shot.grain[:, 0] * 255).round().long().tolist()
        # Red changes fastest, as Pillow and `grid_sample` both have it.
        lattice = torch.stack(torch.meshgrid(knots, knots, knots, indexing="ij")[::-1]).flatten(2)
        parts = shot._replace(noise=torch.zeros_like(shot.noise)).packed().split(_SHOTS_AT_ONCE)
        tables = torch.cat([photographed(lattice.expand(len(part), -1, -1, -1), part) for part in parts])
        self._tables = tables.clamp(0, 1).flatten(2).mT.contiguous().flatten(1).numpy()

    def on_picture(self, picture: Image.Image, which: float, noise_offset: float) -> Image.Image:
        """For mode RGB."""
        number = int(which * len(self._grains))
        if grain := self._grains[number]:
            pixels, start = np.asarray(picture), int(noise_offset * NOISE_LENGTH)
            noise = _noise_levels(grain, 2 + pixels.size // NOISE_LENGTH)[start : start + pixels.size]
            noisy = noise.reshape(pixels.shape) + pixels
            picture = Image.fromarray(noisy.clip(0, 255, out=noisy).astype(np.uint8))
        return picture.filter(ImageFilter.Color3DLUT(_KNOTS, self._tables[number]))

    def on_images(self, images: Tensor, draws: Tensor) -> Tensor:
        """`(N, 3, H, W)`, uint8 or float in 0..1, with draws `(N, 2)`."""
        if images.dtype != torch.uint8:
            return self._on_floats(images.float(), draws).to(images.dtype)
        if not images.is_cpu:
            return to_uint8(self._on_floats(to_float(images), draws))
        shifted = np.empty((len(images), *images.shape[2:], 3), np.uint8)
        for result, pixels, own in zip(shifted, images.numpy(), draws.tolist(), strict=True):
            picture = Image.merge("RGB", [Image.fromarray(plane) for plane in pixels])
            result[...] = self.on_picture(picture, *own)
        return torch.from_numpy(shifted).movedim(-1, 1)

    def _on_floats(self, images: Tensor, draws: Tensor) -> Tensor:
        numbers = (draws[:, 0].double() * len(self._grains)).long().tolist()
        grains = torch.tensor([self._grains[number] for number in numbers]) / 255
        colors = with_grain(images, grains[:, None], draws[:, 1:]).movedim(1, -1)[:, None] * 2 - 1
        tables = torch.from_numpy(self._tables[numbers]).to(images.device).view(-1, _KNOTS, _KNOTS, _KNOTS, 3)
        return F.grid_sample(tables.movedim(-1, 1), colors, padding_mode="border", align_corners=True)[:, :, 0]


@lru_cache(maxsize=64)
def _noise_levels(grain: int, repeats: int) -> NDArray[np.int16]:
    return (grain * noise_sequence(repeats, torch.device("cpu"))).round().short().numpy()
