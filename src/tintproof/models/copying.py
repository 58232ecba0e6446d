"""Copies of users' networks, which may be pruned, reparametrized or wrapped for several GPUs."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune

Module = TypeVar("Module", bound=nn.Module)


def unwrapped(network: Any) -> nn.Module:
    """Without DataParallel or torch.compile, which tie a network to certain devices and shapes."""
    while isinstance(network, nn.DataParallel | DistributedDataParallel) or hasattr(network, "_orig_mod"):
        network = getattr(network, "_orig_mod", None) or network.module
    inner: nn.Module = network
    return inner


def copied(module: Module) -> Module:
    # Pruning and weight_norm keep a computed weight, which deepcopy refuses. Each forward pass computes it anew.
    attributes = (value for part in module.modules() for value in vars(part).values())
    computed = {
        id(value): value.detach().clone() for value in attributes if isinstance(value, Tensor) and value.grad_fn
    }
    duplicate = copy.deepcopy(module, computed)
    for name, part in reversed(list(duplicate.named_modules())):
        if name and isinstance(part, nn.DataParallel):
            duplicate.set_submodule(name, part.module)
    return duplicate


def make_pruning_permanent(network: nn.Module) -> None:
    for part in network.modules():
        for name, _ in list(part.named_buffers(recurse=False)):
            if name.endswith("_mask") and hasattr(part, name.removesuffix("mask") + "orig"):
                prune.remove(part, name.removesuffix("_mask"))
