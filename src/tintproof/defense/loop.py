"""The training loop. Each step is a function of its number, which is what makes resuming exact."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from tintproof.batch import Batch
from tintproof.data.imageset import ImageSet, Indices
from tintproof.data.pixel_cache import PixelCache
from tintproof.defense.checkpoint import Checkpoints
from tintproof.defense.optimizers import build_optimizers
from tintproof.defense.recipe import Recipe
from tintproof.errors import InputError
from tintproof.runtime.memory import Portions
from tintproof.runtime.progress import Progress
from tintproof.runtime.randomness import Draws, seeded_torch
from tintproof.runtime.ranks import Ranks

SECONDS_BETWEEN_CHECKPOINTS = 30

_FEWEST_FOR_BATCH_NORM = 2


@dataclass(frozen=True)
class Step:
    batch: Batch
    seed: int
    epoch: int
    elapsed: float  # The share of all steps that came before this one.
    copies: Indices  # 1 where a row is an image's fixed attacked copy, else 0.

    def draws(self, purpose: str, epoch: int | None = None) -> Draws:
        """This epoch's draws, or another's. A copy draws apart from its original."""
        trial = 2 * (self.epoch if epoch is None else epoch) + self.copies
        return Draws.keyed(self.seed, f"train/{purpose}", trial, self.batch.ids)


Objective = Callable[[Step], Tensor]


@dataclass(frozen=True)
class Trainer:
    """What the stages of one job share."""

    seed: int
    device: torch.device
    checkpoints: Checkpoints
    progress: Progress

    @property
    def ranks(self) -> Ranks:
        return self.checkpoints.ranks

    def share(self, images: ImageSet) -> ImageSet:
        """The images that this rank decodes and trains on. Together the ranks make up each batch."""
        if len(images) < _FEWEST_FOR_BATCH_NORM * self.ranks.count:
            raise InputError(
                f"{images.source} has too few images for {self.ranks.count} ranks. Give each at least two."
            )
        return images.take(range(self.ranks.index, len(images), self.ranks.count))

    def fit(self, stage: str, module: nn.Module, loss_at: Objective, images: PixelCache, recipe: Recipe) -> None:
        """Train `module` in place, from where the stage's checkpoint left off."""
        copies = 2 if recipe.color_draws == "fixed-copy" else 1
        samples = self.ranks.gather(len(images) * copies)
        per_epoch = min(math.ceil(sum(samples) / recipe.batch_size), min(samples) // _FEWEST_FOR_BATCH_NORM)
        steps = int(min(recipe.epochs * per_epoch, recipe.max_steps or math.inf))

        @lru_cache(maxsize=1)
        def batches(epoch: int) -> list[Indices]:
            keys = [Draws.keyed(self.seed, f"order/{copy}", epoch, images.ids).keys() for copy in range(copies)]
            return np.array_split(np.argsort(np.concatenate(keys), kind="stable"), per_epoch)

        def loss_on(number: int, samples: Indices) -> Tensor:
            is_copy, rows = np.divmod(samples, len(images))
            return loss_at(Step(images[rows].to(self.device), self.seed, number // per_epoch, number / steps, is_copy))

        optimizers, portions = build_optimizers(module, recipe), Portions(len(batches(0)[0]))
        self._follow_leader(module)
        done, saved_at = self.checkpoints.restore(stage, module, optimizers), time.monotonic()
        if done:
            self.progress.note(f"Resuming the {stage} from step {done:,} of {steps:,}.")
        self.progress.start(f"Training the {stage}", steps, done)
        _start_training(module, recipe)

        for number in range(done, steps):
            with seeded_torch(self.seed + self.ranks.index, f"{stage}/{number}"):
                batch = batches(number // per_epoch)[number % per_epoch]
                loss = _backward(module, partial(loss_on, number), batch, portions)
            self.ranks.average([loss, *(each.grad for each in module.parameters() if each.grad is not None)])
            if not loss.isfinite():
                _stop_diverged(stage, number, loss)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * recipe.rate_factor(number, steps)
                optimizer.step()
            if number + 1 == steps or time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS:
                if not all(parameter.isfinite().all() for parameter in module.parameters()):
                    _stop_diverged(stage, number, loss.new_tensor(math.nan))
                self.checkpoints.save(stage, number + 1, module, optimizers)
                saved_at = time.monotonic()
            self.progress.advance()
        module.zero_grad()
        self._follow_leader(module.eval())

    def _follow_leader(self, module: nn.Module) -> None:
        """Ranks differ in what they take from their own images, such as batch norm's statistics."""
        if self.ranks.count > 1:
            weights = self.ranks.from_leader(lambda: {key: value.cpu() for key, value in module.state_dict().items()})
            module.load_state_dict(weights)


def _backward(module: nn.Module, loss_on: Callable[[Indices], Tensor], batch: Indices, portions: Portions) -> Tensor:
    """Leave the batch's gradient in the module, adding it up over parts if memory is short, and return the loss."""
    while True:
        parts = np.array_split(batch, min(math.ceil(len(batch) / portions.size), len(batch) // _FEWEST_FOR_BATCH_NORM))
        module.zero_grad()
        try:
            losses = []
            for part in parts:
                (loss := loss_on(part) * (len(part) / len(batch))).backward()
                losses.append(loss.detach())
            return torch.stack(losses).sum()
        except RuntimeError as error:
            portions.halve(len(parts[0]), error, _FEWEST_FOR_BATCH_NORM)


def _start_training(module: nn.Module, recipe: Recipe) -> None:
    module.train()
    for part in module.modules():
        if recipe.freeze_norm and isinstance(part, nn.modules.batchnorm._BatchNorm):
            part.eval()


def _stop_diverged(stage: str, number: int, loss: Tensor) -> None:
    raise InputError(
        f"The loss became {'NaN' if loss.isnan() else 'infinite'} at step {number + 1:,} of the {stage}, so "
        "training stopped and no model was written. Lower learning_rate in a --recipe file, and start "
        "over with --overwrite."
    )
