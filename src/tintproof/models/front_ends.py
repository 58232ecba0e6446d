"""The small networks that correct colors in front of a hardened model.

A corrector undoes what light and cameras do. A shield undoes remixed channels. A model may have both.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from tintproof.color.spaces import OPPONENT, affine
from tintproof.models.checkpoints import Weights, load_weights

CORRECTOR_SIDE = 16

_CORRECTOR_INPUTS, _CORRECTOR_HIDDEN = 96, 256
# How sharply pixels are weighted toward each end of an axis of color.
_SHARPNESSES = (-4, -1.3, 1.3, 4)
# Along the opponent axes: a usual photo's mean, how far means differ, and the logarithm of a usual deviation.
_USUAL_MEAN, _SPREAD_OF_MEANS, _USUAL_LOG_DEVIATION = (0.8, 0, 0), (0.5, 0.15, 0.15), (-1.2, -3, -3)
_DARKEST = 1e-4  # A power has no finite slope at black.
_FLARE = 0.02  # Added before a logarithm, so that noise in the blacks does not pass for a color.

SHIPPED_SHIELD = Path(__file__).parent.parent / "assets" / "shield.safetensors"
SHIELD_SIDE = 32

_WIDTH, _SHIELD_HIDDEN = 32, 256
_LOCAL_STRIDE = 4

# About one 8-bit level, squared. It keeps gray and blank images finite, and caps the gain on rounding noise.
_RIDGE = 1e-5


class Corrector(nn.Module):
    """Predicts from an image's colors what their mean and spread were before a shift, and gives them back.

    It does so with a tone curve and a color matrix. A correction that would move the pixels by less than
    `least_change` on average is left out, and one of twice that is applied in full.
    """

    least_change: Tensor
    opponent: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("least_change", torch.tensor(0.01))
        self.register_buffer("opponent", OPPONENT.clone(), persistent=False)
        # Convolutions over a single pixel, which the optimizer for filters then trains.
        self.hidden = nn.Sequential(
            nn.Conv2d(_CORRECTOR_INPUTS, _CORRECTOR_HIDDEN, 1),
            nn.SiLU(),
            nn.Conv2d(_CORRECTOR_HIDDEN, _CORRECTOR_HIDDEN, 1),
            nn.SiLU(),
        )
        self.estimates = nn.Linear(_CORRECTOR_HIDDEN, 1 + 9 + 3 + 3 + 6)
        for layer in self.hidden[::2]:
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        for parameter in self.estimates.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        small = thumbnail(images, CORRECTOR_SIDE)
        correction = self.correction(small)
        size = (corrected(small, *correction).clamp(0, 1) - small).abs().mean((1, 2, 3), keepdim=True)
        share = (size / self.least_change - 1).clamp(0, 1)
        return images + share * (corrected(images, *correction).clamp(0, 1) - images)

    def correction(self, thumbnails: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The powers `(N, 1)`, matrices `(N, 3, 3)` and offsets `(N, 3)` that restore these images."""
        colors, constant = thumbnails.flatten(2), thumbnails.new_tensor
        mean, deviation = self._moments(colors)
        features = self.hidden(self._summary(colors, mean, deviation)[..., None, None]).flatten(1)
        power, leaks, new_mean, new_deviation, doubts = self.estimates(features).split([1, 9, 3, 3, 6], 1)

        # Each of the six moments moves toward its estimate as far as the network doubts the image's own.
        in_mean, in_deviation = doubts.sigmoid().split(3, 1)
        new_mean = constant(_USUAL_MEAN) + new_mean * constant(_SPREAD_OF_MEANS)
        new_deviation = constant(_USUAL_LOG_DEVIATION) + new_deviation
        wanted_mean = mean + in_mean * (new_mean - mean)
        wanted_deviation = deviation * (in_deviation * (new_deviation - deviation.log())).exp()

        power = (power / 2).exp()
        curved_mean, curved_deviation = self._moments(_raised(colors, power[..., None]))
        mixing = torch.eye(3, device=colors.device) + leaks.unflatten(1, (3, 3)) / 2
        matrix = wanted_deviation[..., None] * mixing / curved_deviation[:, None]
        offset = wanted_mean - (matrix * curved_mean[:, None]).sum(2)
        return power, self.opponent.T @ matrix @ self.opponent, offset @ self.opponent

    def _moments(self, colors: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the deviation along each opponent axis."""
        axes = self.opponent @ colors
        mean = axes.mean(2)
        return mean, ((axes - mean[..., None]).square().mean(2) + 1e-5).sqrt()

    def _summary(self, colors: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
        """The colors at both ends of each axis, such as the lightest, which show the light. All are near unit scale."""
        red, green, blue = (colors.clamp(min=0) + _FLARE).log().unbind(1)
        ratios = torch.stack([(red + green + blue) / 3 + 1, 3 * (red - green), 3 * (blue - green)], 1)
        planes = torch.cat([4 * (colors - 0.5), ratios], 1)
        places = (self.opponent @ colors - mean[..., None]) / deviation[..., None]
        weights = torch.cat([places * sharpness for sharpness in _SHARPNESSES], 1).softmax(2)
        moments = [mean / mean.new_tensor(_SPREAD_OF_MEANS), deviation.log() + 3]
        return torch.cat(
            [(weights @ planes.mT).flatten(1), planes.mean(2), planes.amax(2), planes.amin(2), *moments], 1
        )


def corrected(images: Tensor, power: Tensor, matrix: Tensor, offset: Tensor) -> Tensor:
    """Unclipped, so that an overshoot keeps its gradient."""
    return affine(_raised(images, power[..., None, None]), matrix, offset)


def _raised(values: Tensor, power: Tensor) -> Tensor:
    return (values.clamp(min=_DARKEST).log() * power).exp()


class GatedCorrector(nn.Module):
    """The corrector of model folders of version 2. It is read and run, and no longer trained."""

    caution: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("caution", torch.zeros(()))
        self.features = nn.Sequential(
            *(nn.Conv2d(6, 16, 1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3, 2, 1), nn.ReLU()),
        )
        self.summary = nn.Sequential(nn.Linear(200, 128), nn.ReLU())
        self.settings = nn.Linear(128, 1 + 3 + 9 + 1)
        self.gate = nn.Linear(128, 1)

    def forward(self, images: Tensor) -> Tensor:
        summary = self._summarize(thumbnail(images))
        power, gains, leaks, offset = self.settings(summary).split([1, 3, 9, 1], 1)
        matrix = (torch.eye(3, device=images.device) + leaks.unflatten(1, (3, 3)) / 2) * gains.exp()[..., None]
        share: Tensor = (3 * (self.gate(summary) - self.caution)).sigmoid()[..., None, None]
        return images + share * (corrected(images, power.exp(), matrix, offset / 10).clamp(0, 1) - images)

    def _summarize(self, thumbnails: Tensor) -> Tensor:
        red, green, blue = thumbnails.unbind(1)
        chroma = thumbnails.amax(1) - thumbnails.amin(1)
        colors = torch.stack([red - green, blue - green, chroma - 0.25], 1)
        planes = torch.cat([(thumbnails - 0.5) * 4, colors * 6], 1)
        ordered = planes[:, :, ::2, ::2].flatten(2).sort(2).values
        quantiles = ordered[:, :, [0, 3, 12, 26, 64, 102, 153, 191, 229, 243, 252, 255]]
        features = self.features(planes)
        summary: Tensor = self.summary(
            torch.cat([features.mean((2, 3)), features.amax((2, 3)), quantiles.flatten(1)], 1)
        )
        return summary


class Shield(nn.Module):
    """Looks at a thumbnail, predicts one affine color correction, and applies it at full size.

    The correction repaints the whitened colors, and a gate blends it with doing nothing. So a normal image
    passes nearly unchanged, and a repainted one does not depend on how strong the shift was.
    """

    opponent: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("opponent", OPPONENT.clone(), persistent=False)
        self.local = nn.Sequential(_conv(6, _WIDTH, 2), _conv(_WIDTH, 2 * _WIDTH, 2), _conv(2 * _WIDTH, 2 * _WIDTH))
        self.scene = nn.Sequential(_conv(2 * _WIDTH, 3 * _WIDTH, 2), _conv(3 * _WIDTH, 3 * _WIDTH))
        self.statistics = _dense(15, 2 * _WIDTH)
        self.summary = _dense(3 * _WIDTH + 2 * _WIDTH + 3 * 2 * _WIDTH, _SHIELD_HIDDEN)
        self.outputs = nn.Linear(_SHIELD_HIDDEN, 9 + 3 + 1)
        self.palette = nn.Linear(_SHIELD_HIDDEN, 3 * 2 * _WIDTH)
        for parameter in (*self.outputs.parameters(), *self.palette.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        return affine(images, *self.correction(thumbnail(images))).clamp(0, 1)

    def correction(self, thumbnails: Tensor) -> tuple[Tensor, Tensor]:
        """The matrices `(N, 3, 3)` and offsets `(N, 3)` that restore these images, in RGB."""
        colors = self.opponent @ thumbnails.flatten(2)
        mean, factor, inverse = fit_whitening(colors)
        white = inverse @ (colors - mean)
        paint, tint, gate = self._predict(colors, white, mean, factor)

        # Brightness starts from what it was, and chroma from gray.
        brightness = colors.new_tensor([[1.0], [0.0], [0.0]])
        matrix = (paint + brightness * factor) @ inverse
        offset = tint + brightness * mean - matrix @ mean
        identity = torch.eye(3, dtype=colors.dtype, device=colors.device)
        to_rgb = self.opponent.T
        return identity + gate * (to_rgb @ matrix @ self.opponent - identity), (gate * (to_rgb @ offset))[..., 0]

    def _predict(self, colors: Tensor, white: Tensor, mean: Tensor, factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # The constants bring each input near unit scale, and let each output start with small steps.
        scaled = (colors - colors.new_tensor([[0.8], [0.0], [0.0]])) * colors.new_tensor([[2.0], [5.0], [5.0]])
        planes = torch.cat([scaled, white], 1).unflatten(2, (SHIELD_SIDE, SHIELD_SIDE))
        local = self.local(planes.contiguous(memory_format=torch.channels_last))
        spreads = factor.flatten(1)[:, ::4]
        statistics = self.statistics(torch.cat([mean.flatten(1) * 3, factor.flatten(1) * 5, spreads.log() / 2], 1))

        # Which whitened color goes with each feature. If sky is found, this says which direction is blue.
        coarse = F.avg_pool2d(planes[:, 3:], _LOCAL_STRIDE).flatten(2)
        pairings = local.flatten(2) @ coarse.mT / coarse.shape[2]

        summary = self.summary(torch.cat([self.scene(local).mean((2, 3)), statistics, pairings.flatten(1)], 1))
        paint, tint, gate = self.outputs(summary).split([9, 3, 1], 1)
        paint = 0.1 * paint.unflatten(1, (3, 3)) + 0.03 * self.palette(summary).unflatten(1, (3, -1)) @ pairings
        return paint, 0.2 * tint[..., None], gate[..., None].sigmoid()


def thumbnail(images: Tensor, side: int = SHIELD_SIDE) -> Tensor:
    """Average over areas, as two matrix products, which export to ONNX at any size."""
    height, width = images.shape[-2:]
    if height == width == side:
        return images
    return _averaging(height, side, images) @ images @ _averaging(width, side, images).T


def _averaging(length: int, side: int, like: Tensor) -> Tensor:
    """The share that each of `length` pixels has in each of a thumbnail's."""
    edges = torch.arange(side + 1, dtype=like.dtype, device=like.device)[:, None] * length / side
    covered = (edges - torch.arange(length, dtype=like.dtype, device=like.device)).clamp(0, 1)
    return (covered[1:] - covered[:-1]) * side / length


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def _dense(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU())


class Whitening(NamedTuple):
    """`white = inverse @ (colors - mean)`, and `factor` undoes `inverse`."""

    mean: Tensor
    factor: Tensor
    inverse: Tensor


def fit_whitening(colors: Tensor) -> Whitening:
    """Whiten colors `(N, 3, pixels)` by Cholesky's method, spelled out because ONNX has no operator for it.

    Any color matrix only rotates whitened colors, so a network sees faint chroma in them as clearly as strong chroma.
    """
    mean = colors.mean(2, keepdim=True)
    centered = colors - mean
    covariance = centered @ centered.mT / colors.shape[2]

    def root(variance: Tensor) -> Tensor:
        return (variance.clamp(min=0) + _RIDGE).sqrt()

    # factor = [[a, 0, 0], [b, c, 0], [d, e, f]]
    a = root(covariance[:, 0, 0])
    b, d = covariance[:, 1, 0] / a, covariance[:, 2, 0] / a
    c = root(covariance[:, 1, 1] - b * b)
    e = (covariance[:, 2, 1] - b * d) / c
    f = root(covariance[:, 2, 2] - d * d - e * e)
    factor = _lower_triangle(a, b, c, d, e, f)
    inverse = _lower_triangle(1 / a, -b / (a * c), 1 / c, (b * e - c * d) / (a * c * f), -e / (c * f), 1 / f)
    return Whitening(mean, factor, inverse)


def _lower_triangle(a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor, f: Tensor) -> Tensor:
    zero = torch.zeros_like(a)
    return torch.stack([a, zero, zero, b, c, zero, d, e, f], 1).reshape(-1, 3, 3)


class FrontEnd(NamedTuple):
    shield: Shield | None = None
    corrector: Corrector | GatedCorrector | None = None

    @classmethod
    def of(cls, module: nn.Module | None) -> "FrontEnd":
        parts = [] if module is None else list(module.modules())
        shield = next((part for part in parts if isinstance(part, Shield)), None)
        return cls(shield, next((part for part in parts if isinstance(part, Corrector | GatedCorrector)), None))

    def module(self) -> nn.Module | None:
        parts = [part for part in self if part is not None]
        return nn.Sequential(*parts).eval() if len(parts) > 1 else next(iter(parts), None)


def build_front_end(weights: Weights, source: object) -> nn.Module:
    """Its weights' names tell which parts it has."""
    has_corrector = any(name.endswith(("least_change", "caution")) for name in weights)
    has_shield = not has_corrector or any("palette" in name for name in weights)
    corrector = GatedCorrector if any(name.endswith("gate.bias") for name in weights) else Corrector
    module = FrontEnd(Shield() if has_shield else None, corrector() if has_corrector else None).module()
    assert module is not None
    load_weights(module, weights, source)
    return module.eval()


def shipped_shield() -> Shield:
    shield = Shield()
    load_weights(shield, load_file(SHIPPED_SHIELD), SHIPPED_SHIELD)
    return shield.eval()
