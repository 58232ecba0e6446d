"""The camera model: a photo under another stain, lamp, exposure, sensor and processing, all at once."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn import functional as F

from tintproof.color.spaces import LINEAR_TO_XYZ, affine, chroma_matrix, from_linear, to_float, to_linear, to_uint8
from tintproof.conditions import DAYLIGHT, SETTINGS, Conditions

COOLEST_LAMP, HOTTEST_LAMP = SETTINGS["kelvin"].limits  # Where Krystek's approximation holds.

_D65 = torch.tensor([0.19783, 0.31222]).double()  # sRGB's white, in CIE 1960 (u, v).
_BRADFORD = torch.tensor([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]).double()

# Columns: the optical densities of hematoxylin, eosin and DAB (Ruifrok and Johnston, 2001).
_STAINS = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]).T
# Noise is read from one stored sequence, which is far quicker than drawing it. A prime length lines up with no image.
_NOISE_LENGTH = 524_287
_SLOPE_OF_A_ROOT = 0.5

_CLIPPING_STARTS, _MOST_WAVES = 0.9, 3

_TABLE_KNOTS = 13
_SHOTS_AT_ONCE = 32


def lighting_matrix(kelvin: float | Tensor, tint: float | Tensor) -> Tensor:
    """The Bradford transform, on linear sRGB, from daylight to a lamp of the same luminance."""
    to_cones = _BRADFORD @ LINEAR_TO_XYZ.double()
    gains = (white_point(kelvin, tint) @ _BRADFORD.T) / (_BRADFORD @ white_point(DAYLIGHT, 0))
    return (to_cones.inverse() @ gains.diag_embed() @ to_cones).float()


def lamp_of(gains: Tensor) -> tuple[float, float, float]:
    """The kelvin, tint and stops of the lamp that turns white into this linear RGB, or of the nearest one."""
    x, y, z = LINEAR_TO_XYZ.double() @ gains.double()
    color = torch.stack([4 * x, 6 * y]) / (x + 15 * y + 3 * z)
    color += _black_body(DAYLIGHT) - _D65
    lamps = 1e6 / torch.arange(1e6 / HOTTEST_LAMP, 1e6 / COOLEST_LAMP)
    kelvin = float(lamps[(_black_body(lamps) - color).norm(dim=1).argmin()])
    return kelvin, float((color - _black_body(kelvin)) @ _toward_green(kelvin)), float(y.log2())


def white_point(kelvin: float | Tensor, tint: float | Tensor) -> Tensor:
    """XYZ at Y = 1. `tint` is Duv, the distance from a black body's color: green above 0, magenta below."""
    u, v = (_black_body(kelvin) + _as_double(tint)[..., None] * _toward_green(kelvin)).unbind(-1)
    return torch.stack([1.5 * u / v, torch.ones_like(u), (2 - u / 2 - 5 * v) / v], -1)


def _toward_green(kelvin: float | Tensor) -> Tensor:
    u, v = (_black_body(_as_double(kelvin) + 1) - _black_body(_as_double(kelvin) - 1)).unbind(-1)
    return torch.stack([v, -u], -1) / u.hypot(v)[..., None]


def _black_body(kelvin: float | Tensor) -> Tensor:
    """CIE 1960 (u, v), by Krystek (1985)."""
    powers = _as_double(kelvin)[..., None] ** torch.arange(3)
    above = powers.new_tensor(
        [[0.860117757, 1.54118254e-4, 1.28641212e-7], [0.317398726, 4.22806245e-5, 4.20481691e-8]]
    )
    below = powers.new_tensor([[1, 8.42420235e-4, 7.08145163e-7], [1, -2.89741816e-5, 1.61456053e-7]])
    return (powers @ above.T) / (powers @ below.T)


def _as_double(values: float | Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64)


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
    images = _with_grain(images, shot.grain, shot.noise_offset)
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


def with_highlights_unclipped(images: Tensor, settings: Tensor) -> Tensor:
    """As if exposed for the highlights. What was clipped, such as a sky, then shows shades of its own.

    The `settings` `(N, 4)`, in 0..1, are how much brighter those were, and the slopes and the phase of their waves.
    """
    headroom, across, down, phase = settings[..., None, None].split(1, 1)
    rows, columns = (torch.linspace(0, _MOST_WAVES, side, device=images.device) for side in images.shape[2:])
    waves = (torch.pi * (down * rows[:, None] + across * columns + phase)).cos().square()
    clipped = ((images - _CLIPPING_STARTS) / (1 - _CLIPPING_STARTS)).clamp(0, 1)
    gains: Tensor = (1 + headroom * waves * clipped) / (1 + headroom)
    return images * gains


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


def _with_grain(images: Tensor, deviations: Tensor, offsets: Tensor) -> Tensor:
    """Add normal noise. For each image, `offsets` `(N, 1)` in 0..1 say where in the stored sequence it starts."""
    if not deviations.any():
        return images
    count = images.shape[1:].numel()
    sequence = _noise_sequence(2 + count // _NOISE_LENGTH, images.device)
    starts = (offsets[:, 0].double() * _NOISE_LENGTH).long().tolist()
    noise = torch.stack([sequence[start : start + count] for start in starts]).view(images.shape)
    return (images + deviations.to(images)[..., None, None] * noise).clamp(0, 1)


@cache
def _noise_sequence(repeats: int, device: torch.device) -> Tensor:
    """NumPy keeps the stream of this older generator the same for good, so stored parameters replay."""
    normal = np.random.RandomState(0).standard_normal(_NOISE_LENGTH)
    return torch.from_numpy(normal).float().repeat(repeats).to(device)


class Lights:
    """Each image takes two numbers in 0..1. The first picks its shot, and the second its noise."""

    def __init__(self, shots: Tensor) -> None:
        shot, knots = Shot.unpacked(shots), torch.linspace(0, 1, _TABLE_KNOTS)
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
            pixels, start = np.asarray(picture), int(noise_offset * _NOISE_LENGTH)
            noise = _noise_levels(grain, 2 + pixels.size // _NOISE_LENGTH)[start : start + pixels.size]
            noisy = noise.reshape(pixels.shape) + pixels
            picture = Image.fromarray(noisy.clip(0, 255, out=noisy).astype(np.uint8))
        return picture.filter(ImageFilter.Color3DLUT(_TABLE_KNOTS, self._tables[number]))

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
        colors = _with_grain(images, grains[:, None], draws[:, 1:]).movedim(1, -1)[:, None] * 2 - 1
        tables = (
            torch.from_numpy(self._tables[numbers])
            .to(images.device)
            .view(-1, _TABLE_KNOTS, _TABLE_KNOTS, _TABLE_KNOTS, 3)
        )
        return F.grid_sample(tables.movedim(-1, 1), colors, padding_mode="border", align_corners=True)[:, :, 0]


@lru_cache(maxsize=64)
def _noise_levels(grain: int, repeats: int) -> NDArray[np.int16]:
    return (grain * _noise_sequence(repeats, torch.device("cpu"))).round().short().numpy()
