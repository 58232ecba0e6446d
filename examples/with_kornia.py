"""Random light and the CCP defense as kornia augmentations, on float batches in 0..1. Put them before `K.Normalize`."""

from typing import Any

import kornia.augmentation as K
import torch
from torch import Tensor

import tintproof


class RandomLight(K.IntensityAugmentationBase2D):
    def __init__(self, conditions: str = "everyday", p: float = 0.65) -> None:
        super().__init__(p=p)
        self.light = tintproof.RandomLight(conditions)

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> dict[str, Tensor]:
        return {"draws": torch.rand(batch_shape[0], 2)}

    def apply_transform(
        self, input: Tensor, params: dict[str, Tensor], flags: dict[str, Any], transform: Tensor | None = None
    ) -> Tensor:
        return self.light.shift(input, params["draws"])


class RandomCCP(K.IntensityAugmentationBase2D):
    def __init__(self, scale: float = 2, bias: float = 0, p: float = 0.5) -> None:
        super().__init__(p=p)
        self.flags = {"scale": scale, "bias": bias}

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> dict[str, Tensor]:
        return {"weights": torch.rand(batch_shape[0], 3, 3)}

    def apply_transform(
        self, input: Tensor, params: dict[str, Tensor], flags: dict[str, Any], transform: Tensor | None = None
    ) -> Tensor:
        return tintproof.mix(input, params["weights"], flags["scale"], flags["bias"])
