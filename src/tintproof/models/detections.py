"""From whatever a detector returns to the rows that `tasks.boxes` describes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert

from tintproof.errors import InputError, some
from tintproof.tasks.boxes import CLASS, COLUMNS, LARGEST_SHARE, MOST_BOXES, SCORE

_PARTS = {"boxes": ("box",), "scores": ("score", "conf"), "labels": ("label", "class")}


def looks_like_detections(result: Any) -> bool:
    result = _unnamed(result)
    if isinstance(result, Mapping):
        return any("box" in str(key) for key in result)
    if isinstance(result, Tensor):
        return result.ndim == 3 and result.shape[2] == COLUMNS
    if not isinstance(result, Sequence) or not result:
        return False
    is_triple = len(result) == len(_PARTS) and isinstance(result[0], Tensor) and result[0].shape[2:] == (4,)
    return is_triple or (isinstance(result[0], Mapping) and looks_like_detections(result[0]))


def detections_in(result: Any, inputs: Tensor, shown: Sequence[int], class_count: int) -> Tensor:
    """`(N, MOST_BOXES, 6)`, best first. `shown` is the size of the images, which `inputs` may be padded beyond."""
    result = _unnamed(result)
    if not looks_like_detections(result):
        shape = f"shape {tuple(result.shape[1:])} for an image" if isinstance(result, Tensor) else "something else"
        raise InputError(
            "A detector must return boxes, scores and labels: a dict of them for each image, or for the batch, or "
            f"rows (images, boxes, 6). This model returns {shape}. Check --task, or include its non-maximum "
            "suppression, as `yolo export format=onnx nms=True` does."
        )
    sides = inputs.new_tensor([inputs.shape[3], inputs.shape[2]] * 2)
    found = []
    for boxes, scores, labels in _of_each_image(result, class_count):
        is_in_shares = "pred_boxes" in result if isinstance(result, Mapping) else False
        if is_in_shares or (len(boxes) and boxes.max() <= LARGEST_SHARE):
            boxes = boxes * sides
        boxes = boxes.reshape(-1, 4) / inputs.new_tensor([shown[1], shown[0]] * 2)
        rows = torch.cat([boxes, scores[:, None], labels[:, None]], 1).to(inputs)
        rows = rows[~(rows[:, CLASS] < 0) & (rows[:, SCORE] != 0)]
        rows = rows.where(rows.isfinite().all(1, keepdim=True), torch.nan)  # Kept, so that an audit reports them.
        rows = rows[rows[:, SCORE].argsort(descending=True, stable=True)[:MOST_BOXES]]
        found.append(F.pad(rows, (0, 0, 0, MOST_BOXES - len(rows)), value=-1))
    return torch.stack(found)


def _unnamed(result: Any) -> Any:
    """An ONNX file names even its only output."""
    return next(iter(result.values())) if isinstance(result, Mapping) and len(result) == 1 else result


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
    if logits.shape[2] != class_count:
        return boxes, *logits.softmax(2)[..., :-1].max(2)
    scores, places = logits.sigmoid().flatten(1).topk(min(MOST_BOXES, logits[0].numel()))
    return boxes.gather(1, (places // class_count)[..., None].expand(-1, -1, 4)), scores, places % class_count
