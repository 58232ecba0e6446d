"""The one place where an audit calls the model."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tintproof.color.pixels import to_float
from tintproof.errors import InputError
from tintproof.models.classifier import Classifier
from tintproof.report.statistics import Indices
from tintproof.runtime.devices import full_precision


class Answers(NamedTuple):
    predictions: Indices
    confidences: NDArray[np.float32]


class Judge:
    def __init__(self, model: Classifier, device: torch.device, only: Collection[int] | None = None) -> None:
        """With `only`, predictions range over those outputs alone."""
        self.device = device
        self._model = model.working_copy(device).requires_grad_(False)
        self.class_titles = model.class_titles(self._model.count_outputs())
        self._barred = torch.full((len(self.class_titles),), only is not None, device=device)
        self._barred[list(only or ())] = False

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Answers:
        with full_precision(self.device):
            logits = self._model(to_float(pixels)).masked_fill(self._barred, -torch.inf)
        confidences = logits.softmax(1).amax(1)
        if confidences.isnan().any():
            raise InputError(f"{self._model.name} gives NaN or infinite outputs. Check its weights and --std.")
        return Answers(logits.argmax(1).cpu().numpy(), confidences.cpu().numpy())
