"""Random light and the CCP defense on NumPy batches, for Keras: `model.fit(light_batches(x, y), steps_per_epoch=...)`.

`images` is `(N, H, W, 3)`, uint8 or float in 0..1. Both generators yield shuffled batches forever.
"""

from collections.abc import Iterator

import numpy as np

import tintproof

Batches = Iterator[tuple[np.ndarray, np.ndarray]]


def light_batches(
    images: np.ndarray, labels: np.ndarray, batch_size: int = 128, conditions: str = "everyday", seed: int = 0
) -> Batches:
    light, random = tintproof.RandomLight(conditions), np.random.default_rng(seed)
    for batch, own_labels in _shuffled(images, labels, batch_size, random):
        chosen = random.random(len(batch)) < light.p
        batch[chosen] = light.shift(batch[chosen], random.random((chosen.sum(), 2), np.float32))
        yield batch, own_labels


def ccp_batches(
    images: np.ndarray, labels: np.ndarray, batch_size: int = 128, p: float = 0.5, seed: int = 0
) -> Batches:
    random = np.random.default_rng(seed)
    for batch, own_labels in _shuffled(images, labels, batch_size, random):
        chosen = random.random(len(batch)) < p
        batch[chosen] = tintproof.mix(batch[chosen], random.random((chosen.sum(), 3, 3)))
        yield batch, own_labels


def _shuffled(images: np.ndarray, labels: np.ndarray, batch_size: int, random: np.random.Generator) -> Batches:
    while True:
        order = random.permutation(len(images))
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            yield images[rows], labels[rows]
