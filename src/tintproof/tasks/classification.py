"""One class for each image, from a logit for each class."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tintproof.tasks.base import NO_ANSWER, Answers, Outputs, Task, title_of

if TYPE_CHECKING:
    from torch import Tensor

_TEMPERATURE = 2.0

_SMALLEST_PROBABILITY = 1e-30


class Classification(Task):
    name, called, score_name = "classification", "a classifier", "accuracy"
    meaning_of_a_flip = "its class is another, right or wrong"

    def as_logits(self, scores: Tensor, kind: Outputs | None) -> Tensor:
        """A single score is the second class's, against the first."""
        import torch

        if kind == "probabilities":
            both = torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores
            return both.clamp(min=_SMALLEST_PROBABILITY).log()
        return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores

    def predict(self, outputs: Tensor, targets: Tensor | None = None) -> Tensor:
        return outputs.argmax(1).masked_fill(~outputs.amax(1).isfinite(), NO_ANSWER)

    def targets(self, outputs: Tensor, labels: Tensor | None, positions: NDArray[np.int64]) -> Tensor:
        return self.predict(outputs) if labels is None else labels.to(outputs.device)

    def confidence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.softmax(1).amax(1).nan_to_num()

    def keeps(self, answers: Answers, targets: Answers) -> NDArray[np.bool_]:
        return np.asarray(answers == targets)

    def margin(self, outputs: Tensor, targets: Tensor) -> Tensor:
        own = targets.clamp(min=0)[:, None]
        return outputs.gather(1, own)[:, 0] - outputs.scatter(1, own, -math.inf).amax(1)

    def loss(self, outputs: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor:
        logarithms = outputs.log_softmax(1)
        own = -logarithms.gather(1, targets.clamp(min=0)[:, None])[:, 0]
        return (1 - smoothing) * own - smoothing * logarithms.mean(1) if smoothing else own

    def divergence(self, outputs: Tensor, teacher: Tensor) -> Tensor:
        """The distillation loss of Hinton, Vinyals and Dean (2015)."""
        ours, theirs = ((each / _TEMPERATURE).log_softmax(1) for each in (outputs, teacher))
        return (theirs.exp() * (theirs - ours)).sum(1) * _TEMPERATURE**2

    def as_vectors(self, outputs: Tensor) -> Tensor:
        return outputs - outputs.mean(1, keepdim=True)  # Adding to all of an image's logits changes no answer.

    def in_words(self, answer: Any, target: Any, titles: Sequence[str]) -> str:
        return title_of(answer, titles)
