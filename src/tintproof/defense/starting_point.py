"""The network that `train` starts from."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from tintproof.data.labels import match_names
from tintproof.defense.recipe import Recipe
from tintproof.errors import InputError
from tintproof.models.architectures import build_network
from tintproof.models.classes import spellings
from tintproof.models.timm_models import download_timm


def starting_network(architecture: str, classes: Sequence[str], recipe: Recipe) -> nn.Module:
    """Random weights, or timm's published ones under a head for the data's classes."""
    if not recipe.pretrained:
        mirroring = {"mirror": recipe.flip} if architecture == "cifar_quicknet" else {}
        return build_network(architecture, num_classes=len(classes), **mirroring)
    found = download_timm(architecture)
    network: Any = found.network
    published = network.get_classifier()
    network.reset_classifier(len(classes))
    with suppress(InputError):  # Unless the published head knows every class, a fresh one is right.
        rows = match_names({name: name for name in classes}, [spellings(name) for name in found.classes or ()])
        _copy_rows(published, network.get_classifier(), [rows[name] for name in classes])
    started: nn.Module = network
    return started


@torch.no_grad()
def _copy_rows(source: nn.Module, head: nn.Module, rows: Sequence[int]) -> None:
    if isinstance(source, nn.Module) and isinstance(head, nn.Module):  # A distilled network has a pair of heads.
        for old, new in zip(source.parameters(), head.parameters(), strict=True):
            new.copy_(old[list(rows)])
