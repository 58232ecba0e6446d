"""From whatever a network returns to one logit for each class."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from tintproof.errors import InputError, some

Outputs = Literal["logits", "probabilities"]

_SCORE_KEYS = ("logits", "out", "output", "scores", "probs", "probabilities")
_SMALLEST_PROBABILITY = 1e-30


def scores_in(result: Any) -> Tensor:
    """The scores `(N, K)` in a tensor, a mapping or a tuple, where they are the first item."""
    if isinstance(result, Mapping):
        keys = [key for key in _SCORE_KEYS if key in result] or list(result)
        if len(keys) != 1 and keys[:1] != ["logits"]:
            raise InputError(f"The model returns {some(result)}. Name its class scores 'logits', or return only them.")
        return scores_in(result[keys[0]])
    if isinstance(result, tuple | list) and result:
        return scores_in(result[0])
    if not isinstance(result, Tensor):
        raise InputError(f"The model must return logits (images, classes), not a {type(result).__name__}.")
    if result.ndim == 4 and result.shape[2:] == (1, 1):
        return result.flatten(1)
    return result[:, None] if result.ndim == 1 else result


def as_logits(scores: Tensor, outputs: Outputs) -> Tensor:
    """A single score is the second class's, against the first."""
    if outputs == "probabilities":
        both = torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores
        return both.clamp(min=_SMALLEST_PROBABILITY).log()
    return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores


def kind_of(scores: Tensor) -> Outputs:
    """Tell from the scores of varied images, some far brighter than white, which push a logit out of 0..1."""
    bounded = bool(((scores >= 0) & (scores <= 1)).all())
    complete = scores.shape[1] == 1 or torch.allclose(scores.sum(1), scores.new_ones(()), atol=0.01)
    return "probabilities" if bounded and complete else "logits"
