"""A tone curve for each channel: fitting it to quantiles, applying it, and writing it as a lookup table."""

import itertools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

KNOTS = 33  # The usual size of a .cube file. Curves are `(3, KNOTS)`, over evenly spaced levels in 0..1.
CUBE_SIGNATURE = b"# Written by tintproof calibrate."

_FLARE = 0.02  # Added before a logarithm, so that noise in the blacks does not pass for a color.
# Penalties on how the gain bends and slopes over the levels. Without them, a curve follows what the photos show.
_STIFFNESS, _FLATNESS = 3.0, 0.1

Quantiles = NDArray[np.float64]  # `(3, count)` in 0..1.


def identity_curves() -> Tensor:
    return torch.linspace(0, 1, KNOTS).expand(3, -1)


def fit_curves(source: Quantiles, target: Quantiles) -> Tensor:
    """Smooth curves that take the source's quantiles near the target's. Swapping the two gives their inverse."""
    grid, basis = np.linspace(np.log(_FLARE), np.log(1 + _FLARE), KNOTS), np.eye(KNOTS)
    bends, slopes = np.diff(basis, 2, axis=0), np.diff(basis, 1, axis=0)
    penalty = _STIFFNESS * bends.T @ bends + _FLATNESS * slopes.T @ slopes
    curves = []
    for before, after in zip(np.log(source + _FLARE), np.log(target + _FLARE), strict=True):
        # The logarithm of the gain, as a function of the level halfway between the two.
        design = np.stack([np.interp((before + after) / 2, grid, knot) for knot in basis], 1)
        gains = np.linalg.solve(design.T @ design + penalty, design.T @ (after - before))
        # Beyond the grid, the gain stays as it is.
        levels, gains = np.r_[grid[0] - 5, grid, grid[-1] + 5], np.r_[gains[0], gains, gains[-1]]
        inputs, outputs = (np.maximum.accumulate(np.exp(levels + side * gains / 2) - _FLARE) for side in (-1, 1))
        curves.append(np.interp(np.linspace(0, 1, KNOTS), inputs, outputs))
    return torch.tensor(np.array(curves)).float().clamp(0, 1)


def curved(images: Tensor, curves: Tensor) -> Tensor:
    """Images `(N, 3, H, W)` in 0..1 under one set of curves, or under one for each image."""
    places = images.clamp(0, 1).flatten(2) * (KNOTS - 1)
    below = places.long().clamp(max=KNOTS - 2)
    curves = curves.to(images).expand(len(images), 3, KNOTS)
    return curves.gather(2, below).lerp(curves.gather(2, below + 1), places - below).view(images.shape)


def as_cube(curves: Tensor) -> bytes:
    """A 3D table in Adobe's Cube format, in which red changes fastest."""
    reds, greens, blues = ([f"{value:.6f}" for value in curve] for curve in curves.tolist())
    lines = (f"{red} {green} {blue}\n" for blue, green, red in itertools.product(blues, greens, reds))
    return CUBE_SIGNATURE + f"\nLUT_3D_SIZE {KNOTS}\n{''.join(lines)}".encode()
