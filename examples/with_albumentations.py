"""Random light and the CCP defense as albumentations transforms. Put them before `A.Normalize`."""

from typing import Any

import albumentations as A
import numpy as np

import tintproof


class RandomLight(A.ImageOnlyTransform):
    def __init__(self, conditions: str = "everyday", p: float = 0.65) -> None:
        super().__init__(p=p)
        self.conditions, self.light = conditions, tintproof.RandomLight(conditions)

    def get_params(self) -> dict[str, Any]:
        return {"draws": self.random_generator.random(2, np.float32)}

    def apply(self, img: np.ndarray, draws: np.ndarray, **params: Any) -> np.ndarray:
        return self.light.shift(img, draws)


class RandomCCP(A.ImageOnlyTransform):
    def __init__(self, scale: float = 2, bias: float = 0, p: float = 0.5) -> None:
        super().__init__(p=p)
        self.scale, self.bias = scale, bias

    def get_params(self) -> dict[str, Any]:
        return {"weights": self.random_generator.random((3, 3))}

    def apply(self, img: np.ndarray, weights: np.ndarray, **params: Any) -> np.ndarray:
        return tintproof.mix(img, weights, self.scale, self.bias)
