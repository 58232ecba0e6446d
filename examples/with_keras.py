"""The CCP defense on NumPy batches, as a generator for Keras: `model.fit(ccp_batches(x, y), steps_per_epoch=...)`."""

from collections.abc import Iterator

import numpy as np

import tintproof


def ccp_batches(
    images: np.ndarray, labels: np.ndarray, batch_size: int = 128, p: float = 0.5, seed: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield shuffled batches forever. `images` is `(N, H, W, 3)`, uint8 or float in 0..1."""
    random = np.random.default_rng(seed)
    while True:
        order = random.permutation(len(images))
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            batch, chosen = images[rows], random.random(len(rows)) < p
            batch[chosen] = tintproof.mix(batch[chosen], random.random((chosen.sum(), 3, 3)))
            yield batch, labels[rows]
