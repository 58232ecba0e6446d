"""What each way of loading a model returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from tintproof.models.outputs import Outputs
from tintproof.models.shield import Shield


@dataclass(frozen=True)
class Found:
    """A network, and as much as its source says about it."""

    network: nn.Module
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    classes: Sequence[str] | None = None
    outputs: Outputs | None = None
    shield: Shield | None = None
