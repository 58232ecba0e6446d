"""From an image file to the 8-bit RGB pixels that a training or serving pipeline would see."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from tintproof.color.pictures import upright_rgb
from tintproof.errors import InputError, UnreadableImage, reason, require_extra

MOST_PIXELS = 250_000_000
# Resizing a thin strip by its short side would make it enormous.
_MOST_ELONGATION = 1000

# A file's content decides its format, among these. Pillow knows others, such as EPS, that start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp bmp gif tif tiff ppm pgm pbm pnm avif jp2 heic heif".split()  # noqa: SIM905
)
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1")
_LIMIT_LOCK = threading.Lock()


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImage(str(path), f"cannot be opened ({error.strerror})") from error


def decode(encoded: Path | bytes | Image.Image, name: str, bit_depth: int | None = None) -> Image.Image:
    """Decode the first frame upright, with transparency over white, ignoring any color profile."""
    with opened(encoded, name) as picture:
        return upright_rgb(picture, name, bit_depth)


@contextmanager
def opened(encoded: Path | bytes | Image.Image, name: str) -> Iterator[Image.Image]:
    """The picture with only its header read. Damage that shows within the block gets an error that names it."""
    content = read_file(encoded) if isinstance(encoded, Path) else encoded
    try:
        if isinstance(content, Image.Image):
            yield content
            return
        with _own_size_limit() as pillows_limit:
            picture = Image.open(io.BytesIO(content), formats=_formats())
            _require_sane_size(picture, name)
            if picture.width * picture.height > pillows_limit:
                yield picture
                return
        yield picture
    except InputError:
        raise
    except UnidentifiedImageError as error:
        if isinstance(content, bytes) and content[4:12] in _HEIC_BRANDS:
            require_extra("heic", f"The HEIC photo {name}", "pillow_heif")
        raise UnreadableImage(name, f"is not an image in any of these formats: {', '.join(_formats())}") from error
    except MemoryError:
        raise
    except Exception as error:  # A decoder raises whatever a damaged file trips it into.
        raise UnreadableImage(name, f"is damaged ({reason(error)})") from error


def _require_sane_size(picture: Image.Image, name: str) -> None:
    width, height = picture.size
    if width * height > MOST_PIXELS:
        raise UnreadableImage(name, f"is {width}x{height}, over the limit of {MOST_PIXELS:,} pixels")
    if max(width, height) > _MOST_ELONGATION * min(width, height):
        raise UnreadableImage(name, f"is {width}x{height}, over {_MOST_ELONGATION} times as long as it is wide")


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
