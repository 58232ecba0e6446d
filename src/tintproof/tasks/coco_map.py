"""COCO's mean average precision. pycocotools matches the boxes and scores them, and its matches are resampled."""

import io
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tintproof.tasks.base import Answers, ByClass, Weights
from tintproof.tasks.boxes import CLASS, MOST_BOXES, SCORE


def coco_precisions(answers: Answers, labels: Answers, weights: Weights) -> ByClass:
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
