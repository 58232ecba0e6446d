"""How boxes are held: a row of left, top, right and bottom, as shares of the image's sides, then score and class.

A row whose class is -1 only fills up an array. In labels, the score is 1 for an object and 0 for a crowd.
"""

from typing import Any

SCORE, CLASS, COLUMNS = 4, 5, 6
MOST_BOXES = 100  # COCO's limit for each image.
LARGEST_SHARE = 1.5  # Boxes may stick out of their image, but not this far. And no box in pixels is so small.


def overlaps(one: Any, other: Any) -> Any:
    """The intersection over union `(..., A, B)` of boxes `(..., A, 6)` and `(..., B, 6)`, in NumPy or in torch."""
    one, other = one[..., :, None, :], other[..., None, :, :]
    sides = (one[..., 2:4].clip(max=other[..., 2:4]) - one[..., :2].clip(min=other[..., :2])).clip(min=0)
    shared = sides[..., 0] * sides[..., 1]
    return shared / (_area(one) + _area(other) - shared).clip(min=1e-12)


def _area(boxes: Any) -> Any:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
