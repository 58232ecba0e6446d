"""How the light of two sets of photos differs, as a tone curve for each channel. It needs no pairs, labels or model."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import bdtrc, fdtrc
from torch import Tensor, nn
from torch.nn import functional as F

from tintproof.color.spaces import CLIPPED, OPPONENT, to_float

KNOTS = 33  # The usual size of a .cube file. Curves are `(3, KNOTS)`, over evenly spaced levels in 0..1.
CUBE_SIGNATURE = b"# Written by tintproof calibrate."

_FLARE_OF_A_SET = 0.02  # Added before a logarithm, so that noise in the blacks does not pass for a color.
# Penalties on how the gain bends and slopes over the levels. Without them, a curve follows what the photos show.
_STIFFNESS, _FLATNESS = 3.0, 0.1

Quantiles = NDArray[np.float64]  # `(3, count)` in 0..1.

_SAMPLES_ACROSS, _LAYOUT_SIDE = 24, 16
_FLARE_OF_A_PHOTO = 0.04
_QUANTILES_OF_A_SET = np.array([0.005, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 0.995])
_QUANTILES_OF_A_PHOTO = torch.tensor([0.03, 0.2, 0.5, 0.8, 0.97])
_NEIGHBORS = 5
_CHANCE = 0.05  # Of a false alarm, and of calling one of the user's own photos strange.
_FEWEST_OF_A_LIGHT, _DEVIATIONS_BETWEEN_LIGHTS = 8, 4
_ROUNDS_OF_CLUSTERING = 5
# The squared distance between two sets' mean layouts, over the variance within them.
_OTHER_THINGS = 0.5
_LOOKING_ALIKE = 0.8  # As a correlation between two photos' light and dark.


def _identity_curves() -> Tensor:
    return torch.linspace(0, 1, KNOTS).expand(3, -1)


def fit_curves(source: Quantiles, target: Quantiles) -> Tensor:
    """Smooth curves that take the source's quantiles near the target's. Swapping the two gives their inverse."""
    grid, basis = np.linspace(np.log(_FLARE_OF_A_SET), np.log(1 + _FLARE_OF_A_SET), KNOTS), np.eye(KNOTS)
    bends, slopes = np.diff(basis, 2, axis=0), np.diff(basis, 1, axis=0)
    penalty = _STIFFNESS * bends.T @ bends + _FLATNESS * slopes.T @ slopes
    curves = []
    for before, after in zip(np.log(source + _FLARE_OF_A_SET), np.log(target + _FLARE_OF_A_SET), strict=True):
        # Past the first quantile that clips, as a daylight sky does, the others say nothing of the gain.
        known = 1 + np.searchsorted(np.maximum(before, after), np.log(CLIPPED + _FLARE_OF_A_SET))
        before, after = before[:known], after[:known]
        # The logarithm of the gain, as a function of the level halfway between the two.
        design = np.stack([np.interp((before + after) / 2, grid, knot) for knot in basis], 1)
        gains = np.linalg.solve(design.T @ design + penalty, design.T @ (after - before))
        # Beyond the grid, the gain stays as it is.
        levels, gains = np.r_[grid[0] - 5, grid, grid[-1] + 5], np.r_[gains[0], gains, gains[-1]]
        inputs, outputs = (
            np.maximum.accumulate(np.exp(levels + side * gains / 2) - _FLARE_OF_A_SET) for side in (-1, 1)
        )
        curves.append(np.interp(np.linspace(0, 1, KNOTS), inputs, outputs))
    return torch.tensor(np.array(curves)).float().clamp(0, 1)


def curved(images: Tensor, curves: Tensor) -> Tensor:
    """Images `(N, 3, H, W)` in 0..1 under one set of curves, or under one for each image."""
    places = images.clamp(0, 1).flatten(2) * (KNOTS - 1)
    below = places.long().clamp(max=KNOTS - 2)
    curves = curves.to(images).expand(len(images), 3, KNOTS)
    return curves.gather(2, below).lerp(curves.gather(2, below + 1), places - below).view(images.shape)


def as_cube(curves: Tensor) -> bytes:
    """A 3D table in Adobe's Cube format, in which red changes fastest."""
    reds, greens, blues = ([f"{value:.6f}" for value in curve] for curve in curves.tolist())
    lines = (f"{red} {green} {blue}\n" for blue, green, red in itertools.product(blues, greens, reds))
    return CUBE_SIGNATURE + f"\nLUT_3D_SIZE {KNOTS}\n{''.join(lines)}".encode()


@dataclass(frozen=True)
class PhotoColors:
    """All that is needed of a set of photos."""

    samples: Tensor  # A grid of single pixels from each. Averaging would make colors that a shift treats differently.
    thumbnails: Tensor
    classes: Tensor | None = None  # What a model takes each for.

    @classmethod
    def of(cls, batches: Iterable[Tensor]) -> "PhotoColors":
        """From uint8 batches of any shapes."""
        parts = [(_sampled(each), F.adaptive_avg_pool2d(each, _LAYOUT_SIDE)) for each in map(to_float, batches)]
        return cls(*(torch.cat(each).cpu() for each in zip(*parts, strict=True)))

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, rows: Tensor) -> "PhotoColors":
        return PhotoColors(
            self.samples[rows], self.thumbnails[rows], None if self.classes is None else self.classes[rows]
        )

    def under(self, curves: Tensor) -> "PhotoColors":
        return PhotoColors(curved(self.samples, curves), curved(self.thumbnails, curves))

    @cached_property
    def features(self) -> Tensor:
        """`(N, 3, 5)`: quantiles of each photo's brightness and two chromas, in logarithms, which a light adds to."""
        ordered = _logarithms(self.samples).sort(2).values
        return ordered[:, :, (_QUANTILES_OF_A_PHOTO * ordered.shape[2]).long()]

    @cached_property
    def spread(self) -> Tensor:
        """How far photos differ in brightness and in each chroma."""
        return self.features.var(0, correction=0).mean(1).sqrt() + 0.01

    def quantiles(self, weights: Tensor | None = None) -> Quantiles:
        """Of each channel, over all photos, each of which counts by its weight."""
        levels = (self.samples.flatten(2) * 255).round().long()
        weights = (torch.ones(len(self)) if weights is None else weights).repeat_interleave(levels.shape[2])
        counts = np.stack([channel.flatten().bincount(weights, 256) for channel in levels.unbind(1)]) + 1e-9
        shares = np.pad(counts.cumsum(1) / counts.sum(1, keepdims=True), ((0, 0), (1, 0)))
        edges = (np.arange(257) - 0.5).clip(0, 255) / 255
        return np.stack([np.interp(_QUANTILES_OF_A_SET, each, edges) for each in shares])

    def nearest(self, others: "PhotoColors") -> tuple[Tensor, Tensor]:
        """For each of the others, the logarithm of its distance to the likest of these photos, and which those are."""
        ours, theirs = ((each.features / self.spread[:, None]).flatten(1) for each in (self, others))
        own = int(others is self)
        distances, rows = torch.cdist(theirs, ours).topk(min(len(self), _NEIGHBORS + own), largest=False)
        return (distances[:, own:].mean(1) + 1e-3).log(), rows[:, own:]

    def finds_strange(self, others: "PhotoColors") -> np.ndarray:
        """Which of the others are further from these photos than nearly any of these is from the rest."""
        return (self.nearest(others)[0] > self.nearest(self)[0].quantile(1 - _CHANCE)).numpy()


class Light(NamedTuple):
    """The field photos of one light. Where no shift was found, its curves change nothing."""

    photos: Tensor  # Their places in the field.
    p_value: float
    is_shifted: bool
    undoing: Tensor  # Curves from the field to the user's own photos.
    simulating: Tensor  # And back.
    suspected: Tensor  # What would undo a difference in color, even if that may be one of content.


class Calibration(nn.Module):
    """Maps field photos, RGB `(N, 3, H, W)` in 0..1, to the user's own light, each by the curves of its light."""

    curves: Tensor
    centers: Tensor
    spread: Tensor

    def __init__(self, curves: Tensor, centers: Tensor, spread: Tensor) -> None:
        super().__init__()
        for name, values in (("curves", curves), ("centers", centers), ("spread", spread)):
            self.register_buffer(name, values)

    def forward(self, images: Tensor) -> Tensor:
        offsets = _logarithms(_sampled(images)).mean(2)[:, None] - self.centers.to(images)
        lights = (offsets / self.spread.to(images)).norm(dim=2).argmin(1)
        return curved(images, self.curves.to(images)[lights])


@dataclass(frozen=True)
class Match:
    """What sets the `field` apart from the user's `own` photos."""

    own: PhotoColors
    field: PhotoColors

    @cached_property
    def lights(self) -> list[Light]:
        """Shifted ones come first, and the larger before the smaller."""
        lights = [self._light(rows) for rows in self._modes(torch.arange(len(self.field)))]
        # Some photos may be like the user's own, and the others so varied that no gap parts the two.
        if len(lights) == 1 and (groups := self._usual_and_strange()):
            usual, strange = map(self._light, groups)
            # A cast can be small beside what the photos show, and so pass for usual. Undoing it still helps most.
            shares_the_shift = usual.is_shifted or self._gains(lights[0].undoing, usual.photos).quantile(0.25) > 0
            if strange.is_shifted and not (lights[0].is_shifted and shares_the_shift):
                lights = [usual, strange]
        return sorted(lights, key=lambda each: (not each.is_shifted, -len(each.photos)))

    @property
    def is_shifted(self) -> bool:
        return self.lights[0].is_shifted

    @property
    def shows_other_things(self) -> bool:
        """Frames of one drive differ so little that another drive's layout seems far. But they still look alike."""
        ours, theirs = (F.avg_pool2d(each.thumbnails.mean(1), 2).flatten(1) for each in (self.own, self.field))
        ours, theirs = (F.normalize(each - each.mean(1, keepdim=True)) for each in (ours, theirs))
        likeness = (theirs @ ours.T).topk(_NEIGHBORS).values.mean(1).median()
        distance = max(map(_distance_between_means, _layouts(self.own.thumbnails), _layouts(self.field.thumbnails)))
        return distance > _OTHER_THINGS and float(likeness) < _LOOKING_ALIKE

    def calibration(self, suspected: bool = False) -> Calibration:
        curves = [light.suspected if suspected else light.undoing for light in self.lights]
        centers = [_logarithms(self.field.samples[light.photos]).mean((0, 2)) for light in self.lights]
        return Calibration(torch.stack(curves), torch.stack(centers), self.own.spread)

    def _light(self, rows: Tensor) -> Light:
        """Content is no cast. Colors must differ beyond chance and beyond what other shares of the classes explain.

        And undoing the difference must bring the photos nearer to the user's own, where it would spoil mere content.
        """
        own, photos = self.own, self.field[rows]
        theirs = photos.quantiles()
        rough = fit_curves(theirs, own.quantiles())
        alike, gains = own.nearest(photos.under(rough))[1], self._gains(rough, rows)
        p_value = _hotelling_p_value(*self._within_classes(rows))
        # The curves match the photos to those of the user's own that they resemble, whatever share those have.
        ours = own.quantiles(alike.flatten().bincount(minlength=len(own)).float())
        undoing = fit_curves(theirs, ours) if p_value <= _CHANCE else _identity_curves()
        if p_value > _CHANCE or gains.mean() <= gains.std() / len(rows) ** 0.5:
            return Light(rows, p_value, False, _identity_curves(), _identity_curves(), undoing)
        return Light(rows, p_value, True, undoing, fit_curves(ours, theirs), undoing)

    def _gains(self, curves: Tensor, rows: Tensor) -> Tensor:
        """How much nearer the curves bring each of these field photos to the user's own."""
        photos = self.field[rows]
        return self.own.nearest(photos)[0] - self.own.nearest(photos.under(curves))[0]

    def _within_classes(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The features of both sets, less what is usual for each photo's class among the user's own."""
        ours, theirs = self.own.features.flatten(1), self.field.features[rows].flatten(1)
        if self.own.classes is None or self.field.classes is None:
            return ours, theirs
        is_member = torch.cat([self.own.classes, self.field.classes[rows]])[:, None] == self.own.classes
        is_member[is_member.sum(1) < 2 * _NEIGHBORS] = True  # Too few to say what is usual.
        usual = is_member.float() @ ours / is_member.sum(1, keepdim=True)
        return ours - usual[: len(ours)], theirs - usual[len(ours) :]

    def _usual_and_strange(self) -> tuple[Tensor, Tensor] | None:
        """Two clusters, grown from the photos that are unlike any of the user's, if there are too many of those."""
        is_strange = torch.from_numpy(self.own.finds_strange(self.field))
        if bdtrc(int(is_strange.sum()) - 1, len(is_strange), 2 * _CHANCE) > _CHANCE:
            return None
        points, is_apart = self._places, is_strange
        for _ in range(_ROUNDS_OF_CLUSTERING):
            if min(is_apart.sum(), (~is_apart).sum()) < _FEWEST_OF_A_LIGHT:
                return None
            centers = torch.stack([points[~is_apart].mean(0), points[is_apart].mean(0)])
            is_apart = torch.cdist(points, centers).argmin(1).bool() & is_strange
        usual, strange = (~is_apart).nonzero()[:, 0], is_apart.nonzero()[:, 0]
        return (usual, strange) if len(strange) >= _FEWEST_OF_A_LIGHT and 3 * len(usual) >= len(strange) else None

    @cached_property
    def _places(self) -> Tensor:
        """Each field photo's brightness and chromas, in deviations between the user's own."""
        return self.field.features.mean(2) / self.own.spread

    def _modes(self, rows: Tensor) -> list[Tensor]:
        """Split the photos wherever a gap parts them that is wide beside their own spread and the user's."""
        if len(rows) < 2 * _FEWEST_OF_A_LIGHT:
            return [rows]
        points = self._places[rows]
        along, order = (points @ torch.linalg.svd(points - points.mean(0), full_matrices=False).Vh[0]).sort()

        def gap(cut: int) -> float:
            low, high = along[:cut], along[cut:]
            within = (low.std() + high.std()) / 2
            return float((high.mean() - low.mean()) / within.clamp(min=1))

        cut = max(range(_FEWEST_OF_A_LIGHT, len(rows) - _FEWEST_OF_A_LIGHT + 1), key=gap)
        if gap(cut) < _DEVIATIONS_BETWEEN_LIGHTS:
            return [rows]
        return [*self._modes(rows[order[:cut]]), *self._modes(rows[order[cut:]])]


def _sampled(images: Tensor) -> Tensor:
    return F.interpolate(images, (_SAMPLES_ACROSS, _SAMPLES_ACROSS), mode="nearest-exact")


def _logarithms(images: Tensor) -> Tensor:
    """`(N, 3, pixels)`, along the opponent axes."""
    return torch.matmul(OPPONENT.to(images), (images.flatten(2).clamp(min=0) + _FLARE_OF_A_PHOTO).log())


def _layouts(thumbnails: Tensor) -> list[Tensor]:
    """Where in a photo its edges lie, and where its colorful parts. No change of light moves either."""
    gray, colors = thumbnails.mean(1, keepdim=True), (thumbnails + _FLARE_OF_A_PHOTO).log()
    edges = torch.cat([gray.diff(dim=3)[..., 1:, :], gray.diff(dim=2)[..., 1:]], 1).abs()
    colors = colors - colors.mean((2, 3), keepdim=True)
    chroma = (colors - colors.mean(1, keepdim=True)).norm(dim=1, keepdim=True)
    grids = (F.adaptive_avg_pool2d(each, 4).flatten(1) for each in (edges, chroma))
    return [grid / (grid.mean(1, keepdim=True) + floor) for grid, floor in zip(grids, (1e-4, 5e-3), strict=True)]


def _distance_between_means(ours: Tensor, theirs: Tensor) -> float:
    """Squared, over the variance between photos, and less what sampling adds."""
    variance = (ours.var(0).sum() + theirs.var(0).sum()) / 2 + 1e-2
    return float((ours.mean(0) - theirs.mean(0)).square().sum() / variance) - 1 / len(ours) - 1 / len(theirs)


def _hotelling_p_value(one: Tensor, other: Tensor) -> float:
    """The chance of means this far apart, if both samples came from one source."""
    count, width = len(one) + len(other), one.shape[1]
    centered, gap = (
        torch.cat([one - one.mean(0), other - other.mean(0)]).double(),
        (one.mean(0) - other.mean(0)).double(),
    )
    covariance = centered.T @ centered / (count - 2) + 1e-6 * torch.eye(width)
    t_squared = len(one) * len(other) / count * gap @ torch.linalg.solve(covariance, gap)
    return float(fdtrc(width, count - width - 1, float(t_squared) * (count - width - 1) / (width * (count - 2))))
