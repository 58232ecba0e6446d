"""A small network that undoes what light and cameras do, and leaves other images as they are."""

import torch
from torch import Tensor, nn

from tintproof.color.pixels import affine
from tintproof.color.whitening import OPPONENT
from tintproof.models.shield import thumbnail

SIDE = 16

_INPUTS, _HIDDEN = 96, 256
# How sharply pixels are weighted toward each end of an axis of color.
_SHARPNESSES = (-4, -1.3, 1.3, 4)
# Along the opponent axes: a usual photo's mean, how far means differ, and the logarithm of a usual deviation.
_USUAL_MEAN, _SPREAD_OF_MEANS, _USUAL_LOG_DEVIATION = (0.8, 0, 0), (0.5, 0.15, 0.15), (-1.2, -3, -3)
_DARKEST = 1e-4  # A power has no finite slope at black.
_FLARE = 0.02  # Added before a logarithm, so that noise in the blacks does not pass for a color.


class Corrector(nn.Module):
    """Predicts from an image's colors what their mean and spread were before a shift, and gives them back.

    It does so with a tone curve and a color matrix. A correction that would move the pixels by less than `caution` on
    average is left out, and one of twice that is applied in full.
    """

    caution: Tensor
    opponent: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("caution", torch.tensor(0.01))
        self.register_buffer("opponent", OPPONENT.clone(), persistent=False)
        # Convolutions over a single pixel, which the optimizer for filters then trains.
        self.hidden = nn.Sequential(
            nn.Conv2d(_INPUTS, _HIDDEN, 1), nn.SiLU(), nn.Conv2d(_HIDDEN, _HIDDEN, 1), nn.SiLU()
        )
        self.estimates = nn.Linear(_HIDDEN, 1 + 9 + 3 + 3 + 6)
        for layer in self.hidden[::2]:
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        for parameter in self.estimates.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        small = thumbnail(images, SIDE)
        correction = self.correction(small)
        size = (corrected(small, *correction).clamp(0, 1) - small).abs().mean((1, 2, 3), keepdim=True)
        share = (size / self.caution - 1).clamp(0, 1)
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
