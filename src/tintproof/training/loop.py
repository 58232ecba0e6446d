"""The training loop and its optimizers. Each step is a function of its number, which makes resuming exact."""

import inspect
import math
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam, AdamW, Optimizer

from tintproof.batch import Batch
from tintproof.data.batches import PixelCache
from tintproof.data.imageset import ImageSet, Indices
from tintproof.errors import InputError
from tintproof.runtime.devices import MicroBatches
from tintproof.runtime.progress import Progress
from tintproof.runtime.randomness import Draws, seeded_torch
from tintproof.runtime.ranks import Ranks, in_touch
from tintproof.training.checkpoint import Checkpoints
from tintproof.training.recipe import Recipe

SECONDS_BETWEEN_CHECKPOINTS = 30

_FEWEST_FOR_BATCH_NORM = 2

SHIELD = "shield"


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


class Objective(nn.Module):
    """A step's loss as a forward pass through the trained module, which is what DistributedDataParallel wraps."""

    def __init__(self, trained: nn.Module, loss_at: Callable[[Step], Tensor]) -> None:
        super().__init__()
        self.trained, self.loss_at = trained, loss_at

    def forward(self, step: Callable[[], Step]) -> Tensor:
        return self.loss_at(step())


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

    def portion(self, images: ImageSet) -> ImageSet:
        """The images that this rank decodes and trains on. Together the ranks make up each batch."""
        if len(images) < _FEWEST_FOR_BATCH_NORM * self.ranks.count:
            raise InputError(
                f"{images.source} has too few images for {self.ranks.count} ranks. Give each at least two."
            )
        return images.take(range(self.ranks.index, len(images), self.ranks.count))

    def fit(self, stage: str, objective: Objective, images: PixelCache, recipe: Recipe) -> None:
        """Train in place, in whatever mode the module is in, from where the stage's checkpoint left off."""
        module, copies = objective.trained, 2 if recipe.color_draws == "fixed-copy" else 1
        samples = self.ranks.gather(len(images) * copies)
        per_epoch = min(math.ceil(sum(samples) / recipe.batch_size), min(samples) // _FEWEST_FOR_BATCH_NORM)
        steps = recipe.steps(per_epoch)

        @lru_cache(maxsize=1)
        def batches(epoch: int) -> list[Indices]:
            keys = [Draws.keyed(self.seed, f"order/{copy}", epoch, images.ids).keys() for copy in range(copies)]
            return np.array_split(np.argsort(np.concatenate(keys), kind="stable"), per_epoch)

        def step_on(number: int, samples: Indices) -> Step:
            is_copy, rows = np.divmod(samples, len(images))
            return Step(images[rows].to(self.device), self.seed, number // per_epoch, number / steps, is_copy)

        optimizers, micro_batches = _build_optimizers(module, recipe), MicroBatches(len(batches(0)[0]))
        self._follow_leader(module)
        done, saved_at = self.checkpoints.restore(stage, module, optimizers), time.monotonic()
        if 0 < done < steps:
            self.progress.note(f"Resuming the {stage} from step {done:,} of {steps:,}.")
        self.progress.start(f"Training the {stage}", steps, done)
        forward = self._across_ranks(objective)

        for number in range(done, steps):
            with seeded_torch(self.seed + self.ranks.index, f"{stage}/{number}"), in_touch(self.ranks):
                batch = batches(number // per_epoch)[number % per_epoch]
                loss = _backward(forward, partial(step_on, number), batch, micro_batches)
            if not math.isfinite(total := self.ranks.total(float(loss))):
                _stop_diverged(stage, number, total)
            if recipe.clip_norm:
                nn.utils.clip_grad_norm_(module.parameters(), recipe.clip_norm)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * recipe.rate_factor(number, steps)
                optimizer.step()
            if number + 1 == steps or time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS:
                if not all(parameter.isfinite().all() for parameter in module.parameters()):
                    _stop_diverged(stage, number, math.nan)
                self.checkpoints.save(stage, number + 1, module, optimizers)
                saved_at = time.monotonic()
            self.progress.advance()
        module.zero_grad()
        self._follow_leader(module.eval())

    def _across_ranks(self, objective: Objective) -> nn.Module:
        if self.ranks.count == 1:
            return objective
        # Batch norm works within a rank. A network may have heads that its answer does not use.
        has_the_newer_name = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if has_the_newer_name else "broadcast_buffers": False}
        with in_touch(self.ranks):
            return DistributedDataParallel(objective, find_unused_parameters=True, **options)

    def _follow_leader(self, module: nn.Module) -> None:
        """Ranks differ in what they take from their own images, such as batch norm's statistics."""
        if self.ranks.count > 1:
            weights = self.ranks.from_leader(lambda: {key: value.cpu() for key, value in module.state_dict().items()})
            module.load_state_dict(weights)


def _backward(
    objective: nn.Module, step_on: Callable[[Indices], Step], batch: Indices, micro_batches: MicroBatches
) -> Tensor:
    """Leave the batch's gradient in the module, adding it up over parts if memory is short, and return the loss."""
    while True:
        count = min(math.ceil(len(batch) / micro_batches.size), len(batch) // _FEWEST_FOR_BATCH_NORM)
        parts = np.array_split(batch, count)
        objective.zero_grad()
        try:
            losses = []
            for part in parts:
                # The ranks exchange gradients once, with the last part.
                waits = isinstance(objective, DistributedDataParallel) and part is not parts[-1]
                with objective.no_sync() if waits else nullcontext():  # type: ignore[operator]
                    loss = objective(partial(step_on, part)) * (len(part) / len(batch))
                    loss.backward()
                losses.append(loss.detach())
            return torch.stack(losses).sum()
        except RuntimeError as error:
            micro_batches.halve(len(parts[0]), error, _FEWEST_FOR_BATCH_NORM)


def _stop_diverged(stage: str, number: int, loss: float) -> None:
    raise InputError(
        f"The loss became {'NaN' if math.isnan(loss) else 'infinite'} at step {number + 1:,} of the {stage}, so "
        "training stopped and no model was written. Lower learning_rate in a --recipe file, and start "
        "over with --overwrite."
    )


def _build_optimizers(module: nn.Module, recipe: Recipe) -> list[Optimizer]:
    """Each parameter group keeps its peak rate under `peak_lr`, for the schedule to scale.

    With a `shield_rate`, the module's child named SHIELD trains at that.
    """
    shield = dict.fromkeys(module.get_submodule(SHIELD).parameters()) if recipe.shield_rate else {}
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad and parameter not in shield]
    filters = {parameter: None for parameter in trained if parameter.ndim == 4 and recipe.filter_rate}
    others = [parameter for parameter in trained if parameter not in filters]
    groups = [
        {"params": [parameter for parameter in others if parameter.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [parameter for parameter in others if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    can_fuse = all(parameter.device.type in ("cpu", "cuda") for parameter in others)
    optimizers: list[Optimizer]
    match recipe.optimizer:
        case "sgd":
            optimizers = [SGD(groups, recipe.learning_rate, recipe.momentum, nesterov=True)]
        case "adam":
            optimizers = [Adam(groups, recipe.learning_rate)]
        case "adamw":
            optimizers = [AdamW(groups, recipe.learning_rate, betas=(0.9, 0.99), fused=can_fuse)]
    if filters:
        optimizers.append(Muon(filters, recipe.filter_rate, recipe.momentum))
    if shield:
        optimizers.append(Adam(list(shield), recipe.shield_rate, betas=(0.9, 0.99)))
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
    return optimizers


class Muon(Optimizer):
    """Orthogonalized momentum (Jordan et al., 2024) for convolution filters.

    A step is about `lr` times the filter bank's norm, and that norm is kept, so one rate suits every layer.
    torch's own Muon takes only matrices, and computes in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, filters: Iterable[Tensor], lr: float, momentum: float) -> None:
        super().__init__(list(filters), {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for filters in group["params"]:
                if filters.grad is None:
                    continue
                velocity = self.state[filters].setdefault("velocity", torch.zeros_like(filters))
                velocity.mul_(group["momentum"]).add_(filters.grad)
                direction = orthogonalize((filters.grad + group["momentum"] * velocity).flatten(1))
                norm = filters.norm()
                filters.sub_(direction.view(filters.shape) * (group["lr"] * norm / len(filters) ** 0.5))
                filters.mul_(norm / filters.norm().clamp(min=1e-12))


def orthogonalize(matrix: Tensor) -> Tensor:
    """Push the singular values toward 1 with three Newton-Schulz steps, which is exact enough to train."""
    tall = matrix.shape[0] > matrix.shape[1]
    wide: Tensor = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    for _ in range(3):
        gram = wide @ wide.T
        wide = 3.4445 * wide + (-4.7750 * gram + 2.0315 * gram @ gram) @ wide
    return (wide.T if tall else wide).contiguous()
