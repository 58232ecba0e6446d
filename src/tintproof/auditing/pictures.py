"""Thumbnails for the report."""

import base64
import io
from collections.abc import Sequence

from PIL import Image, ImageDraw
from torch import Tensor

from tintproof.tasks.base import Outline, title_of

_SIDE, _SIDE_WITH_BOXES = 160, 360
_MOST_NAMED = 6  # More names than these would hide the picture.


def thumbnail_jpeg(pixels: Tensor, outlines: Sequence[Outline] | None = None, titles: Sequence[str] = ()) -> str:
    """uint8 `(3, H, W)` as a JPEG in base64."""
    picture = Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())
    picture.thumbnail((_SIDE, _SIDE) if outlines is None else (_SIDE_WITH_BOXES, _SIDE_WITH_BOXES))
    _draw(picture, outlines or (), titles)
    # No chroma subsampling: color is what the reader came to see.
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return base64.b64encode(jpeg.getvalue()).decode()


def _draw(picture: Image.Image, outlines: Sequence[Outline], titles: Sequence[str]) -> None:
    """What changed is bold, on top, and named first."""
    pen, changed = ImageDraw.Draw(picture), [each for each in outlines if each.is_changed]
    named = outlines if len(outlines) <= _MOST_NAMED else changed[:_MOST_NAMED]
    for outline in sorted(outlines, key=lambda each: each.is_changed):
        color, width = ("yellow", 3) if outline.is_changed else ("cyan", 1)
        left, top, right, bottom = (share * side for share, side in zip(outline.box, picture.size * 2, strict=True))
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=color, width=width)
        if outline in named:
            corner, name = (max(0, left) + 4, max(0, top) + 2), title_of(outline.label, titles)
            pen.text(corner, name, color, font_size=14, stroke_width=2, stroke_fill="black")
