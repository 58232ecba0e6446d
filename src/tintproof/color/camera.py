"""The camera model: what becomes of a photo under another stain, lamp, exposure, sensor and processing, all at once."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tintproof.color.illuminants import lighting_matrix
from tintproof.color.pixels import affine
from tintproof.color.spaces import chroma_matrix, from_linear, to_linear
from tintproof.conditions import Conditions

# Columns: the optical densities of hematoxylin, eosin and DAB (Ruifrok and Johnston, 2001).
_STAINS = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]).T
# Noise is read from one stored sequence, which is far quicker than drawing it. A prime length lines up with no image.
NOISE_LENGTH = 524_287
_SLOPE_OF_A_ROOT = 0.5


class Shot(NamedTuple):
    """The camera's settings for each of N images. Each is `(N, 1)`, but for the nine `leaks` and two `stains`."""

    kelvin: Tensor
    tint: Tensor
    stops: Tensor
    gamma: Tensor
    hue: Tensor
    saturation: Tensor
    noise: Tensor
    noise_offset: Tensor  # In 0..1.
    leaks: Tensor
    stains: Tensor

    @classmethod
    def unpacked(cls, parameters: Tensor) -> "Shot":
        return cls(*parameters.split(_WIDTHS, 1))

    @property
    def grain(self) -> Tensor:
        """The deviation of the noise to add to a photo before it is dimmed, so that it has that light's shot noise.

        Shot noise grows with the root of the light, which sRGB's curve nearly undoes, so one deviation serves for all
        levels. The photo brings the noise of its own light along.
        """
        return _SLOPE_OF_A_ROOT * self.noise * ((-self.stops).exp2() - 1).clamp(min=0).sqrt()

    def packed(self) -> Tensor:
        return torch.cat(self, 1)


_WIDTHS = [1] * 8 + [9, 2]
SHOT_PARAMETERS = sum(_WIDTHS)


def draw_shots(conditions: Conditions, uniform: Tensor) -> Tensor:
    """Packed shots anywhere within the conditions, from numbers `(N, SHOT_PARAMETERS)` in 0..1."""
    shares = Shot.unpacked(uniform)

    def between(low: float, high: float, share: Tensor) -> Tensor:
        return low + (high - low) * share

    # Lamps are spread by reciprocal temperature, as the eye tells them apart, and gammas by their ratio.
    return Shot(
        kelvin=1 / between(1 / conditions.kelvin[0], 1 / conditions.kelvin[1], shares.kelvin),
        tint=between(*conditions.tint, shares.tint),
        stops=between(*conditions.stops, shares.stops),
        gamma=conditions.gamma[0] * (conditions.gamma[1] / conditions.gamma[0]) ** shares.gamma,
        hue=between(*conditions.hue, shares.hue),
        saturation=between(*conditions.saturation, shares.saturation),
        noise=torch.full_like(shares.noise, conditions.noise),
        noise_offset=shares.noise_offset,
        leaks=(2 * shares.leaks - 1) * conditions.leak[1],
        stains=1 + (2 * shares.stains - 1) * conditions.stain[1],
    ).packed()


def photographed(images: Tensor, parameters: Tensor) -> Tensor:
    """Images `(N, 3, H, W)` in 0..1 under packed shots, unclipped. Steps that change nothing are left out."""
    shot = Shot.unpacked(parameters.cpu().expand(len(images), -1))
    images = with_grain(images, shot.grain, shot.noise_offset)
    if (shot.stains != 1).any():
        images = stained(images, shot.stains.to(images))
    mixing = leak_matrix(shot.leaks) @ lighting_matrix(shot.kelvin[:, 0], shot.tint[:, 0])
    images = from_linear(affine(to_linear(images), mixing * shot.stops.exp2()[..., None]))
    if (shot.gamma != 1).any():
        images = images.pow(shot.gamma.to(images)[..., None, None])
    if (shot.saturation != 1).any() or shot.hue.any():
        images = affine(images, chroma_matrix(shot.saturation[:, 0], shot.hue[:, 0].deg2rad()))
    return images


def softened(images: Tensor, haze: Tensor, blur: Tensor) -> Tensor:
    """Through a lens that veils an image with a share `haze` of its mean color, and blurs it by a share of its side."""
    height, width = images.shape[-2:]
    deviations = (blur * min(height, width)).clamp(min=0.01)[..., None, None]

    def gaussian(length: int) -> Tensor:
        places = torch.arange(length, device=images.device)
        # Clamped, because the tiniest floats are slow to multiply.
        return (-0.5 * ((places[:, None] - places) / deviations) ** 2).clamp(min=-30).softmax(3)

    blurred = gaussian(height) @ images @ gaussian(width).mT
    return blurred.lerp(blurred.mean((2, 3), keepdim=True), haze[..., None, None])


def leak_matrix(leaks: Tensor) -> Tensor:
    """From `(N, 9)` to matrices in which channels leak into each other, and white stays white."""
    leaks = leaks.unflatten(1, (3, 3)) * (1 - torch.eye(3))
    return leaks + torch.diag_embed(1 - leaks.sum(2))


def stained(images: Tensor, factors: Tensor) -> Tensor:
    """With `factors` `(N, 2)` times as much hematoxylin and eosin."""
    factors = torch.cat([factors, torch.ones_like(factors[:, :1])], 1)
    # Black has no finite density. A quarter of a level still rounds to it.
    amounts = affine(-images.clamp(min=0.25 / 255).log(), _STAINS.inverse())
    return (-affine(amounts * factors[..., None, None], _STAINS)).exp()


def with_grain(images: Tensor, deviations: Tensor, offsets: Tensor) -> Tensor:
    """Add normal noise. For each image, `offsets` `(N, 1)` in 0..1 say where in the stored sequence it starts."""
    if not deviations.any():
        return images
    count = images.shape[1:].numel()
    sequence = noise_sequence(2 + count // NOISE_LENGTH, images.device)
    starts = (offsets[:, 0].double() * NOISE_LENGTH).long().tolist()
    noise = torch.stack([sequence[start : start + count] for start in starts]).view(images.shape)
    return (images + deviations.to(images)[..., None, None] * noise).clamp(0, 1)


@cache
def noise_sequence(repeats: int, device: torch.device) -> Tensor:
    """NumPy keeps the stream of this older generator the same for good, so stored parameters replay."""
    normal = np.random.RandomState(0).standard_normal(NOISE_LENGTH)
    return torch.from_numpy(normal).float().repeat(repeats).to(device)
