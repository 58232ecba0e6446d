"""All that a search knows of the model that it attacks."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tintproof.runtime.memory import MicroBatches
from tintproof.tasks import CLASSIFICATION, Task


@dataclass
class TargetModel:
    """A callable from images in 0..1 to the model's outputs, which counts the images that it is asked about."""

    model: Callable[[Tensor], Tensor]
    batch_size: int
    has_gradients: bool = True
    gradient_batches: MicroBatches | None = None  # Gradients take more memory, so they may need smaller batches.
    task: Task = CLASSIFICATION
    queries: int = 0

    def __call__(self, images: Tensor) -> Tensor:
        self.queries += len(images)
        return self.model(images)
