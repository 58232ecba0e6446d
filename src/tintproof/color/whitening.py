"""An image's colors with their own mean and covariance taken out.

Any invertible color matrix changes whitened colors by a rotation or reflection only, so a network that
looks at them sees faint chroma as clearly as strong chroma.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# An orthonormal basis of RGB: brightness, red against blue, and green against both.
_AXES = torch.tensor([[1.0, 1.0, 1.0], [1.0, 0.0, -1.0], [1.0, -2.0, 1.0]])
OPPONENT = _AXES / _AXES.norm(dim=1, keepdim=True)

# About one 8-bit level, squared. It keeps gray and blank images finite, and caps the gain on rounding noise.
_RIDGE = 1e-5


class Whitening(NamedTuple):
    """`white = inverse @ (colors - mean)`, and `factor` undoes `inverse`."""

    mean: Tensor
    factor: Tensor
    inverse: Tensor


def fit_whitening(colors: Tensor) -> Whitening:
    """Whiten colors `(N, 3, pixels)` by Cholesky's method, spelled out because ONNX has no operator for it."""
    mean = colors.mean(2, keepdim=True)
    centered = colors - mean
    covariance = centered @ centered.mT / colors.shape[2]

    def root(variance: Tensor) -> Tensor:
        return (variance.clamp(min=0) + _RIDGE).sqrt()

    # factor = [[a, 0, 0], [b, c, 0], [d, e, f]]
    a = root(covariance[:, 0, 0])
    b, d = covariance[:, 1, 0] / a, covariance[:, 2, 0] / a
    c = root(covariance[:, 1, 1] - b * b)
    e = (covariance[:, 2, 1] - b * d) / c
    f = root(covariance[:, 2, 2] - d * d - e * e)
    factor = _lower_triangle(a, b, c, d, e, f)
    inverse = _lower_triangle(1 / a, -b / (a * c), 1 / c, (b * e - c * d) / (a * c * f), -e / (c * f), 1 / f)
    return Whitening(mean, factor, inverse)


def _lower_triangle(a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor, f: Tensor) -> Tensor:
    zero = torch.zeros_like(a)
    return torch.stack([a, zero, zero, b, c, zero, d, e, f], 1).reshape(-1, 3, 3)
