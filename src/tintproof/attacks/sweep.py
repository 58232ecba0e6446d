"""One shift at several strengths."""

from abc import abstractmethod
from dataclasses import dataclass, field, fields
from typing import ClassVar

import torch
from torch import Tensor

from tintproof.attacks.base import Attack, Level, require_within
from tintproof.errors import InputError
from tintproof.runtime.randomness import Draws

MOST_STRENGTHS = 200


@dataclass(frozen=True)
class Sweep(Attack):
    """An audit tries every level on a sample of `images` images. Training draws a level for each image."""

    kind = "plausible"

    images: int = field(default=1000, kw_only=True)

    def __post_init__(self) -> None:
        require_within(1, None, images=self.images)

    @property
    def sample_size(self) -> int:
        return self.images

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
    if count > MOST_STRENGTHS:
        raise InputError(f"a sweep can have at most {MOST_STRENGTHS} strengths, not {count:,}")


def per_image(parameters: Tensor) -> Tensor:
    """Parameters `(N, K)` as `(N, K, 1, 1)`, to broadcast over pixels."""
    return parameters[..., None, None]
