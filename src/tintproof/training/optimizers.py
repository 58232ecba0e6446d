"""The optimizers that a recipe can ask for."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from tintproof.training.recipe import Recipe

SHIELD = "shield"


def build_optimizers(module: nn.Module, recipe: Recipe) -> list[Optimizer]:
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
