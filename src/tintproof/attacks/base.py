"""What every attack is, what a sweep adds, and what either may know of the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tintproof.batch import Batch
from tintproof.color.spaces import to_float, to_uint8
from tintproof.errors import InputError, typed
from tintproof.runtime.devices import MicroBatches
from tintproof.runtime.randomness import Draws
from tintproof.stats.figures import Scope
from tintproof.tasks import CLASSIFICATION, Task

Randomness = Literal["none", "per-image", "shared"]

_PIXELS_AT_ONCE = 2**17

_MOST_STRENGTHS = 200


@dataclass
class TargetModel:
    """A callable from images in 0..1 to the model's outputs, which counts the images that it is asked about."""

    model: Callable[[Tensor], Tensor]
    batch_size: int
    has_gradients: bool = True
    gradient_batches: MicroBatches | None = None  # Gradients take more memory, so they may need smaller batches.
    task: Task = CLASSIFICATION
    queries: int = 0

    def __call__(self, images: Tensor) -> Tensor:
        self.queries += len(images)
        return self.model(images)


class Level(NamedTuple):
    """One strength of a sweep. `position` holds the settings that tell it from the others, in their own units."""

    label: str
    position: dict[str, Any]
    parameters: Sequence[float]


class Proposal(NamedTuple):
    """Parameters for each image, and the queries that a search spent on finding them."""

    parameters: Tensor
    queries: NDArray[np.int64] | None = None


@dataclass(frozen=True)
class Attack(ABC):
    """A color shift. A subclass's fields are its settings.

    `draw` picks each image's parameters and `apply` uses them, so stored parameters replay an image exactly.
    Audits and training use every attack through `propose`. Sweeps and searches differ only in how they answer it.
    """

    name: ClassVar[str]
    # Could a camera, a lamp or a pipeline make this shift?
    kind: ClassVar[Literal["plausible", "extreme", "search", "measured"]]
    # What a trial draws: nothing, new parameters for each image, or one set for all of them.
    randomness: ClassVar[Randomness] = "none"
    # Attacks that are only there for comparison do not count toward a verdict on color.
    about_color: ClassVar[bool] = True
    # Whether a plausible shift is a bug in software. Otherwise it is one that light and cameras make.
    in_software: ClassVar[bool] = False
    # Whether `propose` asks the model. Only images that it gets right are then worth attacking.
    queries_model: ClassVar[bool] = False
    # Whether it needs the model's margins exactly, and not just its answers.
    adaptive: ClassVar[bool] = False

    def draw(self, draws: Draws) -> Tensor:
        """Return float32 parameters `(N, ...)`, one row for each image."""
        return torch.empty(len(draws), 0)

    @abstractmethod
    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        """Shift float images `(N, 3, H, W)` in 0..1, leaving the input as it is."""

    def render(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        """Shift uint8 pixels, and round the result to what an image file could hold."""
        # On a CPU, a few images at a time: fresh memory for a whole batch's floats costs more than the arithmetic.
        step = max(1, _PIXELS_AT_ONCE // pixels.shape[-2:].numel() if pixels.is_cpu else len(pixels))
        parts = zip(pixels.split(step), parameters.expand(len(pixels), *parameters.shape[1:]).split(step), strict=True)
        return torch.cat([self._render_few(*part) for part in parts])

    def _render_few(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        return to_uint8(self.apply(to_float(pixels), parameters.to(pixels.device)))

    def propose(
        self,
        pixels: Tensor,
        targets: Tensor | None,
        model: TargetModel | None,
        draws: Draws,
        level: Level | None = None,
    ) -> Proposal:
        return Proposal(self.draw(draws) if level is None else self.at(level, draws))

    def at(self, level: Level, draws: Draws) -> Tensor:
        """The parameters for one of `levels`."""
        return torch.tensor(level.parameters, dtype=torch.float32).expand(len(draws), -1)

    def levels(self) -> list[Level]:
        """The strengths that an audit tries one by one. Most attacks have none."""
        return []

    @property
    def neutral(self) -> dict[str, float]:
        """The position that changes nothing, if levels have numbers. Charts are drawn over these settings."""
        return {}

    def budget(self, model: TargetModel) -> int:
        """The most queries that one proposal can take for an image."""
        return 0

    def uses_gradients(self, model: TargetModel) -> bool:
        return False

    @property
    def fit_size(self) -> int:
        """How many other images the attack learns from before it starts."""
        return 0

    def fitted(self, batches: Sequence[Batch], model: TargetModel, draws: Draws) -> "Attack":
        return self

    @property
    def scope(self) -> Scope:
        """Which question it answers. The verdict is about the field and the camera."""
        if not self.about_color:
            return "control"
        if self.kind == "measured":
            return "field"
        if self.kind == "plausible":
            return "pipeline" if self.in_software else "camera"
        return "stress" if self.kind == "extreme" else "search"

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


@dataclass(frozen=True)
class SampledAttack(Attack):
    """An audit spends only a sample of `images` images on it."""

    images: int = field(default=1000, kw_only=True)

    def __post_init__(self) -> None:
        require_within(1, None, images=self.images)

    @property
    def sample_size(self) -> int:
        return self.images


@dataclass(frozen=True)
class Sweep(SampledAttack):
    """An audit tries every level on a sample of `images` images. Training draws a level for each image."""

    kind = "plausible"

    @abstractmethod
    def levels(self) -> list[Level]: ...

    def draw(self, draws: Draws) -> Tensor:
        choices = torch.stack([self.at(level, draws) for level in self.levels()])
        return choices[draws.fork("level").integers(len(choices)), torch.arange(len(draws))]


@dataclass(frozen=True)
class ScalarSweep(Sweep):
    """A sweep over one number. Its only setting besides `images` is the tuple of strengths."""

    limits: ClassVar[tuple[float, float]]
    label: ClassVar[str]
    unchanged: ClassVar[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(*self.limits, **{self._setting: getattr(self, self._setting)})
        require_few_strengths(len(set(getattr(self, self._setting))))

    @property
    def neutral(self) -> dict[str, float]:
        return {self._setting: self.unchanged}

    def levels(self) -> list[Level]:
        strengths = sorted(set(getattr(self, self._setting)))
        return [Level(self.label.format(each), {self._setting: each}, [each]) for each in strengths]

    @property
    def _setting(self) -> str:
        return fields(self)[-1].name


def require_few_strengths(count: int) -> None:
    if count > _MOST_STRENGTHS:
        raise InputError(f"a sweep can have at most {_MOST_STRENGTHS} strengths, not {count:,}")


def per_image(parameters: Tensor) -> Tensor:
    """Parameters `(N, K)` as `(N, K, 1, 1)`, to broadcast over pixels."""
    return parameters[..., None, None]
