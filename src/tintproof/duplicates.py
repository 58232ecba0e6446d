"""Recognizes an image again after it was resized or saved anew, from 18 bytes that hold no picture.

A signature is the signs of the 120 coarsest cosines in the image's brightness, and its mean color.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

if TYPE_CHECKING:
    from torch import Tensor

Signatures = NDArray[np.uint8]

_FREQUENCIES = 11
_SIGN_BYTES = (_FREQUENCIES**2 - 1) // 8
SIGNATURE_BYTES = _SIGN_BYTES + 3

# Below this, in levels, a cosine is absent, and its sign would be rounding's.
_FAINTEST = 1e-3
_LUMA = (0.299, 0.587, 0.114)

# Copies differ in a few signs, and unrelated images in about 60.
_MOST_SIGNS_APART, _MOST_LEVELS_APART = 10, 3
# Copies agree on a random set of signs far more often than others do, and so are neighbors when sorted by it.
_SORTINGS, _SIGNS_PER_SORTING, _NEIGHBORS = 32, 18, 3


def signatures_of(pixels: "Tensor") -> Signatures:
    """From uint8 `(N, 3, H, W)` to `(N, SIGNATURE_BYTES)`."""
    levels = pixels.cpu().double()
    down, across = (levels.new_tensor(_cosines(side)) for side in pixels.shape[-2:])
    spectra = (down @ (levels @ across.T)).flatten(2)
    brightness = levels.new_tensor(_LUMA) @ spectra[..., 1:]
    signs = np.packbits((brightness > _FAINTEST).numpy(), axis=1)
    return np.hstack([signs, spectra[..., 0].round().byte().numpy()])


def _cosines(side: int) -> NDArray[np.float64]:
    centers = (np.arange(side) + 0.5) / side
    return np.asarray(np.cos(np.pi * np.arange(_FREQUENCIES)[:, None] * centers) / side)


def duplicate_sets(signatures: Signatures) -> NDArray[np.int64]:
    """A number for each image, which it shares with its copies. It takes time n log n."""
    distinct, places = np.unique(signatures, axis=0, return_inverse=True)
    colors = distinct[:, _SIGN_BYTES:].astype(np.int64)
    random, links = np.random.default_rng(0), [np.empty((2, 0), np.int64)]
    signs = np.unpackbits(distinct[:, :_SIGN_BYTES], axis=1)
    for _ in range(_SORTINGS):
        chosen = random.choice(signs.shape[1], _SIGNS_PER_SORTING, replace=False)
        order = np.lexsort((colors.sum(1), *np.packbits(signs[:, chosen], axis=1).T))
        for gap in range(1, _NEIGHBORS + 1):
            pairs = np.stack([order[:-gap], order[gap:]])
            pairs = pairs[:, np.abs(colors[pairs[0]] - colors[pairs[1]]).max(1, initial=0) <= _MOST_LEVELS_APART]
            pairs = pairs[:, signs[pairs[0]].any(1)]  # A blank image is all color, and only the very same is a copy.
            apart = np.bitwise_count(distinct[pairs[0], :_SIGN_BYTES] ^ distinct[pairs[1], :_SIGN_BYTES]).sum(1)
            links.append(pairs[:, apart <= _MOST_SIGNS_APART])
    return _linked_sets(np.hstack(links), len(distinct))[places.ravel()]


def among(signatures: Signatures, others: Signatures) -> NDArray[np.bool_]:
    """Whether each image has a copy among the others."""
    sets = duplicate_sets(np.vstack([signatures, others]))
    return np.isin(sets[: len(signatures)], sets[len(signatures) :])


def with_groups(copies: NDArray[np.int64], groups: Sequence[str | None]) -> NDArray[np.int64]:
    """A number for each image, which it shares with its copies and its group. An empty group is none."""
    names, numbers = np.unique([group or "" for group in groups], return_inverse=True)
    own = len(names) + np.arange(len(numbers))
    return joined_sets(copies, np.where(names[numbers] == "", own, numbers))


def joined_sets(first: NDArray[np.int64], second: NDArray[np.int64]) -> NDArray[np.int64]:
    """A number for each item, shared by all that a number in `first` or in `second` connects."""
    offset = first.max() + 1
    return _linked_sets(np.stack([first, offset + second]), offset + second.max() + 1)[first]


def _linked_sets(links: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """A number for each of `count` items, shared by all that the pairs `(2, K)` connect."""
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def from_bytes(packed: bytes) -> Signatures:
    return np.frombuffer(packed, np.uint8).reshape(-1, SIGNATURE_BYTES)
