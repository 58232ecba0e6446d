"""What an audit keeps of the pixels: a few broken images, and histograms."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from tintproof.auditing.judge import Answers
from tintproof.report.record import Example, Histogram, View
from tintproof.report.rows import title_of
from tintproof.report.statistics import Indices
from tintproof.runtime.randomness import Draws

_EXAMPLES = 4
_THUMBNAIL_SIDE = 160
_BITS_DROPPED = 3
_BINS = 256 >> _BITS_DROPPED

# Examples under their random keys.
Kept = dict[int, Example]


class Seen(NamedTuple):
    """A batch's pixels, clean or attacked, and what the model said of them."""

    pixels: Tensor
    answers: Answers


class Gallery:
    """A seeded sample of the broken images, each at the mildest shift that broke it.

    It keeps those with the lowest keys, so the order in which they come does not matter.
    """

    def __init__(self, seed: int, attack: str, class_titles: Sequence[str]) -> None:
        self._seed, self._purpose, self._titles = seed, f"gallery/{attack}", class_titles
        self.kept: Kept = {}

    def offer(
        self, ids: Sequence[str], trials: Indices, distances: NDArray[np.float32], clean: Seen, attacked: Seen
    ) -> None:
        """`distances` is NaN for the images that did not break."""
        keys = Draws.keyed(self._seed, self._purpose, 0, ids).keys().tolist()
        for row in np.flatnonzero(~np.isnan(distances)).tolist():
            key, distance = keys[row], float(distances[row])
            if key in self.kept and self.kept[key].delta_e <= distance:
                continue
            if len(self.kept) < _EXAMPLES or key <= max(self.kept):
                views = {"original": self._view(clean, row), "attacked": self._view(attacked, row)}
                self.kept[key] = Example(image_id=ids[row], trial=int(trials[row]), delta_e=distance, **views)
            if len(self.kept) > _EXAMPLES:
                del self.kept[max(self.kept)]

    def _view(self, seen: Seen, row: int) -> View:
        picture = Image.fromarray(seen.pixels[row].permute(1, 2, 0).cpu().numpy())
        picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        # No chroma subsampling: color is what the reader came to see.
        picture.save(jpeg := io.BytesIO(), "JPEG", quality=90, subsampling=0)
        return View(
            prediction=title_of(seen.answers.predictions[row], self._titles),
            confidence=float(seen.answers.confidences[row]),
            jpeg_base64=base64.b64encode(jpeg.getvalue()).decode(),
        )


def merged(one: Kept, other: Kept) -> Kept:
    return dict(sorted((one | other).items())[:_EXAMPLES])


def count_levels(pixels: Tensor) -> Tensor:
    """How many values `(3, bins)` fall in each range of levels."""
    planes = (pixels >> _BITS_DROPPED).transpose(0, 1).flatten(1)
    return torch.stack([plane.bincount(minlength=_BINS) for plane in planes]).cpu()


def as_histogram(counts: Sequence[Sequence[int]]) -> Histogram:
    red, green, blue = (np.divide(counts, sum(counts[0]))).round(5).tolist()
    return Histogram(red=red, green=green, blue=blue)
