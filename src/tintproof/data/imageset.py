"""A list of images and their labels. It holds no pixels."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from tintproof.data.decoding import read_file
from tintproof.errors import InputError, require_at_least, some
from tintproof.runtime.randomness import Draws

Encoded = Path | bytes | Image.Image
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
    unreadable: Mapping[str, str] = field(default_factory=dict)  # The ids that were left out, and what ails each.

    @classmethod
    def of(
        cls,
        source: object,
        split: str | None,
        names: Sequence[str],
        reader: Reader,
        passed_over: Mapping[str, int] | None = None,
    ) -> "ImageSet":
        """Every row of a source, without labels so far."""
        ids = list(map(_as_text, names))
        return cls(_as_text(str(source)), split, ids, None, (), np.arange(len(ids)), reader, dict(passed_over or {}))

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

    def keeping(self, kept: Sequence[bool], why_not: str) -> "ImageSet":
        """Leave the other images out, and count them."""
        if all(kept):
            return self
        left_out = self.passed_over.get(why_not, 0) + len(self) - sum(kept)
        return replace(self.take(np.flatnonzero(kept)), passed_over={**self.passed_over, why_not: left_out})

    def named(self, source: object) -> "ImageSet":
        return replace(self, source=_as_text(str(source)))

    def with_labels(self, names: Sequence[str | None], classes: Sequence[str] | None = None) -> "ImageSet":
        """Give each image a class by name. Those without one are passed over, unless none has one."""
        if not (present := {name for name in names if name is not None}):
            return self
        classes = classes or sorted(present)
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
        labels = np.array([numbers.get(name, -1) for name in names], np.int64)
        labeled = replace(self, labels=labels, class_names=list(map(_as_text, classes)))
        return labeled.keeping([name is not None for name in names], "no label")

    def with_numbered_labels(self, values: Sequence[object], classes: Sequence[str] | None) -> "ImageSet":
        """Labels that index `classes`, or are their own names if there are none. -1 and None stand for no label."""
        known = set(values) - {None, -1}
        if classes is None or all(isinstance(value, str) for value in known):
            return self.with_labels([str(value) if value in known else None for value in values])
        if strays := sorted(known - set(range(len(classes))), key=str):
            raise InputError(
                f"{self.source} names {len(classes)} classes but has the labels {some(strays)}. "
                "Mend them, or pass --no-labels."
            )
        names: dict[object, str] = dict(enumerate(classes))
        return self.with_labels([names.get(value) for value in values], classes)

    def without_labels(self) -> "ImageSet":
        return replace(self, labels=None, class_names=())

    def digests(self) -> Iterator[bytes]:
        """The SHA-256 of each image's file, or of its pixels if it has none."""
        for image in self.encoded():
            if isinstance(image, Image.Image):
                image = f"{image.size}".encode() + image.tobytes()
            yield hashlib.sha256(read_file(image) if isinstance(image, Path) else image).digest()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every id, label and file, which does not depend on where the data lies."""
        return self.fingerprint_from(self.digests())

    def fingerprint_from(self, digests: Iterable[bytes]) -> str:
        total = hashlib.sha256()
        for position, digest in enumerate(digests):
            label = "" if self.labels is None else self.class_names[self.labels[position]]
            total.update(f"{self.ids[position]}\0{label}\0".encode() + digest)
        return total.hexdigest()

    def _shuffled(self, seed: int, purpose: str) -> Indices:
        return np.argsort(Draws.keyed(seed, purpose, 0, self.ids).keys())


def rows_within(rows: Indices, start: int, count: int) -> Indices:
    """The sorted `rows` that fall in a stretch, counted from its start."""
    first, last = np.searchsorted(rows, [start, start + count])
    return rows[first:last] - start


def _as_text(name: str) -> str:
    """Names go into JSON and parquet, which hold only valid text. A file's name need not be."""
    return os.fsencode(name).decode(errors="backslashreplace")
