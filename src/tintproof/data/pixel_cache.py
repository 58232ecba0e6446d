"""Decoded images on disk, for training's many shuffled passes over data that may not fit in memory."""

import tempfile
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from tintproof.batch import Batch
from tintproof.data.batches import Prepare, stream_pixels
from tintproof.data.imageset import ImageSet, Indices
from tintproof.runtime.progress import Progress


class PixelCache:
    """Random access to the prepared pixels of one or more image sets, taken as one list."""

    def __init__(
        self,
        sets: Sequence[ImageSet],
        labels: Indices | None,
        prepare: Prepare,
        folder: Path,
        workers: int | None,
        progress: Progress,
    ) -> None:
        self.ids = [image_id for images in sets for image_id in images.ids]
        self.labels = labels
        progress.start("Decoding", len(self.ids))
        # The file has no name, so not even a kill leaves it behind. The mapping keeps it alive.
        with tempfile.TemporaryFile(dir=folder) as file:
            for pixels in chain.from_iterable(stream_pixels(images, prepare, workers, 64) for images in sets):
                file.write(pixels.numpy().tobytes())
                progress.advance()
            file.flush()
            self._pixels = np.memmap(file, np.uint8, "r", shape=(len(self.ids), *pixels.shape))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Indices) -> Batch:
        labels = None if self.labels is None else torch.from_numpy(self.labels[rows])
        return Batch(torch.from_numpy(self._pixels[rows]), labels, [self.ids[row] for row in rows])
