"""Boxes, each with a class and a score, and COCO's mean average precision.

A box is a row of left, top, right and bottom, as shares of the image's sides, then score and class. A row whose class
is -1 only fills up an array. In labels, the score is 1 for an object and 0 for a crowd.
"""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tintproof.tasks.base import Answers, ByClass, Mistakes, Outline, Task, Weights, title_of

if TYPE_CHECKING:
    from torch import Tensor

SCORE, CLASS, COLUMNS = 4, 5, 6
MOST_BOXES = 100  # COCO's limit for each image.
LARGEST_SHARE = 1.5  # Boxes may stick out of their image, but not this far. And no box in pixels is so small.

# An object is found from the first score on, and gone only below the second, so that a wavering one is no change.
_FOUND, _GONE = 0.5, 0.25
_SAME_PLACE = 0.5  # Intersection over union.
_MOST_NAMED = 3
_CLASS_BUCKETS = 256


def overlaps(one: Any, other: Any) -> Any:
    """The intersection over union `(..., A, B)` of boxes `(..., A, 6)` and `(..., B, 6)`, in NumPy or in torch."""
    one, other = one[..., :, None, :], other[..., None, :, :]
    sides = (one[..., 2:4].clip(max=other[..., 2:4]) - one[..., :2].clip(min=other[..., :2])).clip(min=0)
    shared = sides[..., 0] * sides[..., 1]
    return shared / (_area(one) + _area(other) - shared).clip(min=1e-12)


def _area(boxes: Any) -> Any:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


class Detection(Task):
    """Outputs and answers are the rows described above."""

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

    def comparable(self, outputs: Tensor) -> Tensor:
        return outputs[..., SCORE]  # Boxes of nearly equal scores change places.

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
        return _coco_precisions(answers, labels, weights)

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


def _coco_precisions(answers: Answers, labels: Answers, weights: Weights) -> ByClass:
    """Over overlaps from 0.5 to 0.95 and objects of any size. The first sample is taken to hold each image once."""
    from pycocotools.cocoeval import COCOeval

    images, truths = _in_one_table(labels)
    is_object = (truths[:, CLASS] >= 0) & (truths[:, SCORE] > 0)
    classes, columns = np.unique(truths[is_object, CLASS].astype(np.int64), return_inverse=True)
    members = np.zeros((len(labels), len(classes)), bool)
    members[images[is_object], columns] = True
    scores = np.full((len(weights), len(classes)), np.nan)
    if not len(classes):
        return ByClass(classes, scores, members)

    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_as_coco(labels, classes, True), _as_coco(answers, classes, False), "bbox")
        settings = evaluation.params
        settings.areaRng, settings.areaRngLbl, settings.maxDets = [[-np.inf, np.inf]], ["all"], [MOST_BOXES]
        evaluation.evaluate()
        evaluation.accumulate()
    scores[0] = evaluation.eval["precision"].mean((0, 1)).ravel()
    for column in range(len(classes)):
        matches = [each for each in evaluation.evalImgs[column * len(labels) :][: len(labels)] if each]
        scores[1:, column] = _resampled(matches, weights[1:], settings.recThrs)
    return ByClass(classes, scores, members)


def _in_one_table(boxes: Answers) -> tuple[NDArray[np.int64], Answers]:
    """Each box's image, and its row."""
    return np.arange(len(boxes)).repeat(list(map(len, boxes))), np.vstack(list(boxes))


def _as_coco(boxes: Answers, classes: NDArray[np.int64], are_labels: bool) -> Any:
    from pycocotools.coco import COCO

    images, table = _in_one_table(boxes)
    is_scored = np.isin(table[:, CLASS], classes) & np.isfinite(table).all(1)
    rows = zip(images[is_scored].tolist(), table[is_scored].tolist(), strict=True)
    annotations = [
        {
            "id": number,
            "image_id": image,
            "category_id": int(label),
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
            "score": score,
            "iscrowd": are_labels and not score,
        }
        for number, (image, (left, top, right, bottom, score, label)) in enumerate(rows, 1)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(boxes))],
        "categories": [{"id": label} for label in classes.tolist()],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _resampled(matches: list[dict[str, Any]], weights: Weights, recalls: NDArray[np.float64]) -> NDArray[np.float64]:
    """What COCOeval.accumulate gives for one class, for all samples at once."""
    own = weights[:, [each["image_id"] for each in matches]]
    objects = own @ [np.count_nonzero(each["gtIgnore"] == 0) for each in matches]
    order = np.argsort(-np.concatenate([each["dtScores"] for each in matches]), kind="stable")
    ranked = own.repeat([len(each["dtScores"]) for each in matches], 1)[:, order]
    matched, ignored = (np.hstack([each[key] for each in matches])[:, order] > 0 for key in ("dtMatches", "dtIgnore"))

    total = np.zeros(len(weights))
    for is_matched, is_ignored in zip(matched, ignored, strict=True):
        is_hit = is_matched & ~is_ignored
        found, taken = ranked[:, is_hit].cumsum(1), (ranked * ~is_ignored).cumsum(1)[:, is_hit]
        best_from_here_on = np.maximum.accumulate((found / taken.clip(min=1))[:, ::-1], 1)[:, ::-1]
        reached = np.searchsorted(recalls, found / objects.clip(min=1)[:, None], side="right")
        total += (best_from_here_on * np.diff(reached, prepend=0)).sum(1)
    return np.where(objects > 0, total / len(matched) / len(recalls), np.nan)
