"""Boxes, each with a class and a score."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tintproof.tasks.base import Answers, ByClass, Mistakes, Outline, Task, Weights, title_of
from tintproof.tasks.boxes import CLASS, COLUMNS, SCORE, overlaps
from tintproof.tasks.coco_map import coco_precisions

if TYPE_CHECKING:
    from torch import Tensor

# An object is found from the first score on, and gone only below the second, so that a wavering one is no change.
_FOUND, _GONE = 0.5, 0.25
_SAME_PLACE = 0.5  # Intersection over union.
_MOST_NAMED = 3
_CLASS_BUCKETS = 256


class Detection(Task):
    """Outputs and answers are the rows that `boxes` describes."""

    name, called, score_name = "detection", "a detector", "mAP"
    label_kind, answer_shape, has_thresholds = "boxes", (-1, COLUMNS), True
    meaning_of_a_flip = "an object was lost, invented or renamed"

    def predict(self, outputs: Tensor, targets: Tensor | None = None) -> Tensor:
        return outputs

    def confidence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs[..., SCORE].amax(1).nan_to_num()

    def keeps(self, answers: Answers, targets: Answers) -> NDArray[np.bool_]:
        return np.asarray(_changes(answers, targets).sum(1) == 0)

    def margin(self, outputs: Tensor, targets: Tensor) -> Tensor:
        scores, were = outputs[..., SCORE], targets[..., SCORE]
        in_place = overlaps(targets, outputs) >= _SAME_PLACE
        best_of_each = (scores[:, None] * (in_place & _same_class(targets, outputs))).amax(2)
        is_new = ~(in_place & (were >= _GONE)[..., None]).any(1)
        kept: Tensor = (best_of_each - _GONE).where(were >= _FOUND, 1).amin(1)
        return kept.minimum(_FOUND - (scores * is_new).amax(1))

    def divergence(self, outputs: Tensor, teacher: Tensor) -> Tensor:
        """Each of the teacher's boxes against the likest one of ours, by how sure the teacher is of it."""
        likeness = overlaps(teacher, outputs).detach() * (1 + _same_class(teacher, outputs))
        ours = outputs.gather(1, likeness.argmax(2)[..., None].expand_as(teacher))
        weights = teacher[..., SCORE].clamp(min=0).square()
        return (weights * (ours - teacher)[..., :CLASS].abs().sum(2)).sum(1) / weights.sum(1).clamp(min=1)

    def as_vectors(self, outputs: Tensor) -> Tensor:
        """How much of each class is in the image."""
        buckets = outputs[..., CLASS].nan_to_num().long() % _CLASS_BUCKETS
        return outputs.new_zeros(len(outputs), _CLASS_BUCKETS).scatter_add(1, buckets, outputs[..., SCORE].square())

    def in_words(self, answer: Any, target: Any, titles: Sequence[str]) -> str:
        sides = {"lost": self.outlines(target, answer), "gained": self.outlines(answer, target)}
        changes = {verb: [each for each in outlines if each.is_changed] for verb, outlines in sides.items()}
        told = [f"{verb} {_counted(outlines, titles)}" for verb, outlines in changes.items() if outlines]
        return "; ".join(told) or _counted(sides["gained"], titles) or "nothing"

    def outlines(self, answer: Any, other: Any) -> list[Outline]:
        found = answer[answer[:, SCORE] >= _FOUND]
        are_changed = _unmatched(found, other[other[:, SCORE] >= _GONE])
        return [
            Outline(box[:SCORE].tolist(), int(box[CLASS]), bool(is_changed))
            for box, is_changed in zip(found, are_changed, strict=True)
        ]

    def mistakes(self, answers: Answers, clean: Answers, labels: Answers | None) -> Mistakes:
        truths = clean if labels is None else labels
        # Against labels there is one threshold, and a crowd excuses a box. Against clean answers, wavering is allowed.
        still_found, excusing = (_GONE, _GONE) if labels is None else (_FOUND, 0)
        every = np.vstack(list(truths))
        known = np.unique(every[every[:, SCORE] >= _FOUND][:, CLASS]).astype(np.int64)
        counts = np.zeros((3, len(answers), known.max(initial=-1) + 1), np.int32)
        for row, (answer, truth) in enumerate(zip(answers, truths, strict=True)):
            expected = truth[truth[:, SCORE] >= _FOUND]
            found = answer[(answer[:, SCORE] >= _FOUND) & np.isin(answer[:, CLASS], known)]
            missed = expected[_unmatched(expected, answer[answer[:, SCORE] >= still_found])]
            extra = found[_unmatched(found, truth[truth[:, SCORE] >= excusing])]
            for tally, boxes in zip(counts, (expected, missed, extra), strict=True):
                np.add.at(tally[row], boxes[:, CLASS].astype(np.int64), 1)
        return Mistakes(*counts)

    def by_class(self, answers: Answers, labels: Answers, weights: Weights) -> ByClass:
        return coco_precisions(answers, labels, weights)

    def further_figures(
        self, answers: Answers, clean: Answers, confidences: Answers, labels: Answers | None, weights: Weights
    ) -> dict[str, NDArray[np.float64]]:
        """As shares of the objects that were found in the clean images."""
        objects = weights @ (clean[..., SCORE] >= _FOUND).sum(1)
        shares = (weights @ _changes(answers, clean)).T / objects.clip(min=1)
        return dict(zip(("objects lost", "objects invented", "objects renamed"), shares, strict=True))


def _counted(outlines: list[Outline], titles: Sequence[str]) -> str:
    counts = Counter(title_of(each.label, titles) for each in outlines)
    named = [f"{count} {name}" for name, count in counts.most_common(_MOST_NAMED)]
    return ", ".join([*named, *["more"] * (len(counts) > _MOST_NAMED)])


def _changes(answers: Answers, clean: Answers) -> NDArray[np.int64]:
    """For each image, how many objects were lost, invented and renamed."""
    counts = np.zeros((len(answers), 3), np.int64)
    for row, pair in enumerate(zip(clean, answers, strict=True)):
        before, after = (boxes[boxes[:, SCORE] >= _GONE] for boxes in pair)
        in_place = overlaps(before, after) >= _SAME_PLACE
        was_found, is_found = before[:, SCORE] >= _FOUND, after[:, SCORE] >= _FOUND
        lost, invented = was_found & ~in_place.any(1), is_found & ~in_place.any(0)
        renamed = was_found & ~lost & ~(in_place & _same_class(before, after)).any(1)
        counts[row] = lost.sum(), invented.sum(), renamed.sum()
    return counts


def _unmatched(boxes: Answers, others: Answers) -> NDArray[np.bool_]:
    return np.asarray(~((overlaps(boxes, others) >= _SAME_PLACE) & _same_class(boxes, others)).any(1))


def _same_class(one: Any, other: Any) -> Any:
    return one[..., :, None, CLASS] == other[..., None, :, CLASS]
