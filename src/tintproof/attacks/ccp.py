"""The paper's attack, in its two schemes."""

import math
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from tintproof.attacks.base import Attack, Randomness
from tintproof.color.ccp import mix_floats
from tintproof.errors import InputError
from tintproof.runtime.randomness import Draws


@dataclass(frozen=True)
class CCPVariable(Attack):
    """Channels remixed at random, anew for each image."""

    name = "ccp-variable"
    kind = "extreme"
    randomness: ClassVar[Randomness] = "per-image"

    scale: float = 2.0
    bias: float = 0.0
    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, (self.scale, self.bias, self.low, self.high))):
            raise InputError("scale, bias, low and high must be finite numbers")
        if self.scale <= 0:
            raise InputError(f"scale must be above 0, not {self.scale:g}")
        if abs(self.bias) >= 255:
            raise InputError(f"bias is in levels, between -255 and 255, not {self.bias:g}")
        if self.low > self.high:
            raise InputError(f"low ({self.low:g}) must not be above high ({self.high:g})")

    def draw(self, draws: Draws) -> Tensor:
        return self.low + (self.high - self.low) * draws.uniform(3, 3)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return mix_floats(images, parameters.reshape(-1, 3, 3), self.scale, self.bias)


@dataclass(frozen=True)
class CCPFixed(CCPVariable):
    """Channels remixed at random, alike for all images."""

    name = "ccp-fixed"
    randomness = "shared"

    def draw(self, draws: Draws) -> Tensor:
        return super().draw(draws.shared())
