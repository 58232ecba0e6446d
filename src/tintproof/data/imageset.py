"""A list of images and their labels. It holds no pixels."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from tintproof.color.pictures import UnclearBitDepth, uses_all_16_bits
from tintproof.data.decoding import decode, opened, read_file
from tintproof.errors import InputError, UnreadableImage, require_at_least, some
from tintproof.runtime.randomness import Draws
from tintproof.tasks.base import LabelKind
from tintproof.tasks.detection import COLUMNS

Encoded = Path | bytes | Image.Image
Indices = NDArray[np.int64]
Mask = NDArray[np.uint16]

_NO_LABEL = "no label"

_SAMPLE_FOR_BIT_DEPTH = 64

SEPARATOR = "\x1f"  # ASCII's unit separator, which no name holds.


class Reader(Protocol):
    def __call__(self, rows: Indices) -> Iterator[Encoded]:
        """Yield the encoded images at these rows of the source. Rows come in ascending order."""


class Fingerprint(NamedTuple):
    """Hashes of ids, labels and files, which do not depend on where the data lies."""

    total: str
    of_images: Indices  # Of each one's label and file, in 64 bits.


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images in a fixed order. `labels` index `class_names`, the data's own names, or are None."""

    source: str
    form: str  # How it was read, in a few words.
    split: str | None
    ids: Sequence[str]
    labels: Indices | None
    class_names: Sequence[str]
    rows: Indices
    reader: Reader
    is_16_bit: Callable[[], bool]  # Whether some image of the whole source fills all of its 16 bits.
    # In place of `labels`, rows for each image that end in a class: just that, or a box as `tasks.detection` holds it.
    annotations: Sequence[NDArray[np.float32]] | None = None
    masks: Callable[[Indices], Iterator[Mask]] | None = None  # Or these, by rows, in the model's own class numbers.
    arguments: Sequence[str] = ()  # DATA and its options, if a command line could name it.
    bit_depth: int | None = None
    groups: Sequence[str] | None = None  # Such as each image's patient. An empty one is no group.
    passed_over: Mapping[str, int] = field(default_factory=dict)
    unreadable: Mapping[str, str] = field(default_factory=dict)  # The ids that were left out, and what ails each.
    unlabeled: "ImageSet | None" = None  # Those that were passed over for having no label.

    @classmethod
    def of(
        cls,
        source: object,
        form: str,
        split: str | None,
        names: Sequence[str],
        reader: Reader,
        passed_over: Mapping[str, int] | None = None,
    ) -> "ImageSet":
        """Every row of a source, without labels so far."""
        ids = list(map(_as_text, names))
        return cls(
            source=_as_text(str(source)),
            form=form,
            split=split,
            ids=ids,
            labels=None,
            class_names=(),
            rows=np.arange(len(ids)),
            reader=reader,
            is_16_bit=cache(partial(_any_uses_16_bits, reader, len(ids))),
            passed_over=dict(passed_over or {}),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __str__(self) -> str:
        split = f", {self.split} split" if self.split else ""
        kind = {"sets": "with labels of", "boxes": "with boxes of"}.get(str(self.label_kind), "in")
        labeled = f"{kind} {len(self.present_classes)} classes" if self.label_kind else "without labels"
        labeled = "with a mask each" if self.masks else labeled
        skipped = "".join(f"; passed over {count:,} ({why})" for why, count in self.passed_over.items())
        grouped = f" and {len(set(self.groups) - {''}):,} groups" if self.groups else ""
        return f"{self.source} ({self.form}){split}: {len(self):,} images {labeled}{grouped}{skipped}"

    @property
    def label_kind(self) -> LabelKind | None:
        if self.masks:
            return "masks"
        if self.annotations:
            return "sets" if self.annotations[0].shape[1] == 1 else "boxes"
        return None if self.labels is None else "one class"

    @property
    def present_classes(self) -> list[str]:
        return [self.class_names[label] for label in np.flatnonzero(self.class_sizes).tolist()]

    @property
    def class_sizes(self) -> Indices:
        """How many images have each of `class_names`."""
        labels = np.empty(0, np.int64) if self.labels is None else self.labels
        if self.annotations:
            images = np.arange(len(self)).repeat(list(map(len, self.annotations)))
            pairs = images * len(self.class_names) + np.vstack(self.annotations)[:, -1].astype(np.int64)
            labels = np.unique(pairs) % len(self.class_names)
        return np.bincount(labels, minlength=len(self.class_names))

    def encoded(self) -> Iterator[Encoded]:
        return self.reader(self.rows)

    def folders(self) -> set[Path]:
        """The folders that hold the images, if they are files of their own."""
        if not isinstance(next(self.encoded(), None), Path):
            return set()
        return {file.parent for file in self.encoded() if isinstance(file, Path)}

    def decode(self, encoded: Encoded, name: str) -> Image.Image:
        """A dark 16-bit image is just dark if others of its set are bright."""
        try:
            return decode(encoded, name, self.bit_depth)
        except UnclearBitDepth:
            if not self.is_16_bit():
                raise
            return decode(encoded, name, 16)

    def take(self, positions: ArrayLike) -> "ImageSet":
        """The images at these positions, with the ids and the order that they had."""
        kept = np.unique(np.asarray(positions, dtype=np.int64))
        labels = None if self.labels is None else self.labels[kept]
        groups = self.groups and [self.groups[at] for at in kept]
        annotations = self.annotations and [self.annotations[at] for at in kept]
        ids = [self.ids[at] for at in kept]
        return replace(
            self, ids=ids, labels=labels, annotations=annotations, groups=groups, rows=self.rows[kept], unlabeled=None
        )

    def sample(self, limit: int | None, seed: int) -> "ImageSet":
        """A seeded sample of at most `limit` images. A larger limit keeps a smaller one's images."""
        require_at_least(1, limit=limit)
        if limit is None or limit >= len(self):
            return self
        return self.take(self.sample_order(seed)[:limit])

    def sample_order(self, seed: int) -> Indices:
        """Positions in the order in which samples take them."""
        return np.argsort(Draws.keyed(seed, "sample", 0, self.ids).keys())

    def hold_out(self, count: int, seed: int) -> tuple["ImageSet", "ImageSet"]:
        """Split into the remaining images and about `count` held-out ones. A group stays on one side."""
        units = [group or image_id for group, image_id in zip(self.groups or self.ids, self.ids, strict=True)]
        keys = Draws.keyed(seed, "hold-out", 0, units).keys()
        held = keys <= np.sort(keys)[count - 1]
        return self.take(np.flatnonzero(~held)), self.take(np.flatnonzero(held))

    def keeping(self, kept: Sequence[bool], why_not: str) -> "ImageSet":
        """Leave the other images out, and count them."""
        if all(kept):
            return self
        return self.take(np.flatnonzero(kept)).counting({why_not: len(self) - sum(kept)})

    def counting(self, passed_over: Mapping[str, int]) -> "ImageSet":
        return replace(self, passed_over=dict(Counter(self.passed_over) + Counter(passed_over)))

    def with_groups(self, groups: Sequence[str]) -> "ImageSet":
        return replace(self, groups=groups if any(groups) else None)

    def with_bit_depth(self, bit_depth: int | None) -> "ImageSet":
        return replace(self, bit_depth=bit_depth)

    def named(self, source: object) -> "ImageSet":
        return replace(self, source=_as_text(str(source)))

    def with_labels(self, names: Sequence[str | None], classes: Sequence[str] | None = None) -> "ImageSet":
        """Give each image a class by name. Those without one are passed over, unless none has one."""
        if not (present := {name for name in names if name is not None}):
            return self
        if any(SEPARATOR in name for name in present):
            return self._with_joined_labels(names, classes or ())
        classes = classes or sorted(present)
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
        labels = np.array([numbers.get(name, -1) for name in names], np.int64)
        labeled = replace(self, labels=labels, class_names=list(map(_as_text, classes)))
        kept = labeled.keeping([name is not None for name in names], _NO_LABEL)
        return replace(kept, unlabeled=self.take(np.flatnonzero(labels < 0))) if len(kept) < len(self) else kept

    def with_label_sets(self, delimiter: str = SEPARATOR) -> "ImageSet":
        """Read each image's one class as a list of them."""
        assert self.labels is not None
        names = [name.replace(delimiter, SEPARATOR) for name in self.class_names]
        return self._with_the_unlabeled([names[label] for label in self.labels], names)

    def _with_the_unlabeled(self, labels: Sequence[str], classes: Sequence[str]) -> "ImageSet":
        """Among sets of labels, the images that were passed over for having none count too."""
        if (others := self.unlabeled) is None:
            return self._with_joined_labels(labels, classes)
        rows = np.concatenate([self.rows, others.rows])
        order = np.argsort(rows).tolist()

        def merged(ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
            both = [*ours, *theirs]
            return [both[at] for at in order]

        whole = replace(
            self,
            ids=merged(self.ids, others.ids),
            rows=rows[order],
            groups=merged(self.groups, others.groups) if self.groups and others.groups else None,
            passed_over={why: count for why, count in self.passed_over.items() if why != _NO_LABEL},
            unlabeled=None,
        )
        return whole._with_joined_labels(merged(labels, [""] * len(others)), classes)

    def with_boxes(self, boxes: Sequence[ArrayLike], classes: Sequence[str]) -> "ImageSet":
        annotations = [np.asarray(each, np.float32).reshape(-1, COLUMNS) for each in boxes]
        return replace(self, annotations=annotations, class_names=list(map(_as_text, _told_apart(classes))))

    def _with_joined_labels(self, names: Sequence[str | None], classes: Sequence[str]) -> "ImageSet":
        """Among sets of labels, having none is a label too."""
        every = sorted({part for name in {*filter(None, names), *classes} for part in parts_of(name)})
        numbers = {name: number for number, name in enumerate(every)}
        sets = [np.array([numbers[part] for part in parts_of(name or "")], np.float32).reshape(-1, 1) for name in names]
        return replace(self, labels=None, annotations=sets, class_names=list(map(_as_text, every)))

    def with_numbered_labels(self, values: Sequence[object], classes: Sequence[str] | None) -> "ImageSet":
        """Labels that index `classes`, or else are their own names. None is no label, nor is -1 except beside 1."""
        known = set(values) - {None}
        known -= set() if classes is None and known == {-1, 1} else {-1}
        if classes is None or all(isinstance(value, str) for value in known):
            return self.with_labels([str(value) if value in known else None for value in values])
        if strays := sorted(known - set(range(len(classes))), key=str):
            raise InputError(
                f"{self.source} names {len(classes)} classes but has the labels {some(strays)}. "
                "Mend them, or pass --no-labels."
            )
        classes = _told_apart(classes)
        names: dict[object, str] = dict(enumerate(classes))
        return self.with_labels([names.get(value) for value in values], classes)

    def without_labels(self) -> "ImageSet":
        return replace(self, labels=None, annotations=None, masks=None, class_names=(), unlabeled=None)

    def digests(self) -> Iterator[bytes]:
        """The SHA-256 of each image's file, or of its pixels if it has none, and of its mask."""
        masks = self.masks(self.rows) if self.masks else None
        for image in self.encoded():
            if isinstance(image, Image.Image):
                image = f"{image.size}".encode() + image.tobytes()
            digest = hashlib.sha256(read_file(image) if isinstance(image, Path) else image)
            digest.update(next(masks).tobytes() if masks else b"")
            yield digest.digest()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every id, label and file, which does not depend on where the data lies."""
        return self.fingerprint_from(self.digests()).total

    def fingerprint_from(self, digests: Iterable[bytes]) -> Fingerprint:
        total, short = hashlib.sha256(), bytearray()
        for position, digest in enumerate(digests):
            label = "" if self.labels is None else self.class_names[self.labels[position]]
            if self.annotations:
                label = repr(
                    [(*row[:-1], self.class_names[int(row[-1])]) for row in self.annotations[position].tolist()]
                )
            total.update(f"{self.ids[position]}\0{label}\0".encode() + digest)
            short += hashlib.sha256(label.encode() + digest).digest()[:8]
        return Fingerprint(total.hexdigest(), np.frombuffer(short, "<i8"))


def rows_within(rows: Indices, start: int, count: int) -> Indices:
    """The sorted `rows` that fall in a stretch, counted from its start."""
    first, last = np.searchsorted(rows, [start, start + count])
    return rows[first:last] - start


def _any_uses_16_bits(reader: Reader, count: int) -> bool:
    for encoded in reader(np.unique(np.linspace(0, count - 1, _SAMPLE_FOR_BIT_DEPTH, dtype=np.int64))):
        with suppress(UnreadableImage), opened(encoded, "") as picture:
            if uses_all_16_bits(picture):
                return True
    return False


def _told_apart(classes: Sequence[str]) -> list[str]:
    """Two classes may share a name, as ImageNet's cranes do. The second becomes `crane2`, as on the hub."""
    seen: Counter[str] = Counter()
    names = []
    for name in classes:
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}{seen[name]}")
    return names


def _as_text(name: str) -> str:
    """Names go into JSON and parquet, which hold only valid text. A stray byte becomes `%E9`, never a backslash."""
    text = os.fsencode(name).decode(errors="surrogateescape")
    return text if text.isascii() else re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:02X}", text)


def joined(labels: Iterable[object]) -> str:
    return SEPARATOR.join(map(str, labels))


def parts_of(text: str, delimiter: str = SEPARATOR) -> list[str]:
    return sorted({part.strip() for part in text.split(delimiter)} - {""})


def evident_delimiter(cells: Collection[str]) -> str | None:
    """One whose parts recur elsewhere. Names hold commas and spaces too, so those parts must also stand alone."""
    for delimiter in ";|, ":
        lists = [parts for cell in cells if len(parts := parts_of(cell, delimiter)) > 1]
        uses = Counter(part for parts in lists for part in parts)
        recurring = [part for part in uses if uses[part] + (part in cells) > 1]
        are_names = delimiter in ";|" or (len(lists) > 1 and all(part in cells for part in uses))
        if len(recurring) > 1 and are_names:
            return delimiter
    return None
