"""Several shifts at once, as real light is."""

from dataclasses import dataclass, replace
from itertools import product

from torch import Tensor

from tintproof.attacks.base import Attack, Level
from tintproof.attacks.sweep import Sweep, require_few_strengths
from tintproof.color.camera import SHOT_PARAMETERS, draw_shots, photographed
from tintproof.conditions import DAYLIGHT, EVERYDAY, NEUTRAL, Conditions
from tintproof.runtime.randomness import Draws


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
