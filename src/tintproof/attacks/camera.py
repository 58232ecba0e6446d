"""Shifts that come from lamps, sensors and a camera's own processing."""

from dataclasses import dataclass

from torch import Tensor

from tintproof.attacks.base import Level, require_within
from tintproof.attacks.sweep import ScalarSweep, Sweep, per_image, require_few_strengths
from tintproof.color.camera import leak_matrix
from tintproof.color.illuminants import COOLEST_LAMP, HOTTEST_LAMP, lighting_matrix
from tintproof.color.pixels import affine, all_levels, looked_up, to_float, to_uint8
from tintproof.color.spaces import BT601, from_hsv, from_linear, to_hsv, to_linear, ycbcr_matrix
from tintproof.conditions import DAYLIGHT
from tintproof.runtime.randomness import Draws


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
        """White turns as under `WhiteBalance`, and colors further. A real lamp did that (docs/field.md)."""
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

    degrees: tuple[float, ...] = (-30, -15, 15, 30)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        hue, saturation, value = to_hsv(images)
        return from_hsv(hue + per_image(parameters) / 360, saturation, value)


@dataclass(frozen=True)
class Saturation(ScalarSweep):
    """Colors faded toward gray, or pushed away from it."""

    name, label, limits, unchanged = "saturation", "factor {:g}", (0, 10), 1

    factor: tuple[float, ...] = (0.25, 0.5, 1.5, 2)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        gray = affine(images, ycbcr_matrix(BT601)[0].expand(3, 3))
        return gray + per_image(parameters) * (images - gray)


@dataclass(frozen=True)
class CameraMatrix(ScalarSweep, _MixOfLight):
    """Another sensor: channels leak, and white stays white."""

    name, label, limits, unchanged = "camera-matrix", "leak {:g}", (0, 1), 0
    randomness = "per-image"

    leak: tuple[float, ...] = (0.1, 0.2, 0.4)

    def at(self, level: Level, draws: Draws) -> Tensor:
        return leak_matrix((2 * draws.uniform(9) - 1) * level.parameters[0]).flatten(1)
