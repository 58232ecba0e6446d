"""Decodes an image set: as it is consumed, so that memory holds two batches, or once onto the disk for training."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BufferedRandom
from itertools import chain, groupby, islice, starmap
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tintproof.batch import Batch
from tintproof.data.imageset import Encoded, Fingerprint, ImageSet, Indices
from tintproof.duplicates import Signatures, signatures_of
from tintproof.errors import InputError, UnreadableImage, require_at_least, require_at_most
from tintproof.options import Running
from tintproof.runtime.progress import Progress
from tintproof.runtime.ranks import Ranks
from tintproof.tasks import Answers

Prepare = Callable[[Image.Image], Tensor]
Result = TypeVar("Result")

_MOST_NOTED = 20
_MOST_WORKERS = 256


def stream_pixels(images: ImageSet, prepare: Prepare, workers: int | None, ahead: int = 64) -> Iterator[Tensor]:
    """Yield each image's prepared pixels in order, with up to `ahead` decoded in the background."""
    return _in_order(lambda name, encoded: prepare(images.decode(encoded, name)), images, workers, ahead)


def without_unreadable(images: ImageSet, workers: int | None, progress: Progress, ranks: Ranks) -> ImageSet:
    """Decode everything once beforehand, so that every attack and every epoch sees the same images."""

    def problem_with(name: str, encoded: Encoded) -> str | None:
        try:
            images.decode(encoded, name)
        except UnreadableImage as error:
            return error.problem
        return None

    mine, found = images.take(ranks.portion(range(len(images)))), {}
    progress.start("Checking images", len(mine))
    for image_id, problem in zip(mine.ids, _in_order(problem_with, mine, workers, 64), strict=True):
        if problem:
            found[image_id] = problem
        progress.advance()
    problems = {image_id: problem for part in ranks.gather(found) for image_id, problem in part.items()}
    for image_id, problem in islice(problems.items(), _MOST_NOTED):
        progress.note(f"Skipping {image_id}, which {problem}.")
    if len(problems) == len(images):
        raise InputError(f"No image in {images.source} can be read. Check the paths and the files.")
    readable = images.keeping([image_id not in problems for image_id in images.ids], "unreadable")
    return replace(readable, unreadable={**images.unreadable, **problems})


def fingerprint_of(images: ImageSet, ranks: Ranks) -> Fingerprint:
    """Each rank reads only its share of the files."""
    digests = list(images.take(ranks.portion(range(len(images)))).digests())
    return images.fingerprint_from(chain.from_iterable(ranks.gather(digests)))


def signatures_in(images: ImageSet, prepare: Prepare, running: Running, ranks: Ranks) -> Signatures:
    mine, found = images.take(ranks.portion(range(len(images)))), []
    running.progress.start("Looking for copies", len(mine))
    for batch in stream_batches(mine, None, prepare, 64, running.workers):
        found.append(signatures_of(batch.pixels))
        running.progress.advance(len(batch))
    return np.vstack(list(chain.from_iterable(ranks.gather(found))))


def _in_order(
    work: Callable[[str, Encoded], Result], images: ImageSet, workers: int | None, ahead: int
) -> Iterator[Result]:
    require_at_least(0, workers=workers)
    require_at_most(_MOST_WORKERS, workers=workers)
    jobs = (
        (str(encoded) if isinstance(encoded, Path) else f"{image_id} in {images.source}", encoded)
        for image_id, encoded in zip(images.ids, images.encoded(), strict=True)
    )
    if workers is None:
        # Half of this process's share of the cores, since the model needs some too. With two, threads only hinder it.
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        workers = min(8, cores // 2) if cores > 2 else 0
    if workers == 0:
        yield from starmap(work, jobs)
        return
    # Threads are enough, because Pillow releases the GIL while it decodes and resizes.
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Result]] = deque()
        for job in jobs:
            pending.append(pool.submit(work, *job))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def stream_batches(
    images: ImageSet, labels: Answers | None, prepare: Prepare, batch_size: int, workers: int | None = None
) -> Iterator[Batch]:
    """A batch also ends wherever the images change shape."""
    start = 0
    for _, alike in groupby(stream_pixels(images, prepare, workers, ahead=batch_size), key=Tensor.size):
        while pixels := list(islice(alike, batch_size)):
            rows, stacked = slice(start, start + len(pixels)), torch.stack(pixels)
            start = rows.stop
            pixels.clear()
            yield Batch(stacked, None if labels is None else torch.from_numpy(labels[rows]), images.ids[rows])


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
