"""From whatever a network returns to one logit for each class, or to an embedding."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from tintproof.errors import InputError, some
from tintproof.tasks import CLASSIFICATION, SEGMENTATION, MultiLabel, Task

Outputs = Literal["logits", "probabilities"]

EMBEDDING_KEYS = ("image_embeds", "pooler_output", "last_hidden_state")
_SCORE_KEYS = ("logits", "out", "output", "scores", "probs", "probabilities")
_SMALLEST_PROBABILITY, _CLOSEST_TO_CERTAIN = 1e-30, 1e-7


def scores_in(result: Any, name: str | None = None) -> Tensor:
    """The scores `(N, K)` in a tensor, a mapping or a tuple. Without a `name`, they are a tuple's first item."""
    if isinstance(result, tuple | list) and name is not None:
        result = result._asdict() if hasattr(result, "_asdict") else dict(enumerate(result))
    if isinstance(result, Mapping):
        return scores_in(result[_score_key(list(result), name)])
    if isinstance(result, tuple | list) and result:
        return scores_in(result[0])
    if not isinstance(result, Tensor):
        raise InputError(f"The model must return logits (images, classes), not a {type(result).__name__}.")
    if result.ndim == 4 and result.shape[2:] == (1, 1):
        return result.flatten(1)
    return result[:, None] if result.ndim == 1 else result


def embeddings_in(result: Any, pixels: int, name: str | None = None) -> Tensor:
    """The projection or the pooled output. Without those, the class token, or else the mean of all tokens."""
    if not isinstance(result, Mapping) or name is not None:
        return scores_in(result, name)
    for key in EMBEDDING_KEYS[:-1]:
        if result.get(key) is not None:
            return scores_in(result[key])
    if (hidden := result.get("last_hidden_state")) is None:
        return scores_in(result)
    if hidden.ndim != 3:
        return scores_in(hidden.mean((2, 3)))
    # Square patches divide the image evenly among the tokens only if there is no token besides them.
    patch, rest = divmod(pixels, hidden.shape[1])
    return scores_in(hidden.mean(1) if not rest and math.isqrt(patch) ** 2 == patch else hidden[:, 0])


def maps_in(result: Any, size: Sequence[int], name: str | None = None) -> Tensor:
    """A segmenter's scores `(N, K, H, W)` at the input's size, whatever their stride."""
    maps = scores_in(result, name)
    maps = maps[:, None] if maps.ndim == 3 else maps
    if maps.ndim != 4 or not maps.is_floating_point():
        raise InputError(
            f"A segmenter must return scores (images, classes, H, W), not {maps.dtype} {tuple(maps.shape)}."
        )
    return maps if maps.shape[2:] == tuple(size) else F.interpolate(maps, tuple(size), mode="bilinear")


def _score_key(keys: list[Any], name: str | None) -> Any:
    if name is None:
        found = ["logits"] if "logits" in keys else [key for key in keys if key in _SCORE_KEYS] or keys
    else:
        found = [key for key in keys if key == name] or [key for at, key in enumerate(keys) if str(at) == str(name)]
    if len(found) != 1:
        raise InputError(f"The model returns {some(keys)}. Say which holds the class scores with --output-name.")
    return found[0]


def as_logits(scores: Tensor, outputs: Outputs, task: Task) -> Tensor:
    """Where classes exclude each other, a single score is the second class's, against the first."""
    if task not in (CLASSIFICATION, SEGMENTATION):
        return (
            scores.logit(_CLOSEST_TO_CERTAIN) if outputs == "probabilities" and isinstance(task, MultiLabel) else scores
        )
    if outputs == "probabilities":
        both = torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores
        return both.clamp(min=_SMALLEST_PROBABILITY).log()
    return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores


def kind_of(scores: Tensor, task: Task) -> Outputs:
    """Tell from the scores of varied images, some far brighter than white, which push a logit out of 0..1."""
    bounded = bool(((scores >= 0) & (scores <= 1)).all())
    complete = scores.shape[1] == 1 or torch.allclose(scores.sum(1), scores.new_ones(()), atol=0.01)
    return "probabilities" if bounded and (complete or isinstance(task, MultiLabel)) else "logits"
