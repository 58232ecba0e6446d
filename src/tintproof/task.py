"""What a model's answer is, and when it is right. Nothing else reads an answer out of a model's outputs.

It uses only the tensors' own methods, so that reports can score answers without importing torch.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

NO_ANSWER = -1  # The answer where a model's outputs were NaN.

_TEMPERATURE = 2.0


class Task(ABC):
    """Each method gives one value for each image. A target is the label or, without labels, the clean answer."""

    name: ClassVar[str]

    @abstractmethod
    def predict(self, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def confidence(self, outputs: Tensor) -> Tensor:
        """How sure the model is of its answer, in 0..1."""

    @abstractmethod
    def score(self, answers: NDArray[np.int64], targets: NDArray[np.int64]) -> NDArray[np.bool_]: ...

    @abstractmethod
    def margin(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """How far the outputs are from losing the target. Below zero, they have lost it."""

    @abstractmethod
    def profile(self, outputs: Tensor) -> Tensor:
        """A vector of what the model sees in each image, whose mean differs between sets of different content."""

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor: ...

    @abstractmethod
    def divergence(self, outputs: Tensor, teacher: Tensor) -> Tensor:
        """The loss for differing from another model's outputs."""


class Classification(Task):
    """One class for each image, from a logit for each class."""

    name = "classification"

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1).masked_fill(~outputs.amax(1).isfinite(), NO_ANSWER)

    def confidence(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1).amax(1).nan_to_num()

    def score(self, answers: NDArray[np.int64], targets: NDArray[np.int64]) -> NDArray[np.bool_]:
        return np.equal(answers, targets)

    def margin(self, outputs: Tensor, targets: Tensor) -> Tensor:
        own = targets.clamp(min=0)[:, None]
        return outputs.gather(1, own)[:, 0] - outputs.scatter(1, own, -math.inf).amax(1)

    def profile(self, outputs: Tensor) -> Tensor:
        centered = outputs - outputs.mean(1, keepdim=True)
        return centered / centered.square().sum(1, keepdim=True).sqrt()

    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor:
        logarithms = outputs.log_softmax(1)
        own = -logarithms.gather(1, targets.clamp(min=0)[:, None])[:, 0]
        return (1 - smoothing) * own - smoothing * logarithms.mean(1) if smoothing else own

    def divergence(self, outputs: Tensor, teacher: Tensor) -> Tensor:
        """The distillation loss of Hinton, Vinyals and Dean (2015)."""
        ours, theirs = ((each / _TEMPERATURE).log_softmax(1) for each in (outputs, teacher))
        return (theirs.exp() * (theirs - ours)).sum(1) * _TEMPERATURE**2


CLASSIFICATION = Classification()
TASKS: dict[str, Task] = {CLASSIFICATION.name: CLASSIFICATION}
