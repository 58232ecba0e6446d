"""A list of images and their labels. It holds no pixels."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tintproof.errors import require_at_least
from tintproof.runtime.randomness import Draws

Encoded = Path | bytes
Indices = NDArray[np.int64]


class Reader(Protocol):
    def __call__(self, rows: Indices) -> Iterator[Encoded]:
        """Yield the encoded images at these rows of the source. Rows come in ascending order."""


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images in a fixed order. `labels` index `class_names`, the data's own names, or are None."""

    source: str
    split: str | None
    ids: Sequence[str]
    labels: Indices | None
    class_names: Sequence[str]
    rows: Indices
    reader: Reader
    passed_over: Mapping[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def __str__(self) -> str:
        split = f", {self.split} split" if self.split else ""
        labeled = "without labels" if self.labels is None else f"in {len(self.present_classes)} classes"
        skipped = "".join(f"; passed over {count:,} ({why})" for why, count in self.passed_over.items())
        return f"{self.source}{split}: {len(self):,} images {labeled}{skipped}"

    @property
    def present_classes(self) -> list[str]:
        return [] if self.labels is None else [self.class_names[label] for label in np.unique(self.labels)]

    def encoded(self) -> Iterator[Encoded]:
        return self.reader(self.rows)

    def take(self, positions: ArrayLike) -> "ImageSet":
        """The images at these positions, with the ids and the order that they had."""
        kept = np.unique(np.asarray(positions, dtype=np.int64))
        labels = None if self.labels is None else self.labels[kept]
        return replace(self, ids=[self.ids[at] for at in kept], labels=labels, rows=self.rows[kept])

    def sample(self, limit: int | None, seed: int) -> "ImageSet":
        """A seeded sample of at most `limit` images. A larger limit keeps a smaller one's images."""
        require_at_least(1, limit=limit)
        if limit is None or limit >= len(self):
            return self
        return self.take(self.sample_order(seed)[:limit])

    def sample_order(self, seed: int) -> Indices:
        """Positions in the order in which samples take them."""
        return self._shuffled(seed, "sample")

    def hold_out(self, count: int, seed: int) -> tuple["ImageSet", "ImageSet"]:
        """Split into the remaining images and `count` held-out ones."""
        order = self._shuffled(seed, "hold-out")
        return self.take(order[count:]), self.take(order[:count])

    def without_labels(self) -> "ImageSet":
        return replace(self, labels=None, class_names=())

    def digests(self) -> Iterator[bytes]:
        """The SHA-256 of each image's file."""
        for image in self.encoded():
            yield hashlib.sha256(image.read_bytes() if isinstance(image, Path) else image).digest()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every id, label and file, which does not depend on where the data lies."""
        total = hashlib.sha256()
        for position, digest in enumerate(self.digests()):
            label = "" if self.labels is None else self.class_names[self.labels[position]]
            total.update(f"{self.ids[position]}\0{label}\0".encode() + digest)
        return total.hexdigest()

    def _shuffled(self, seed: int, purpose: str) -> Indices:
        return np.argsort(Draws.keyed(seed, purpose, 0, self.ids).keys())
