"""The CCP defense as a kornia augmentation, on float batches in 0..1. Put it before `K.Normalize`."""

from typing import Any

import kornia.augmentation as K
import torch
from torch import Tensor

import tintproof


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
