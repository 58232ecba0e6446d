"""A vector for each image, for search, re-identification or finding copies."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tintproof.duplicates import joined_sets
from tintproof.tasks.base import NO_ANSWER, Answers, Numbers, Task, Weights, scores_in, title_of

if TYPE_CHECKING:
    from torch import Tensor

# Brings the cosine distance that a lamp causes to the size of a classifier's distillation loss.
_DISTANCE_WEIGHT = 100

_MOVED = "cosine distance moved"

EMBEDDING_KEYS = ("image_embeds", "pooler_output", "last_hidden_state")


@dataclass(frozen=True, eq=False)
class Embedding(Task):
    """The answer is the class of the nearest clean image, by cosine. A target is a class and the image's own place.

    With labels, an image's own clean self, its copies and its group are left out. Without, an image and its copies are
    a class of their own.
    """

    name, called, score_name = "embedding", "an embedding model", "nearest-neighbor accuracy"
    needs_gallery, amounts = True, (_MOVED,)
    meaning_of_a_flip = "its nearest clean image is of another class or, without labels, is not its own clean self"

    gallery: Any = None
    classes: Any = None
    related: Any = None  # None where an image may find itself.

    def read_outputs(self, result: Any, size: Sequence[int], name: str | None) -> Tensor:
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
        patch, rest = divmod(math.prod(size), hidden.shape[1])
        return scores_in(hidden.mean(1) if not rest and math.isqrt(patch) ** 2 == patch else hidden[:, 0])

    def among(self, gallery: Tensor, classes: Numbers | None = None, related: Numbers | None = None) -> Embedding:
        vectors = _unit(gallery).nan_to_num()
        related = np.arange(len(gallery)) if related is None else related
        if classes is not None:
            return Embedding(vectors, vectors.new_tensor(classes).long(), vectors.new_tensor(related).long())
        # Equal vectors cannot be told apart, so either will do.
        _, equals = np.unique(vectors.cpu().numpy(), axis=0, return_inverse=True)
        return Embedding(vectors, vectors.new_tensor(joined_sets(related, equals.ravel())).long())

    def targets(self, outputs: Tensor, labels: Tensor | None, positions: NDArray[np.int64]) -> Tensor:
        targets: Tensor = self.classes.new_tensor(positions)[:, None].repeat(1, 2)
        targets[:, 0] = self.classes[positions]
        return targets

    def predict(self, outputs: Tensor, targets: Tensor | None = None) -> Tensor:
        assert targets is not None
        answers: Tensor = self.classes[self._similarities(outputs, targets).argmax(1)]
        return answers.masked_fill(~outputs.isfinite().all(1), NO_ANSWER)

    def confidence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The cosine to the image's own clean self."""
        cosines: Tensor = (_unit(outputs) * self.gallery[targets[:, 1]]).sum(1)
        return cosines.nan_to_num().clamp(max=1)

    def keeps(self, answers: Answers, targets: Answers) -> NDArray[np.bool_]:
        return np.asarray(answers == (targets[:, 0] if targets.ndim > 1 else targets))

    def margin(self, outputs: Tensor, targets: Tensor) -> Tensor:
        similarities, is_own = self._similarities(outputs, targets), self.classes == targets[:, :1]
        return similarities.where(is_own, -1).amax(1) - similarities.where(~is_own, -1).amax(1)

    def divergence(self, outputs: Tensor, teacher: Tensor) -> Tensor:
        return _DISTANCE_WEIGHT * (1 - (_unit(outputs) * _unit(teacher)).sum(1))

    def in_words(self, answer: Any, target: Any, titles: Sequence[str]) -> str:
        if titles:
            return f"nearest to {title_of(answer, titles)}"
        return "finds itself" if answer == target[0] else "finds another image"

    def further_figures(
        self, answers: Answers, clean: Answers, confidences: Answers, labels: Answers | None, weights: Weights
    ) -> dict[str, NDArray[np.float64]]:
        return {_MOVED: weights @ (1 - confidences) / weights.sum(1).clip(min=1)}

    def _similarities(self, outputs: Tensor, targets: Tensor) -> Tensor:
        similarities: Tensor = _unit(outputs) @ self.gallery.T
        if self.related is None:
            return similarities
        return similarities.masked_fill(self.related == self.related[targets[:, 1:]], -math.inf)


def _unit(vectors: Tensor) -> Tensor:
    return vectors / vectors.square().sum(1, keepdim=True).clamp(min=1e-24).sqrt()
