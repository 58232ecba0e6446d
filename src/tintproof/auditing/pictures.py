"""Thumbnails for the report."""

import base64
import io
from collections.abc import Sequence

from PIL import Image, ImageDraw
from torch import Tensor

_SIDE, _SIDE_WITH_BOXES = 160, 360


def thumbnail_jpeg(pixels: Tensor, boxes: Sequence[tuple[list[float], str]] | None = None) -> str:
    """uint8 `(3, H, W)` as a JPEG in base64. Boxes are shares of its sides, each with a name."""
    picture = Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())
    picture.thumbnail((_SIDE, _SIDE) if boxes is None else (_SIDE_WITH_BOXES, _SIDE_WITH_BOXES))
    pen = ImageDraw.Draw(picture)
    for shares, name in boxes or ():
        left, top, right, bottom = (share * side for share, side in zip(shares, picture.size * 2, strict=True))
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline="cyan", width=2)
        pen.text((max(0, left) + 3, max(0, top) + 2), name, "cyan", font_size=13, stroke_width=2, stroke_fill="black")
    # No chroma subsampling: color is what the reader came to see.
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return base64.b64encode(jpeg.getvalue()).decode()
