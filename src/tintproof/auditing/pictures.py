"""Thumbnails for the report."""

import base64
import io

from PIL import Image
from torch import Tensor

_SIDE = 160


def thumbnail_jpeg(pixels: Tensor) -> str:
    """uint8 `(3, H, W)` as a JPEG in base64."""
    picture = Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())
    picture.thumbnail((_SIDE, _SIDE))
    # No chroma subsampling: color is what the reader came to see.
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return base64.b64encode(jpeg.getvalue()).decode()
