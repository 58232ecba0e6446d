"""A class for each pixel, from a map of logits for each class."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tintproof.errors import InputError
from tintproof.tasks.base import Answers, ByClass, Mistakes, Outputs, Overlay, Task, Weights, scores_in, title_of
from tintproof.tasks.classification import Classification

if TYPE_CHECKING:
    from torch import Tensor

# An answer has a row of pixel counts for each class. Three are against the label, and three against the clean mask.
_LABELED, _CLEAN = slice(0, 3), slice(3, 6)
_HITS, _SAID, _EXPECTED = range(3)
_CHANGED_SHARE = 0.05  # Of the pixels, from which an image counts as broken.
_GRID = 48  # Margins and losses are taken on so many pixels across.
_EACH_PIXEL = Classification()


class Segmentation(Task):
    """Outputs are `(N, classes, H, W)`. A target is the clean mask and the label's, in which -1 is ignored."""

    name, called, score_name = "segmentation", "a segmenter", "mIoU"
    label_kind, answer_shape, amounts = "masks", (-1, 6), ("pixels ignored",)
    meaning_of_a_flip = "a pixel's class is another. The flip rate is a share of the pixels"

    def read_outputs(self, result: Any, size: Sequence[int], name: str | None) -> Tensor:
        """At the input's size, whatever their stride."""
        from torch.nn.functional import interpolate

        maps = scores_in(result, name)
        maps = maps[:, None] if maps.ndim == 3 else maps
        if maps.ndim != 4 or not maps.is_floating_point():
            raise InputError(
                f"A segmenter must return scores (images, classes, H, W), not {maps.dtype} {tuple(maps.shape)}."
            )
        return maps if maps.shape[2:] == tuple(size) else interpolate(maps, tuple(size), mode="bilinear")

    def as_logits(self, scores: Tensor, kind: Outputs | None) -> Tensor:
        return _EACH_PIXEL.as_logits(scores, kind)

    def targets(self, outputs: Tensor, labels: Tensor | None, positions: NDArray[np.int64]) -> Tensor:
        targets = outputs.max(1, keepdim=True).indices.short().repeat(1, 2, 1, 1)
        targets[:, 1] = -1 if labels is None else labels.where(labels < outputs.shape[1], -1).to(outputs.device)
        return targets

    def predict(self, outputs: Tensor, targets: Tensor | None = None) -> Tensor:
        assert targets is not None
        best, masks = _sampled(outputs, targets.shape[2:]).max(1)
        count, answers = outputs.shape[1], outputs.new_empty(len(outputs), outputs.shape[1], 6)
        for answer, mask, (clean, label) in zip(answers, masks, targets, strict=True):
            for columns, truth in ((_LABELED, label), (_CLEAN, clean)):
                # The first row takes the ignored pixels.
                pairs = ((truth.int() + 1) * count + mask.int()).flatten()
                confusion = pairs.bincount(minlength=(count + 1) * count).view(-1, count)[1:]
                for column, counts in enumerate((confusion.diagonal(), confusion.sum(0), confusion.sum(1))):
                    answer[:, columns.start + column] = counts
        return answers.masked_fill(~best.sum((1, 2)).isfinite()[:, None, None], math.nan)

    def confidence(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _EACH_PIXEL.confidence(self.reduced(outputs), targets).mean((1, 2))

    def change(self, answers: Answers, clean: Answers) -> NDArray[np.float64]:
        counts = answers[..., _CLEAN].sum(1, dtype=np.float64)
        return np.asarray(np.nan_to_num(1 - counts[:, _HITS] / counts[:, _EXPECTED], nan=1))

    def keeps(self, answers: Answers, targets: Answers) -> NDArray[np.bool_]:
        """An answer holds its own comparison with the clean mask. Against another answer, the classes' areas tell."""
        changed = self.change(answers, targets)
        if targets.shape == answers.shape:
            ours, theirs = (each[..., _CLEAN.start + _SAID] for each in (answers, targets))
            changed = np.maximum(changed, np.abs(ours - theirs).sum(1) / (ours + theirs).sum(1))
        return np.asarray(changed <= _CHANGED_SHARE)

    def margin(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Pixels far from changing count no more than those that are safe enough."""
        margins = _EACH_PIXEL.margin(self.reduced(outputs), self.reduced(targets)[:, 0].long())
        return margins.tanh().mean((1, 2))

    def divergence(self, outputs: Tensor, teacher: Tensor) -> Tensor:
        return _EACH_PIXEL.divergence(self.reduced(outputs), self.reduced(teacher)).mean((1, 2))

    def reduced(self, outputs: Tensor) -> Tensor:
        return _sampled(outputs, (_GRID, _GRID))

    def as_vectors(self, outputs: Tensor) -> Tensor:
        return _EACH_PIXEL.as_vectors(self.reduced(outputs)).flatten(1)

    def in_words(self, answer: Any, target: Any, titles: Sequence[str]) -> str:
        hits, said, expected = np.nan_to_num(answer[:, _CLEAN]).T
        if (changed := self.change(answer[None], answer[None])[0]) == 0:
            return f"{said.max() / said.sum():.0%} {title_of(int(said.argmax()), titles)}"
        return f"{changed:.0%} changed, mostly {title_of(int((expected - hits).argmax()), titles)}"

    def overlay(self, outputs: Tensor, clean: Tensor) -> Overlay:
        mask = outputs.argmax(0)
        return Overlay(mask.cpu().numpy(), (mask != clean[0]).cpu().numpy())

    def by_class(self, answers: Answers, labels: Answers, weights: Weights) -> ByClass:
        """The intersection over union of summed counts, for each class that the labels have."""
        hits, said, expected = np.nan_to_num(answers[..., _LABELED]).transpose(2, 0, 1)
        expected = _areas(labels)
        classes = np.flatnonzero(expected.any(0))
        shared, either = weights @ hits[:, classes], weights @ (said + expected - hits)[:, classes]
        scores = np.where(weights @ expected[:, classes] > 0, shared / either.clip(min=1), np.nan)
        return ByClass(classes, scores, expected[:, classes] > 0)

    def mistakes(self, answers: Answers, clean: Answers, labels: Answers | None) -> Mistakes:
        columns = _CLEAN if labels is None else _LABELED
        hits, said, _ = np.nan_to_num(answers[..., columns]).astype(np.int32).transpose(2, 0, 1)
        expected = np.nan_to_num(clean[..., columns.start + _EXPECTED]).astype(np.int32)
        return Mistakes(expected, expected - hits, said - hits)

    def truths(self, clean: Answers) -> list[Answers]:
        return list(clean)

    def further_figures(
        self, answers: Answers, clean: Answers, confidences: Answers, labels: Answers | None, weights: Weights
    ) -> dict[str, NDArray[np.float64]]:
        if labels is None:
            return {}
        totals = weights @ np.nan_to_num(answers).sum(1)
        labeled, everything = (totals[:, columns.start + _EXPECTED].clip(min=1) for columns in (_LABELED, _CLEAN))
        return {"pixel accuracy": totals[:, _HITS] / labeled, "pixels ignored": 1 - labeled / everything}


def _areas(labels: Answers) -> NDArray[np.float64]:
    return np.asarray(np.nan_to_num(np.stack(list(labels))[..., _EXPECTED]), np.float64)


def _sampled(maps: Tensor, size: Sequence[int]) -> Tensor:
    """At the middle of each cell of a grid."""
    if tuple(maps.shape[2:]) == tuple(size):
        return maps
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(maps.shape[2:], size, strict=True)
    )
    return maps[:, :, rows.tolist()][..., columns.tolist()]
