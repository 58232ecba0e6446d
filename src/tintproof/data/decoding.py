"""From an image file to the 8-bit RGB pixels that a training or serving pipeline would see."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tintproof.errors import InputError, reason

# A file's content decides its format, among these. Pillow knows others, such as EPS, that start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
# HEIC is listed so that such a photo gets an error instead of being passed over.
IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp bmp gif tif tiff ppm pgm pbm pnm avif jp2 heic heif".split()  # noqa: SIM905
)


def decode(encoded: Path | bytes, name: str) -> Image.Image:
    """Decode the first frame upright, with transparency over white, ignoring any color profile."""
    try:
        with Image.open(io.BytesIO(encoded) if isinstance(encoded, bytes) else encoded, formats=_FORMATS) as file:
            picture = ImageOps.exif_transpose(file)
            deep = picture.mode.startswith("I;16") or (picture.mode == "I" and file.format == "PPM")
    except UnidentifiedImageError as error:
        raise InputError(
            f"{name} is not an image in a format that tintproof reads ({', '.join(_FORMATS)}). "
            "Convert, replace or remove it."
        ) from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} is too large ({reason(error)}). Shrink or remove it.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"{name} is damaged ({reason(error)}). Replace or remove it.") from error

    if deep:
        picture = Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
    elif picture.mode in ("I", "F"):
        raise InputError(f"{name} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
