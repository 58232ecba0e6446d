"""An attack of your own: CCP as two of its authors' notebooks compute it, in uint8, where bright values wrap to dark.

python examples/wrap_around.py cifar_resnet56 CIFAR10 WEIGHTS
"""

import sys
from dataclasses import dataclass

import torch
from torch import Tensor

import tintproof


@dataclass(frozen=True)
class WrappingCCP(tintproof.Attack):
    """CCP with an 8-bit overflow in place of clipping."""

    name, kind, randomness = "wrapping-ccp", "extreme", "per-image"

    scale: int = 2

    def draw(self, draws: tintproof.Draws) -> Tensor:
        return draws.uniform(3, 3)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        mixed = torch.einsum("nij,njhw->nihw", parameters.reshape(-1, 3, 3), images * 255) / 3
        return mixed.floor() * self.scale % 256 / 255


if __name__ == "__main__":
    model, data, *weights = sys.argv[1:]
    report = tintproof.audit(tintproof.load_model(model, *weights), data, attacks=["ccp-variable", WrappingCCP()])
    for key, result in report.attacks.items():
        print(
            f"{key}: {result.accuracy:.1%} ({result.ci95[0]:.1%} to {result.ci95[1]:.1%}) on {result.images:,} images"
        )
