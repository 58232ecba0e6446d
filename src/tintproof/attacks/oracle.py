"""All that a search knows of the model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tintproof.runtime.memory import Portions

Objective = Callable[[Tensor, Tensor], Tensor]


def margin(logits: Tensor, targets: Tensor) -> Tensor:
    """How far the target leads its best rival. Below zero, the image is broken."""
    rivals = logits.scatter(1, targets[:, None], -torch.inf)
    return logits.gather(1, targets[:, None])[:, 0] - rivals.amax(1)


def log_likelihood(logits: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(logits, targets, reduction="none")


@dataclass
class Oracle:
    """A callable from images in 0..1 to logits, which counts the images that it is asked about."""

    model: Callable[[Tensor], Tensor]
    batch_size: int
    has_gradients: bool = True
    on_queries: Callable[[int], object] = lambda count: None
    gradient_portions: Portions | None = None  # Gradients take more memory, so they may need smaller batches.
    queries: int = 0

    def __call__(self, images: Tensor) -> Tensor:
        self.queries += len(images)
        self.on_queries(len(images))
        return self.model(images)
