"""The one place where an audit calls the model."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tintproof.attacks.oracle import Oracle, margin
from tintproof.auditing.engine import Engine, EngineName
from tintproof.auditing.schedule import BATCHES_PER_UNIT
from tintproof.color.pixels import to_float
from tintproof.models.classifier import Classifier
from tintproof.report.rows import NO_ANSWER
from tintproof.report.statistics import Indices
from tintproof.runtime.devices import full_precision
from tintproof.runtime.memory import Portions


class Answers(NamedTuple):
    predictions: Indices
    confidences: NDArray[np.float32]

    def at(self, rows: Indices) -> "Answers":
        return Answers(self.predictions[rows], self.confidences[rows])


class Judge:
    def __init__(self, model: Classifier, batch_size: int, only: Collection[int] | None = None) -> None:
        """`model` is a working copy. With `only`, predictions range over those outputs alone."""
        self.model, self.device = model.requires_grad_(False), model.mean.device
        self._portions, self._gradient_portions = Portions(batch_size), Portions(batch_size)
        self.engine = self.build_engine("plain")
        self._barred = None
        if only is not None:
            self._barred = torch.ones(model.count_outputs(), dtype=torch.bool, device=self.device)
            self._barred[list(only)] = False

    @torch.no_grad()
    def build_engine(self, name: EngineName, close_margin: float = 0) -> Engine:
        return Engine(self.model, self.restrict, self._portions, name, close_margin)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Answers:
        logits = self.engine.screened(to_float(pixels))
        confidences = logits.softmax(1).amax(1)
        broken = confidences.isnan()
        self.engine.counts["unanswered"] += int(broken.sum())
        predictions = logits.argmax(1).masked_fill(broken, NO_ANSWER)
        return Answers(predictions.cpu().numpy(), confidences.nan_to_num().cpu().numpy())

    def take_counts(self) -> Counter[str]:
        """What has happened since the last call."""
        counts, self.engine.counts = self.engine.counts, Counter()
        return counts

    def restrict(self, logits: Tensor) -> Tensor:
        return logits if self._barred is None else logits.masked_fill(self._barred, -torch.inf)

    def logits(self, images: Tensor, answers_only: bool = False) -> Tensor:
        """In float32, or with `answers_only` just exact enough to have float32's top class."""
        if not images.requires_grad:
            return self.engine.screened(images) if answers_only else self.engine.exact(images)
        with full_precision(self.device):
            return self.restrict(self.model(images))

    def oracle(self, answers_only: bool = False, on_queries: Callable[[int], object] = lambda count: None) -> Oracle:
        def logits(images: Tensor) -> Tensor:
            return self.logits(images, answers_only)

        size = self._portions.size * (BATCHES_PER_UNIT if answers_only else 1)
        return Oracle(logits, size, bool(self.gradient_size), on_queries, self._gradient_portions)

    @cached_property
    def gradient_size(self) -> float | None:
        """The largest gradient on a few test images, or None if the model cannot give one."""
        noise = torch.rand(2, 3, *self.model.preprocessing.size, generator=torch.Generator().manual_seed(0))
        images = noise.to(self.device).requires_grad_()
        try:
            with torch.enable_grad():
                logits = self.logits(images)
                (gradient,) = torch.autograd.grad(margin(logits, logits.argmax(1)).sum(), images)
        except RuntimeError:
            return None
        return float(gradient.nan_to_num().abs().max())
