"""From whatever a detector returns to the rows that `tasks.detection` describes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import batched_nms, box_convert

from tintproof.errors import InputError, some
from tintproof.tasks.detection import CLASS, COLUMNS, LARGEST_SHARE, MOST_BOXES, SCORE

_PARTS = {"boxes": ("box",), "scores": ("score", "conf"), "labels": ("label", "class")}
# As Ultralytics validates: the least score, the candidates that reach suppression, and the overlap that suppresses.
_LEAST_SCORE, _MOST_CANDIDATES, _OVERLAP, _OVERLAP_IN_YOLOV5 = 0.001, 30_000, 0.7, 0.6


class Window(NamedTuple):
    """Where the image lies in the padded input, in pixels."""

    left: int
    top: int
    width: int
    height: int


def looks_like_detections(result: Any) -> bool:
    result = _unnamed(result)
    if isinstance(result, Mapping):
        return any("box" in str(key) for key in result)
    if isinstance(result, Tensor):
        return _are_finished(result) or are_candidates(result)
    if not isinstance(result, Sequence) or not result:
        return False
    is_triple = len(result) == len(_PARTS) and isinstance(result[0], Tensor) and result[0].shape[2:] == (4,)
    return is_triple or (isinstance(result[0], Mapping) and looks_like_detections(result[0]))


def are_candidates(result: Any) -> bool:
    """YOLO's output before suppression: a center, a size and probabilities for each of many places."""
    result = _unnamed(result)
    if not isinstance(result, Tensor) or result.ndim != 3 or _are_finished(result):
        return False
    scores = _one_in_a_row(result)[..., SCORE:]
    return bool(scores.numel()) and not ((scores < 0) | (scores > 1)).any()


def detections_in(result: Any, inputs: Tensor, window: Window, class_count: int) -> Tensor:
    """`(N, MOST_BOXES, 6)`, best first. `class_count` is 0 if the model names no classes."""
    result = _unnamed(result)
    if not looks_like_detections(result):
        shape = f"shape {tuple(result.shape[1:])} for an image" if isinstance(result, Tensor) else "something else"
        raise InputError(
            "A detector must return boxes, scores and labels: a dict of them for each image or for the batch, rows "
            f"(images, boxes, 6), or YOLO's candidates with scores in 0..1. This model returns {shape}. Check --task."
        )
    sides = inputs.new_tensor([inputs.shape[3], inputs.shape[2]] * 2)
    corner, shown = inputs.new_tensor(window[:2] * 2), inputs.new_tensor(window[2:] * 2)
    is_raw, found = are_candidates(result), []
    for parts in _suppressed(result, class_count) if is_raw else _of_each_image(result, class_count):
        boxes, scores, labels = (each.to(inputs) for each in parts)
        is_in_shares = "pred_boxes" in result if isinstance(result, Mapping) else False
        if is_in_shares or (len(boxes) and boxes.max() <= LARGEST_SHARE):
            boxes = boxes * sides
        boxes = (boxes.reshape(-1, 4) - corner) / shown
        rows = torch.cat([boxes.clamp(0, 1) if is_raw else boxes, scores[:, None], labels[:, None]], 1)
        rows = rows[~(rows[:, CLASS] < 0) & (rows[:, SCORE] != 0)]
        rows = rows.where(rows.isfinite().all(1, keepdim=True), torch.nan)  # Kept, so that an audit reports them.
        rows = rows[rows[:, SCORE].argsort(descending=True, stable=True)[:MOST_BOXES]]
        found.append(F.pad(rows, (0, 0, 0, MOST_BOXES - len(rows)), value=-1))
    return torch.stack(found)


def _unnamed(result: Any) -> Any:
    """An ONNX file names even its only output, and in PyTorch a YOLO gives its feature maps beside it."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], list | Mapping):
        return result[0]
    return next(iter(result.values())) if isinstance(result, Mapping) and len(result) == 1 else result


def _are_finished(result: Tensor) -> bool:
    """The candidates of a YOLOv5 with one class have six columns too, but their last is no whole number."""
    return result.ndim == 3 and result.shape[2] == COLUMNS and not result[..., CLASS].nan_to_num().frac().any()


def _one_in_a_row(candidates: Tensor) -> Tensor:
    """There are more candidates than numbers for each."""
    return candidates.mT if candidates.shape[1] < candidates.shape[2] else candidates


def _suppressed(result: Tensor, class_count: int) -> list[tuple[Tensor, ...]]:
    """YOLOv5 and YOLOv7 put an objectness before the classes' scores, and always have a row for each candidate."""
    candidates = _one_in_a_row(result)
    width = candidates.shape[2] - SCORE
    if (width - class_count not in (0, 1)) if class_count else candidates is result:
        raise InputError(
            f"This detector gives candidates before suppression, with {width} scores each. Name its classes with "
            f"--classes: {width} of them or, if the first score is an objectness, {width - 1}."
        )
    if ((candidates[..., 2:SCORE] < 0).any(2) & (candidates[..., SCORE:] > 0).any(2)).any():
        raise InputError(
            "This detector's candidates are offsets from a grid, and not centers and sizes. Export it with its "
            "decoding, as YOLOX's --decode_in_inference does."
        )
    has_objectness = width == class_count + 1 > 1
    boxes, scores = box_convert(candidates[..., :SCORE], "cxcywh", "xyxy"), candidates[..., SCORE:]
    scores = scores[..., :1] * scores[..., 1:] if has_objectness else scores

    def of_one_image(boxes: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
        places, labels = (~(scores <= _LEAST_SCORE)).nonzero().unbind(1)  # A box may have several classes.
        best = scores[places, labels].argsort(descending=True)[:_MOST_CANDIDATES]
        found = boxes[places[best]], scores[places[best], labels[best]], labels[best]
        overlap = _OVERLAP_IN_YOLOV5 if has_objectness else _OVERLAP
        kept = batched_nms(*(each.detach().cpu() for each in found), overlap)
        return tuple(each[kept] for each in found)

    return list(map(of_one_image, boxes, scores))


def _of_each_image(result: Any, class_count: int) -> list[Any]:
    if isinstance(result, Tensor):
        result = result[..., :SCORE], result[..., SCORE], result[..., CLASS]
    elif isinstance(result, Mapping):
        result = _from_queries(result, class_count) if "pred_boxes" in result else _named_parts(result)
    elif isinstance(result[0], Mapping):
        return [_named_parts(each) for each in result]
    return list(zip(*result, strict=True))


def _named_parts(result: Mapping[str, Any]) -> list[Any]:
    parts = []
    for part, spellings in _PARTS.items():
        keys = [part] if part in result else [key for key in result if any(each in key for each in spellings)]
        if len(keys) != 1:
            raise InputError(f"The detector returns {some(result)}. Name its outputs boxes, scores and labels.")
        values = result[keys[0]]
        parts.append(torch.as_tensor(values) if isinstance(values, list) and not _holds_tensors(values) else values)
    return parts


def _holds_tensors(values: list[Any]) -> bool:
    return any(isinstance(each, Tensor) for each in values)


def _from_queries(result: Mapping[str, Tensor], class_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """As transformers' processors do it. DETR has a last class for no object, and its successors a sigmoid each."""
    logits, boxes = result["logits"], box_convert(result["pred_boxes"], "cxcywh", "xyxy")
    width = logits.shape[2]
    if not class_count or width - class_count not in (0, 1):
        raise InputError(
            f"This detector gives {width} logits for each box. Name its classes with --classes: {width} of them if "
            f"each is a sigmoid, as in RT-DETR, or {width - 1} if they are a softmax whose last is for no object."
        )
    if width > class_count:
        return boxes, *logits.softmax(2)[..., :-1].max(2)
    scores, places = logits.sigmoid().flatten(1).topk(min(MOST_BOXES, logits[0].numel()))
    return boxes.gather(1, (places // class_count)[..., None].expand(-1, -1, 4)), scores, places % class_count
