"""Random numbers that depend only on (seed, purpose, trial, image id).

Nothing here has state, so batch size, workers, order and resuming cannot change a draw.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Words = NDArray[np.uint64]

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Draws:
    """One random stream for each image of a batch.

    Every call reads the streams from their start. Use `fork` for a second, independent quantity.
    """

    _trials: Words
    _images: Words

    @classmethod
    def keyed(cls, seed: int, purpose: str, trial: ArrayLike, ids: Sequence[str]) -> "Draws":
        """`trial` is the trial or epoch: one number, or one for each image."""
        trials = np.broadcast_to(np.asarray(trial, dtype=np.uint64), len(ids))
        images = np.fromiter(map(_hash, ids), np.uint64, len(ids))
        return cls(_scramble(_hash(f"{seed}/{purpose}") + trials * _GOLDEN_GAMMA), images)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, rows: NDArray[np.intp] | NDArray[np.bool_]) -> "Draws":
        return Draws(self._trials[rows], self._images[rows])

    def fork(self, purpose: str) -> "Draws":
        return Draws(_scramble(self._trials ^ _hash(purpose)), self._images)

    def shared(self) -> "Draws":
        """Streams that ignore the image: all images in a trial draw the same numbers."""
        return Draws(self._trials, np.zeros_like(self._images))

    def keys(self) -> Words:
        """One 64-bit number for each image. Sorting by it shuffles."""
        return _scramble(self._trials ^ self._images)

    def uniform(self, *shape: int) -> Tensor:
        """float32 `(N, *shape)` in [0, 1)."""
        counters = np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * _GOLDEN_GAMMA
        top_bits = _scramble(self.keys()[:, None] + counters) >> np.uint64(40)
        return torch.from_numpy(top_bits.astype(np.float32) / 2**24).reshape(len(self), *shape)

    def integers(self, count: int, *shape: int) -> Tensor:
        """int64 `(N, *shape)` in [0, count)."""
        return (self.uniform(*shape).double() * count).long()


@contextmanager
def seeded_torch(seed: int, purpose: str) -> Iterator[None]:
    """Key torch's own generators, which initializers and dropout use, and restore the caller's afterward."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    has_mps = torch.backends.mps.is_available()
    with torch.random.fork_rng([0], device_type="mps") if has_mps else torch.random.fork_rng(gpus):
        # Hashed, because the CPU generator ignores seed bits above 32.
        key = int(_hash(f"{seed}/{purpose}"))
        torch.default_generator.manual_seed(key)
        if gpus:
            torch.cuda.manual_seed_all(key)
        if has_mps:
            torch.mps.manual_seed(key)
        yield


def _hash(text: str) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()))


def _scramble(words: Words) -> Words:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
