"""Decodes an image set as it is consumed, so that memory holds two batches and never the set."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from tintproof.batch import Batch
from tintproof.data.decoding import decode
from tintproof.data.imageset import Encoded, ImageSet, Indices
from tintproof.errors import require_at_least

Prepare = Callable[[Image.Image], Tensor]


def stream_pixels(images: ImageSet, prepare: Prepare, workers: int | None, ahead: int) -> Iterator[Tensor]:
    """Yield each image's prepared pixels in order, with up to `ahead` decoded in the background."""
    require_at_least(0, workers=workers)

    def load(image_id: str, encoded: Encoded) -> Tensor:
        name = str(encoded) if isinstance(encoded, Path) else f"Row {image_id} of {images.source}"
        return prepare(decode(encoded, name))

    if workers is None:
        # Half of the cores, since the model needs some too. With one or two, threads only get in its way.
        cores = os.cpu_count() or 1
        workers = min(8, cores // 2) if cores > 2 else 0
    if workers == 0:
        yield from map(load, images.ids, images.encoded())
        return
    # Threads are enough, because Pillow releases the GIL while it decodes and resizes.
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Tensor]] = deque()
        for job in zip(images.ids, images.encoded(), strict=True):
            pending.append(pool.submit(load, *job))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def stream_batches(
    images: ImageSet, labels: Indices | None, prepare: Prepare, batch_size: int, workers: int | None = None
) -> Iterator[Batch]:
    pixels = stream_pixels(images, prepare, workers, ahead=batch_size)
    for start in range(0, len(images), batch_size):
        rows = slice(start, start + batch_size)
        yield Batch(
            torch.stack(list(islice(pixels, batch_size))),
            None if labels is None else torch.from_numpy(labels[rows]),
            images.ids[rows],
        )
