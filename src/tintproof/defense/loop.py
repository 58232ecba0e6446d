"""The training loop. Each step is a function of its number, which is what makes resuming exact."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from tintproof.batch import Batch
from tintproof.data.imageset import Indices
from tintproof.data.pixel_cache import PixelCache
from tintproof.defense.checkpoint import Checkpoints
from tintproof.defense.optimizers import build_optimizers
from tintproof.defense.recipe import Recipe
from tintproof.errors import InputError
from tintproof.runtime.progress import Progress
from tintproof.runtime.randomness import Draws, seeded_torch

SECONDS_BETWEEN_CHECKPOINTS = 30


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

    def fit(self, stage: str, module: nn.Module, loss_at: Objective, images: PixelCache, recipe: Recipe) -> None:
        """Train `module` in place, from where the stage's checkpoint left off."""
        copies = 2 if recipe.color_draws == "fixed-copy" else 1
        # Batches of nearly equal size: a last one of a single image would break batch norm.
        samples = len(images) * copies
        per_epoch = max(1, min(math.ceil(samples / recipe.batch_size), samples // 2))
        steps = min(recipe.epochs * per_epoch, recipe.max_steps or math.inf)

        @lru_cache(maxsize=1)
        def batches(epoch: int) -> list[Indices]:
            keys = [Draws.keyed(self.seed, f"order/{copy}", epoch, images.ids).keys() for copy in range(copies)]
            return np.array_split(np.argsort(np.concatenate(keys), kind="stable"), per_epoch)

        optimizers = build_optimizers(module, recipe)
        done, saved_at = self.checkpoints.restore(stage, module, optimizers), time.monotonic()
        if done:
            self.progress.note(f"Resuming the {stage} from step {done:,} of {steps:,}.")
        self.progress.start(f"Training the {stage}", int(steps), done)
        _start_training(module, recipe)

        for number in range(done, int(steps)):
            epoch, position = divmod(number, per_epoch)
            is_copy, rows = np.divmod(batches(epoch)[position], len(images))
            with seeded_torch(self.seed, f"{stage}/{number}"):
                loss = loss_at(Step(images[rows].to(self.device), self.seed, epoch, number / steps, is_copy))
            if not loss.isfinite():
                self._stop_diverged(stage, number, loss)
            module.zero_grad()
            loss.backward()
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * recipe.rate_factor(number, int(steps))
                optimizer.step()
            if number + 1 == steps or time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS:
                if not all(parameter.isfinite().all() for parameter in module.parameters()):
                    self._stop_diverged(stage, number, loss.new_tensor(math.nan))
                self.checkpoints.save(stage, number + 1, module, optimizers)
                saved_at = time.monotonic()
            self.progress.advance()
        module.zero_grad()
        module.eval()

    def _stop_diverged(self, stage: str, number: int, loss: Tensor) -> None:
        raise InputError(
            f"The loss became {'NaN' if loss.isnan() else 'infinite'} at step {number + 1:,} of the {stage}, so "
            "training stopped and no model was written. Lower learning_rate in a --recipe file, and start "
            "over with --overwrite."
        )


def _start_training(module: nn.Module, recipe: Recipe) -> None:
    module.train()
    for part in module.modules():
        if recipe.freeze_norm and isinstance(part, nn.modules.batchnorm._BatchNorm):
            part.eval()
