"""Any number of classes for each image, from a logit for each class that says yes or no on its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tintproof.tasks.base import Answers, ByClass, Mistakes, Outputs, Task, Weights

if TYPE_CHECKING:
    from torch import Tensor

_MOST_NAMED = 4

_CLOSEST_TO_CERTAIN = 1e-7


@dataclass(frozen=True)
class MultiLabel(Task):
    """An answer is each logit's lead over its threshold. Labels are 1 and 0, and -1 for classes that the data lacks."""

    name, called, score_name = "multi-label", "a multi-label model", "mAP"
    label_kind, answer_shape, has_thresholds = "sets", (-1,), True
    meaning_of_a_flip = "any label has crossed its threshold"

    thresholds: tuple[float, ...] = (0.5,)  # Probabilities: one for all classes, or one for each.

    def as_logits(self, scores: Tensor, kind: Outputs | None) -> Tensor:
        return scores.logit(_CLOSEST_TO_CERTAIN) if kind == "probabilities" else scores

    def predict(self, outputs: Tensor, targets: Tensor | None = None) -> Tensor:
        return outputs - outputs.new_tensor(self.thresholds).logit()

    def confidence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """That of the label which is nearest to its threshold: 0.5 on it, and 1 far from it."""
        return self.predict(outputs).abs().amin(1).sigmoid().nan_to_num()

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
        lost = np.flatnonzero((target > 0) & ~(answer > 0)).tolist()
        return (_named(present, titles) or "no label") + (f"; not {_named(lost, titles)}" if lost else "")

    def by_class(self, answers: Answers, labels: Answers, weights: Weights) -> ByClass:
        classes = np.flatnonzero((labels == 1).any(0))
        scores = np.full((len(weights), len(classes)), np.nan)
        of_each_image = np.ascontiguousarray(weights.T)
        for column, label in enumerate(classes):
            scores[:, column] = _average_precision(answers[:, label], labels[:, label] == 1, of_each_image)
        return ByClass(classes, scores, labels[:, classes] == 1)

    def mistakes(self, answers: Answers, clean: Answers, labels: Answers | None) -> Mistakes:
        expected, unwanted = (clean > 0, ~(clean > 0)) if labels is None else (labels == 1, labels == 0)
        said = answers > 0
        return Mistakes(*(each.astype(np.int32) for each in (expected, expected & ~said, unwanted & said)))

    def further_figures(
        self, answers: Answers, clean: Answers, confidences: Answers, labels: Answers | None, weights: Weights
    ) -> dict[str, NDArray[np.float64]]:
        if labels is None:
            return {}
        mistakes = self.mistakes(answers, clean, labels)
        hits_twice, chances = weights @ mistakes.hits_twice, weights @ mistakes.chances
        macro = (hits_twice / chances.clip(min=1)).sum(1) / (chances > 0).sum(1).clip(min=1)
        return {"micro F1": mistakes.micro_f1(weights), "macro F1": macro}


def _named(labels: list[int], titles: Sequence[str]) -> str:
    rest = f" and {len(labels) - _MOST_NAMED} more" if len(labels) > _MOST_NAMED else ""
    return ", ".join(titles[label] for label in labels[:_MOST_NAMED]) + rest


def _average_precision(scores: Answers, positive: NDArray[np.bool_], weights: Weights) -> NDArray[np.float64]:
    """scikit-learn's, for `weights` `(images, samples)`: the mean precision at the positives' scores."""
    # Only the positives' scores are cuts. Each image is taken from the first cut on that it reaches.
    cuts = np.unique(-scores[positive])
    first_cut = np.searchsorted(cuts, -scores)
    gained, taken = (
        _summed_by(first_cut[rows], weights[rows], len(cuts)) for rows in (positive, first_cut < len(cuts))
    )
    with np.errstate(invalid="ignore"):
        return np.asarray((gained * gained.cumsum(0) / taken.cumsum(0).clip(min=1)).sum(0) / gained.sum(0))


def _summed_by(groups: NDArray[np.intp], weights: Weights, count: int) -> Weights:
    """None of the `count` groups may be empty."""
    order = np.argsort(groups, kind="stable")
    return np.add.reduceat(weights[order], np.searchsorted(groups[order], np.arange(count)))
