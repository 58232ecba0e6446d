"""Decoded images on disk, for training's many shuffled passes over data that may not fit in memory."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tintproof.batch import Batch
from tintproof.color.signatures import signatures_of
from tintproof.data.imageset import Indices
from tintproof.duplicates import Signatures
from tintproof.runtime.progress import Progress


@dataclass(frozen=True)
class PixelCache:
    """Random access to prepared pixels."""

    ids: Sequence[str]
    labels: Indices | None
    _file: BufferedRandom
    _shape: torch.Size

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Indices) -> Batch:
        pixels = torch.empty(len(rows), *self._shape, dtype=torch.uint8)
        for image, row in zip(pixels.numpy(), rows.tolist(), strict=True):
            self._file.seek(row * image.size)
            self._file.readinto(image)
        labels = None if self.labels is None else torch.from_numpy(self.labels[rows])
        return Batch(pixels, labels, [self.ids[row] for row in rows])

    def signatures(self) -> Signatures:
        parts = np.array_split(np.arange(len(self)), 1 + len(self) // 64)
        return np.vstack([signatures_of(self[rows].pixels) for rows in parts])


@contextmanager
def cached_pixels(
    ids: Sequence[str], labels: Indices | None, images: Iterable[Tensor], folder: Path, progress: Progress
) -> Iterator[PixelCache]:
    """The file has no name, so not even a kill leaves it behind. It is closed before its folder is removed."""
    progress.start("Decoding", len(ids))
    with tempfile.TemporaryFile(dir=folder) as file:
        for pixels in images:
            file.write(pixels.numpy().tobytes())
            progress.advance()
        yield PixelCache(ids, labels, file, pixels.shape)
