"""How much work hardening spends, from the model's arithmetic and never from a clock, so that runs repeat."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch.utils.flop_counter import FlopCounterMode

from tintproof.models.classifier import Classifier
from tintproof.models.copying import copied

# What two cores do in about a quarter of a minute of forward passes, and how many times that a GPU gets.
_OPERATIONS, _ON_A_GPU = 2.5e12, 30
# Small networks are bound by memory, and others may hide their arithmetic. None counts as less than this per pixel.
_LEAST_OPERATIONS_PER_PIXEL = 10_000
_UNKNOWN_OPERATIONS_PER_PIXEL = 40_000
# With fewer passes than this, even the smallest samples would take an hour, and are halved.
_LARGE_MODEL = 300


@dataclass(frozen=True)
class Budget:
    passes: float  # The forward passes that one part of the job may take.

    @classmethod
    def of(cls, model: Classifier) -> "Budget":
        images, frozen = model.sample_images(), copied(model).requires_grad_(False)
        pixels, operations = images[0, 0].numel(), 0.0
        with suppress(RuntimeError), FlopCounterMode(display=False) as counter, torch.no_grad():
            frozen.network_logits(frozen.normalized(images))
            operations = counter.get_total_flops() / len(images)
        if not operations and not list(model.network.parameters()):
            operations = pixels * _UNKNOWN_OPERATIONS_PER_PIXEL
        # Sample images are smaller than those of a model whose shapes vary.
        scale = min(model.preprocessing.size) ** 2 / pixels if model.preprocessing.keeps_shape else 1
        allowed = _OPERATIONS * (1 if images.is_cpu else _ON_A_GPU)
        return cls(allowed / scale / max(operations, pixels * _LEAST_OPERATIONS_PER_PIXEL))

    def steps(self, batch_size: int, fewest: int, most: int) -> int:
        return int(max(fewest, min(most, self.passes / batch_size)))

    def images(self, passes_each: int, fewest: int, most: int) -> int:
        fewest = fewest // 2 if self.passes < _LARGE_MODEL else fewest
        return int(max(fewest, min(most, self.passes / passes_each)))
