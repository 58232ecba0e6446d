"""The network that `train` starts from."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from tintproof.data.imageset import ImageSet
from tintproof.data.labels import LabelRules
from tintproof.errors import InputError
from tintproof.models.architectures import build_network
from tintproof.models.classes import spellings
from tintproof.models.timm_models import download_timm


def starting_network(architecture: str, images: ImageSet, pretrained: bool) -> nn.Module:
    """Random weights, or timm's published ones under a head for the data's classes."""
    classes = images.present_classes
    if not pretrained:
        return build_network(architecture, num_classes=len(classes))
    found = download_timm(architecture)
    network: Any = found.network
    published = network.get_classifier()
    network.reset_classifier(len(classes))
    with suppress(InputError):  # Unless the published head knows every class, a fresh one is right.
        rows = LabelRules().match(images, [spellings(name) for name in found.classes or ()], 0)
        _copy_rows(published, network.get_classifier(), [rows[name] for name in classes])
    started: nn.Module = network
    return started


@torch.no_grad()
def _copy_rows(source: nn.Module, head: nn.Module, rows: Sequence[int]) -> None:
    if isinstance(source, nn.Module) and isinstance(head, nn.Module):  # A distilled network has a pair of heads.
        for old, new in zip(source.parameters(), head.parameters(), strict=True):
            new.copy_(old[list(rows)])
