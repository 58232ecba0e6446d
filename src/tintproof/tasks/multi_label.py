"""Any number of classes for each image, from a logit for each class that says yes or no on its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tintproof.tasks.base import Answers, ByClass, Task, Weights

if TYPE_CHECKING:
    from torch import Tensor

_MOST_NAMED = 4


@dataclass(frozen=True)
class MultiLabel(Task):
    """An answer is each logit's lead over its threshold. Labels are 1 and 0, and -1 for classes that the data lacks."""

    name, score_name, answer_shape = "multi-label", "mAP", (-1,)
    meaning_of_a_flip = "any label has crossed its threshold"

    thresholds: tuple[float, ...] = (0.5,)  # Probabilities: one for all classes, or one for each.

    def predict(self, outputs: Tensor, targets: Tensor | None = None) -> Tensor:
        return outputs - outputs.new_tensor(self.thresholds).logit()

    def confidence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.amax(1).sigmoid().nan_to_num()

    def keeps(self, answers: Answers, targets: Answers) -> NDArray[np.bool_]:
        return np.asarray(((answers > 0) == (targets > 0)).all(1))

    def margin(self, outputs: Tensor, targets: Tensor) -> Tensor:
        leads = self.predict(outputs)
        return leads.where(targets > 0, -leads).amin(1)

    def divergence(self, outputs: Tensor, teacher: Tensor) -> Tensor:
        """Kullback and Leibler's, summed over the classes."""
        zero = outputs.new_zeros(())
        return (outputs.logaddexp(zero) - teacher.logaddexp(zero) - teacher.sigmoid() * (outputs - teacher)).sum(1)

    def in_words(self, answer: Any, target: Any, titles: Sequence[str]) -> str:
        """The labels that changed come first, so that the cut never hides them."""
        present = sorted(np.flatnonzero(answer > 0).tolist(), key=lambda label: (target[label] > 0, answer[label]))
        rest = f" and {len(present) - _MOST_NAMED} more" if len(present) > _MOST_NAMED else ""
        return ", ".join(titles[label] for label in present[:_MOST_NAMED]) + rest or "no label"

    def by_class(self, answers: Answers, labels: Answers, weights: Weights) -> ByClass:
        classes = np.flatnonzero((labels == 1).any(0))
        scores = np.full((len(weights), len(classes)), np.nan)
        for column, label in enumerate(classes):
            scores[:, column] = _average_precision(answers[:, label], labels[:, label] == 1, weights)
        return ByClass(classes, scores, labels[:, classes] == 1)

    def further_figures(
        self, answers: Answers, clean: Answers, confidences: Answers, labels: Answers | None, weights: Weights
    ) -> dict[str, NDArray[np.float64]]:
        if labels is None:
            return {}
        known = labels[0] >= 0
        said, true = answers[:, known] > 0, labels[:, known] == 1
        hits, both = weights @ (said & true), weights @ said + weights @ true
        return {
            "micro F1": 2 * hits.sum(1) / both.sum(1).clip(min=1),
            "macro F1": (2 * hits / both.clip(min=1)).sum(1) / (both > 0).sum(1).clip(min=1),
        }


def _average_precision(scores: Answers, positive: NDArray[np.bool_], weights: Weights) -> NDArray[np.float64]:
    """scikit-learn's, for all samples at once: the mean over the positives of the precision at their score."""
    order = np.argsort(-scores, kind="stable")
    ranked, positive, weights = -scores[order], positive[order], weights[:, order]
    last_of_its_ties = np.searchsorted(ranked, ranked[positive], side="right") - 1
    found, taken = ((weights * counted).cumsum(1)[:, last_of_its_ties] for counted in (positive, 1))
    with np.errstate(invalid="ignore"):
        return np.asarray((weights[:, positive] * found / taken.clip(min=1)).sum(1) / weights[:, positive].sum(1))
