"""Which task a model is for: as the user says, as its library says, or as its outputs show."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tintproof.errors import InputError, typed
from tintproof.models.classifier import Classifier
from tintproof.models.detections import looks_like_detections
from tintproof.tasks import CLASSIFICATION, DETECTION, EMBEDDING, MULTI_LABEL, SEGMENTATION, TASKS, MultiLabel, Task
from tintproof.tasks.base import Outputs, scores_in
from tintproof.tasks.embedding import EMBEDDING_KEYS

Thresholds = float | str | Sequence[float]

# Backbones end in a multiple of this many features, and hardly any classifier has that many classes.
_FEATURE_STEP, _FEWEST_FEATURES = 64, 128


def not_yet(name: object, kind: str) -> InputError:
    return InputError(
        f"tintproof cannot audit {kind} models yet, and {name} is one. "
        "Give a classifier, a multi-label model, an embedding model, a detector or a semantic segmenter."
    )


def task_named(name: str, thresholds: Thresholds | None = None) -> Task:
    if name not in TASKS:
        raise InputError(f"There is no task '{name}'. Choose from: {', '.join(TASKS)}.")
    if thresholds is None:
        return TASKS[name]
    if name != MULTI_LABEL.name:
        raise InputError(f"--thresholds is for multi-label models, and this is {name}. Leave it out.")
    given = thresholds.split(",") if isinstance(thresholds, str) else thresholds
    try:
        values = tuple(map(float, given if isinstance(given, Sequence) else [given]))
    except ValueError:
        values = ()
    if not values or not all(0 < value < 1 for value in values):
        raise InputError(f"--thresholds takes probabilities, as 0.5 or 0.3,0.6,0.5, not {typed(thresholds)}.")
    return MultiLabel(values)


def stored_task(model: Classifier) -> dict[str, Any]:
    """What `task_named` takes."""
    return {
        "task": model.task.name if model.task_source else None,
        "thresholds": getattr(model.task, "thresholds", None),
    }


def require_possible(name: str, own: str | None, wanted: str) -> None:
    """A row of scores can be read in several ways. Boxes and masks cannot, and an embedding has no classes."""
    if own not in (None, wanted) and ({own, wanted} & {DETECTION.name, SEGMENTATION.name} or own == EMBEDDING.name):
        raise InputError(f"{name} is a model for {own}, and --task says {wanted}. Leave that option out.")


def task_shown_by(model: Classifier, result: Any) -> str | None:
    """From what the network returned for the probe's images, where that leaves no doubt."""
    if looks_like_detections(result):
        return DETECTION.name
    if isinstance(result, Mapping) and "logits" not in result and result.keys() & set(EMBEDDING_KEYS):
        return EMBEDDING.name
    scores = scores_in(result, model.output_name)
    # A backbone's last map is as coarse as a segmenter's may be, so only a finer one says which it is.
    if scores.ndim == 4 and min(scores.shape[2:]) * 16 >= min(model.preprocessing.of_one_size().size):
        return SEGMENTATION.name
    lengths = scores.float().norm(dim=1)
    is_normalized = scores.ndim == 2 and model.classes is None and bool((scores < 0).any())
    return EMBEDDING.name if is_normalized and torch.allclose(lengths, torch.ones_like(lengths), atol=1e-3) else None


def task_hinted_by(model: Classifier, scores: torch.Tensor) -> str | None:
    """What a row of scores may be for, other than classification. Labels overrule it."""
    if kind_of(scores, MULTI_LABEL) != kind_of(scores, CLASSIFICATION):
        return MULTI_LABEL.name if model.classes is not None or scores.shape[1] < _FEWEST_FEATURES else EMBEDDING.name
    is_wide = scores.shape[1] >= _FEWEST_FEATURES and scores.shape[1] % _FEATURE_STEP == 0
    return EMBEDDING.name if is_wide and model.classes is None else None


def kind_of(scores: Tensor, task: Task) -> Outputs:
    """Tell from the scores of varied images, some far brighter than white, which push a logit out of 0..1."""
    bounded = bool(((scores >= 0) & (scores <= 1)).all())
    complete = scores.shape[1] == 1 or torch.allclose(scores.sum(1), scores.new_ones(()), atol=0.01)
    return "probabilities" if bounded and (complete or isinstance(task, MultiLabel)) else "logits"
