"""From an image file to the 8-bit RGB pixels that a training or serving pipeline would see."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tintproof.errors import InputError, reason, require_extra

MOST_PIXELS = 250_000_000
# Resizing a thin strip by its short side would make it enormous.
MOST_ELONGATION = 1000

# A file's content decides its format, among these. Pillow knows others, such as EPS, that start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp bmp gif tif tiff ppm pgm pbm pnm avif jp2 heic heif".split()  # noqa: SIM905
)
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1")
_LIMIT_LOCK = threading.Lock()


class UnreadableImage(InputError):
    """What --skip-unreadable leaves out. A missing extra is not that."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.args[0]} {self.problem}. Replace or remove it, or pass --skip-unreadable."


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImage(str(path), f"cannot be opened ({error.strerror})") from error


def decode(encoded: Path | bytes | Image.Image, name: str) -> Image.Image:
    """Decode the first frame upright, with transparency over white, ignoring any color profile."""
    if isinstance(encoded, Image.Image):
        return encoded
    content = read_file(encoded) if isinstance(encoded, Path) else encoded
    try:
        with _own_size_limit() as pillows_limit:
            picture: Image.Image = Image.open(io.BytesIO(content), formats=_formats())
            _require_sane_size(picture, name)
            if picture.width * picture.height > pillows_limit:
                picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
    except UnreadableImage:
        raise
    except UnidentifiedImageError as error:
        if content[4:12] in _HEIC_BRANDS:
            require_extra("heic", f"The HEIC photo {name}", "pillow_heif")
        raise UnreadableImage(name, f"is not an image in any of these formats: {', '.join(_formats())}") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise UnreadableImage(name, f"is damaged ({reason(error)})") from error
    return as_rgb(picture, name)


def as_rgb(picture: Image.Image, name: str) -> Image.Image:
    if picture.mode.startswith("I;16") or (picture.mode == "I" and picture.format == "PPM"):
        picture = Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
    elif picture.mode in ("I", "F"):
        raise UnreadableImage(name, "has 32-bit pixels, whose range is unknown, in place of 8 or 16 bits")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _require_sane_size(picture: Image.Image, name: str) -> None:
    width, height = picture.size
    if width * height > MOST_PIXELS:
        raise UnreadableImage(name, f"is {width}x{height}, over the limit of {MOST_PIXELS:,} pixels")
    if max(width, height) > MOST_ELONGATION * min(width, height):
        raise UnreadableImage(name, f"is {width}x{height}, over {MOST_ELONGATION} times as long as it is wide")


@contextmanager
def _own_size_limit() -> Iterator[float]:
    """Pillow's limit is global, and below a phone's largest photos. Giant images are thus decoded one at a time."""
    with _LIMIT_LOCK:
        theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield theirs or MOST_PIXELS
        finally:
            Image.MAX_IMAGE_PIXELS = theirs


@cache
def _formats() -> tuple[str, ...]:
    if not find_spec("pillow_heif"):
        return _FORMATS
    import pillow_heif

    pillow_heif.register_heif_opener()
    return (*_FORMATS, "HEIF")
