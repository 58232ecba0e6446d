"""The one place where an audit calls the model."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tintproof.attacks.oracle import Oracle, margin
from tintproof.color.pixels import to_float
from tintproof.models.classifier import Classifier
from tintproof.report.rows import NO_ANSWER
from tintproof.report.statistics import Indices
from tintproof.runtime.devices import full_precision


class Answers(NamedTuple):
    predictions: Indices
    confidences: NDArray[np.float32]

    def at(self, rows: Indices) -> "Answers":
        return Answers(self.predictions[rows], self.confidences[rows])


class Judge:
    def __init__(self, model: Classifier, device: torch.device, only: Collection[int] | None = None) -> None:
        """With `only`, predictions range over those outputs alone."""
        self.device = device
        self.model = model.working_copy(device).requires_grad_(False)
        self.class_titles = model.class_titles(self.model.count_outputs())
        self.unanswered = 0
        self._barred = torch.full((len(self.class_titles),), only is not None, device=device)
        self._barred[list(only or ())] = False

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Answers:
        logits = self.logits(to_float(pixels))
        confidences = logits.softmax(1).amax(1)
        broken = confidences.isnan()
        self.unanswered += int(broken.sum())
        predictions = logits.argmax(1).masked_fill(broken, NO_ANSWER)
        return Answers(predictions.cpu().numpy(), confidences.nan_to_num().cpu().numpy())

    def logits(self, images: Tensor) -> Tensor:
        with full_precision(self.device):
            logits: Tensor = self.model(images)
        return logits.masked_fill(self._barred, -torch.inf)

    def oracle(self, batch_size: int, on_queries: Callable[[int], object] = lambda count: None) -> Oracle:
        return Oracle(self.logits, batch_size, bool(self.gradient_size), on_queries)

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
