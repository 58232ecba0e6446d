"""Boxes that are given in pixels, of a size that the annotations list and that the picture need not have."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags

from tintproof.data.decoding import opened
from tintproof.data.imageset import Encoded, ImageSet
from tintproof.errors import InputError, UnreadableImage
from tintproof.tasks.boxes import COLUMNS, SCORE

Size = tuple[float, float]  # Width and height.

_OVERHANG = 1.02  # A box may be drawn a little beyond the edge.
# For each EXIF orientation that swaps the sides: whether it then mirrors across, and whether down.
_TURNS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


@dataclass(frozen=True)
class PixelBoxes:
    """One image's rows, as `tasks.boxes` holds them but in pixels."""

    listed_size: Size | None
    rows: list[list[float]] = field(default_factory=list)

    def in_shares_of(self, size: Size) -> NDArray[np.float32]:
        return np.array(self.rows, np.float32).reshape(-1, COLUMNS) / np.float32([*size, *size, 1, 1])

    def fit(self, size: Size) -> bool:
        return bool((self.in_shares_of(size)[:, :SCORE] <= _OVERHANG).all())


def with_pixel_boxes(images: ImageSet, boxes: Sequence[PixelBoxes], classes: Sequence[str]) -> ImageSet:
    """Where the two sizes differ, the boxes belong to the one that all of them fit. Resizing keeps the listed one."""
    pictures = [
        _upright_size(encoded) if each.rows else ((1, 1), 1)
        for each, encoded in zip(boxes, images.encoded(), strict=True)
    ]
    sizes = [
        (each.listed_size or upright or (1, 1), upright) for each, (upright, _) in zip(boxes, pictures, strict=True)
    ]
    differing = {at for at, (listed, upright) in enumerate(sizes) if boxes[at].rows and upright not in (None, listed)}
    turned = {at for at in differing if pictures[at][1] in _TURNS and _is_wide(sizes[at][0]) != _is_wide(sizes[at][1])}
    shares = [each.in_shares_of(listed) for each, (listed, _) in zip(boxes, sizes, strict=True)]

    for places in filter(None, (turned, differing - turned)):
        fit_listed, fit_upright = (all(boxes[at].fit(sizes[at][side]) for at in places) for side in (0, 1))
        if not (fit_listed or fit_upright) or (places is turned and fit_listed and fit_upright):
            (listed, upright), name = sizes[min(places)], images.ids[min(places)]
            raise InputError(
                f"{images.source} lists {name} as {listed[0]:g}x{listed[1]:g}, but it is {upright[0]}x{upright[1]}"
                f"{' by its EXIF orientation' if places is turned else ''}, and the boxes do not show which of the "
                "two they were drawn on. Mend the listed sizes, or save the photos as they were labeled."
            )
        for at in places:
            if not fit_listed:
                shares[at] = boxes[at].in_shares_of(sizes[at][1])
            elif places is turned:
                shares[at] = _made_upright(shares[at], pictures[at][1])
    return images.with_boxes(shares, classes)


def _upright_size(encoded: Encoded) -> tuple[tuple[int, int] | None, int]:
    """And the EXIF orientation. A damaged file is reported when it is decoded."""
    with suppress(UnreadableImage), opened(encoded, "") as picture:
        # Asking a PNG for its EXIF would decode it.
        orientation = picture.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in picture.info else 1
        return picture.size[::-1] if orientation in _TURNS else picture.size, orientation
    return None, 1


def _is_wide(size: Size | None) -> bool:
    return size is not None and size[0] > size[1]


def _made_upright(rows: NDArray[np.float32], orientation: int) -> NDArray[np.float32]:
    rows = rows[:, [1, 0, 3, 2, 4, 5]]
    for axis, is_mirrored in enumerate(_TURNS[orientation]):
        if is_mirrored:
            rows[:, [axis, axis + 2]] = 1 - rows[:, [axis + 2, axis]]
    return rows
