"""Shifts that come from lamps, sensors and a camera's own processing: alone, together, and as measured in a field."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import torch
from torch import Tensor

from tintproof.attacks.base import Attack, Level, ScalarSweep, Sweep, per_image, require_few_strengths, require_within
from tintproof.color.camera import (
    COOLEST_LAMP,
    HOTTEST_LAMP,
    SHOT_PARAMETERS,
    draw_shots,
    leak_matrix,
    lighting_matrix,
    photographed,
    stained,
)
from tintproof.color.matching import Calibration, Match, curved
from tintproof.color.spaces import (
    BT601,
    affine,
    all_levels,
    from_hsv,
    from_linear,
    looked_up,
    to_float,
    to_hsv,
    to_linear,
    to_uint8,
    ycbcr_matrix,
)
from tintproof.conditions import DAYLIGHT, EVERYDAY, NEUTRAL, Conditions
from tintproof.runtime.randomness import Draws

# Round figures for clear sea water, in which red fades first: loss per meter, and the water's own glow.
_ATTENUATION = (0.35, 0.07, 0.04)
_VEILING_LIGHT = (0.01, 0.15, 0.22)

_MOST_IMAGES = 1000


class _MixOfLight(Sweep):
    """Its parameters are a matrix, for values that are proportional to light."""

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return self._mixed(to_linear(images), parameters)

    def _render_few(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        light = looked_up(to_linear(to_float(all_levels(pixels.device))), pixels)
        return to_uint8(self._mixed(light, parameters))

    def _mixed(self, light: Tensor, parameters: Tensor) -> Tensor:
        return from_linear(affine(light, parameters.reshape(-1, 3, 3)))


class _CurveOfEachChannel(ScalarSweep):
    """No value depends on another, so 256 levels are shifted in place of all pixels."""

    def _render_few(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        levels = all_levels(pixels.device).expand(len(pixels), -1, -1, -1)
        return looked_up(super()._render_few(levels, parameters), pixels)


@dataclass(frozen=True)
class WhiteBalance(_MixOfLight):
    """Another lamp, with the camera set for daylight."""

    name = "white-balance"

    kelvin: tuple[float, ...] = (3000, 4000, 5000, 6500, 10000)
    tint: tuple[float, ...] = (-0.015, 0, 0.015)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(COOLEST_LAMP, HOTTEST_LAMP, kelvin=self.kelvin)
        require_within(-0.05, 0.05, tint=self.tint)
        require_few_strengths(len(set(self.kelvin)) * len(set(self.tint)))

    @property
    def neutral(self) -> dict[str, float]:
        return {"kelvin": DAYLIGHT, "tint": 0}

    def levels(self) -> list[Level]:
        return [
            Level(
                f"{kelvin:g} K" + (f", tint {tint:+g}" if tint else ""),
                {"kelvin": kelvin, "tint": tint},
                lighting_matrix(kelvin, tint).flatten().tolist(),
            )
            for tint in sorted(set(self.tint))
            for kelvin in sorted(set(self.kelvin))
        ]


@dataclass(frozen=True)
class ChannelGains(_CurveOfEachChannel):
    """Another lamp, on a camera that mixes no channels."""

    name, label, limits, unchanged = "channel-gains", "{:g} K", (COOLEST_LAMP, HOTTEST_LAMP), DAYLIGHT

    kelvin: tuple[float, ...] = (3000, 5000, 10000)

    def at(self, level: Level, draws: Draws) -> Tensor:
        """White turns as under `WhiteBalance`, and colors further. A real lamp did that (docs/methods.md)."""
        return lighting_matrix(level.parameters[0], 0).sum(1).clamp(min=0).expand(len(draws), -1)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return from_linear(to_linear(images) * per_image(parameters))


@dataclass(frozen=True)
class Exposure(_CurveOfEachChannel):
    """Too much or too little light."""

    name, label, limits, unchanged = "exposure", "{:+g} stops", (-10, 10), 0

    stops: tuple[float, ...] = (-2, -1, 1, 2)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return from_linear(to_linear(images) * per_image(parameters).exp2())


@dataclass(frozen=True)
class Gamma(_CurveOfEachChannel):
    """Another tone curve: each value to a power."""

    name, label, limits, unchanged = "gamma", "power {:g}", (0.1, 10), 1

    power: tuple[float, ...] = (0.5, 0.75, 1.5, 2)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return images.pow(per_image(parameters))


@dataclass(frozen=True)
class Hue(ScalarSweep):
    """Every hue turned around the color wheel."""

    name, label, limits, unchanged = "hue", "{:+g}°", (-180, 180), 0

    degrees: tuple[float, ...] = (-15, -5, 5, 15)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        hue, saturation, value = to_hsv(images)
        return from_hsv(hue + per_image(parameters) / 360, saturation, value)


@dataclass(frozen=True)
class Saturation(ScalarSweep):
    """Colors faded toward gray, or pushed away from it."""

    name, label, limits, unchanged = "saturation", "factor {:g}", (0, 10), 1

    factor: tuple[float, ...] = (0.5, 0.75, 1.5, 2)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        gray = affine(images, ycbcr_matrix(BT601)[0].expand(3, 3))
        return gray + per_image(parameters) * (images - gray)


@dataclass(frozen=True)
class CameraMatrix(ScalarSweep, _MixOfLight):
    """Another sensor: channels leak, and white stays white."""

    name, label, limits, unchanged = "camera-matrix", "leak {:g}", (0, 1), 0
    randomness = "per-image"

    leak: tuple[float, ...] = (0.1, 0.2)

    def at(self, level: Level, draws: Draws) -> Tensor:
        return leak_matrix((2 * draws.uniform(9) - 1) * level.parameters[0]).flatten(1)


@dataclass(frozen=True)
class Stain(ScalarSweep):
    """More or less hematoxylin and eosin on a slide."""

    name, label, limits, unchanged = "stain", "±{:.0%} stain", (0, 1), 0
    randomness = "per-image"

    change: tuple[float, ...] = (0.1, 0.25, 0.5)

    def at(self, level: Level, draws: Draws) -> Tensor:
        """The factors on the two stains."""
        return 1 + (2 * draws.uniform(2) - 1) * level.parameters[0]

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return stained(images, parameters)


@dataclass(frozen=True)
class Underwater(ScalarSweep):
    """Seen through clear sea water."""

    name, label, limits, unchanged = "underwater", "{:g} m", (0, 100), 0

    meters: tuple[float, ...] = (1, 2, 4, 8)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        transmitted = per_image(-parameters * parameters.new_tensor(_ATTENUATION)).exp()
        glow = per_image(parameters.new_tensor(_VEILING_LIGHT))
        return from_linear(to_linear(images) * transmitted + glow * (1 - transmitted))


@dataclass(frozen=True)
class Corners(Sweep):
    """Another lamp and another exposure together, with sensor noise in the dark."""

    name, randomness = "corners", "per-image"

    kelvin: tuple[float, ...] = EVERYDAY.kelvin
    tint: tuple[float, ...] = EVERYDAY.tint
    stops: tuple[float, ...] = EVERYDAY.stops
    noise: float = EVERYDAY.noise

    def __post_init__(self) -> None:
        super().__post_init__()
        require_few_strengths(len(set(self.kelvin)) * len(set(self.tint)) * len(set(self.stops)))
        for level in self.levels():
            self._conditions_at(level)  # Checks the settings.

    @property
    def neutral(self) -> dict[str, float]:
        return {"kelvin": DAYLIGHT, "tint": 0, "stops": 0}

    def levels(self) -> list[Level]:
        return [
            Level(
                f"{kelvin:g} K" + (f", tint {tint:+g}" if tint else "") + f", {stops:+g} stops",
                {"kelvin": kelvin, "tint": tint, "stops": stops},
                [kelvin, tint, stops],
            )
            for kelvin, tint, stops in product(*(sorted(set(each)) for each in (self.kelvin, self.tint, self.stops)))
        ]

    def at(self, level: Level, draws: Draws) -> Tensor:
        return draw_shots(self._conditions_at(level), draws.uniform(SHOT_PARAMETERS))

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return photographed(images, parameters)

    def _conditions_at(self, level: Level) -> Conditions:
        kelvin, tint, stops = ((each, each) for each in level.parameters)
        return replace(NEUTRAL, kelvin=kelvin, tint=tint, stops=stops, noise=self.noise)


@dataclass(frozen=True)
class Combined(Conditions, Attack):
    """Every setting at random within the conditions, anew for each image."""

    name, kind, randomness = "combined", "plausible", "per-image"

    def draw(self, draws: Draws) -> Tensor:
        return draw_shots(self, draws.uniform(SHOT_PARAMETERS))

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return photographed(images, parameters)


@dataclass(frozen=True)
class FieldShift(Attack):
    """Your images under the light of the field photos."""

    name, kind, randomness = "field", "measured", "per-image"

    curves: tuple[tuple[tuple[float, ...], ...], ...]  # For each light, a tone curve for each channel.
    photos: tuple[int, ...]  # How many have that light.

    @classmethod
    def of(cls, match: Match) -> Self:
        curves = (light.simulating.double().round(decimals=5).tolist() for light in match.lights)
        return cls(tuple(tuple(map(tuple, each)) for each in curves), tuple(len(each.photos) for each in match.lights))

    @property
    def sample_size(self) -> int:
        return _MOST_IMAGES

    def draw(self, draws: Draws) -> Tensor:
        """The number of a light."""
        ends = torch.tensor(self.photos).cumsum(0)
        return torch.searchsorted(ends, draws.integers(sum(self.photos), 1), right=True).float()

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return curved(images, torch.tensor(self.curves)[parameters[:, 0].long().cpu()])


@dataclass(frozen=True)
class Calibrated(Attack):
    """Field photos, made to look like your own."""

    name, kind = "calibrated", "plausible"

    calibration: Calibration

    @property
    def settings(self) -> dict[str, Any]:
        return {}

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        calibrated: Tensor = self.calibration(images)
        return calibrated
