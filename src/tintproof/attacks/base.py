"""What every attack is."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from tintproof.color.pixels import to_float, to_uint8
from tintproof.errors import InputError, typed
from tintproof.runtime.randomness import Draws

Randomness = Literal["none", "per-image", "shared"]


@dataclass(frozen=True)
class Attack(ABC):
    """A color shift. A subclass's fields are its settings.

    `draw` picks each image's parameters and `apply` uses them, so stored parameters replay an image exactly.
    """

    name: ClassVar[str]
    # Could a camera, a lamp or a pipeline make this shift? Verdicts keep the kinds apart.
    kind: ClassVar[Literal["plausible", "extreme", "search"]]
    # What a trial draws: nothing, new parameters for each image, or one set that all its images share.
    randomness: ClassVar[Randomness] = "none"
    # Attacks that are only there for comparison do not count toward a verdict on color.
    about_color: ClassVar[bool] = True

    def draw(self, draws: Draws) -> Tensor:
        """Return float32 parameters `(N, ...)`, one row for each image."""
        return torch.empty(len(draws), 0)

    @abstractmethod
    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Shift float images `(N, 3, H, W)` in 0..1, leaving the input as it is."""

    def render(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        """Shift uint8 pixels, and round the result to what an image file could hold."""
        return to_uint8(self.apply(to_float(pixels), parameters.to(pixels.device)))

    @property
    def sample_size(self) -> int | None:
        """How many images an audit spends on this attack. None is all of them."""
        return None

    @classmethod
    def description(cls) -> str:
        """The first line of the docstring, which reports show beside the name."""
        return (cls.__doc__ or "").strip().partition("\n")[0]

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self)


def require_within(least: float, most: float | None, **settings: float | tuple[float, ...]) -> None:
    for name, given in settings.items():
        values = given if isinstance(given, tuple | list) else (given,)
        if not values or not all(least <= value and (most is None or value <= most) for value in values):
            bounds = f"at least {least:g}" if most is None else f"between {least:g} and {most:g}"
            raise InputError(f"{name} must be {bounds}, not {typed(given)}")
