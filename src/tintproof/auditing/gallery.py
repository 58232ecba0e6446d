"""Keeps a few of the images that an attack broke."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from tintproof.auditing.judge import Answers
from tintproof.batch import Batch
from tintproof.report.record import Example, View
from tintproof.report.statistics import Indices
from tintproof.runtime.randomness import Draws

_EXAMPLES = 8
_THUMBNAIL_SIDE = 160


class Seen(NamedTuple):
    """A batch's pixels, clean or attacked, and what the model said of them."""

    pixels: Tensor
    answers: Answers


class Gallery:
    """A seeded sample of the broken images: those with the lowest keys, whatever order they come in."""

    def __init__(self, seed: int, attack: str, class_titles: Sequence[str]) -> None:
        self._seed, self._purpose, self._titles = seed, f"gallery/{attack}", class_titles
        self._kept: dict[int, Example] = {}

    @property
    def examples(self) -> list[Example]:
        return [self._kept[key] for key in sorted(self._kept)]

    def offer(self, batch: Batch, trials: Indices, clean: Seen, attacked: Seen) -> None:
        broken = clean.answers.predictions != attacked.answers.predictions
        if batch.labels is not None:
            broken &= clean.answers.predictions == batch.labels.cpu().numpy()
        keys = Draws.keyed(self._seed, self._purpose, 0, batch.ids).keys().tolist()
        for row in np.flatnonzero(broken).tolist():
            if keys[row] in self._kept or (len(self._kept) == _EXAMPLES and keys[row] > max(self._kept)):
                continue
            self._kept[keys[row]] = Example(
                image_id=batch.ids[row],
                trial=int(trials[row]),
                original=self._view(clean, row),
                attacked=self._view(attacked, row),
            )
            if len(self._kept) > _EXAMPLES:
                del self._kept[max(self._kept)]

    def _view(self, seen: Seen, row: int) -> View:
        picture = Image.fromarray(seen.pixels[row].permute(1, 2, 0).cpu().numpy())
        picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        # No chroma subsampling: color is what the reader came to see.
        picture.save(jpeg := io.BytesIO(), "JPEG", quality=90, subsampling=0)
        return View(
            prediction=self._titles[seen.answers.predictions[row]],
            confidence=float(seen.answers.confidences[row]),
            jpeg_base64=base64.b64encode(jpeg.getvalue()).decode(),
        )
