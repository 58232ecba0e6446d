"""From a PIL image to the upright 8-bit RGB that a model sees, in an audit and in `Classifier.prepare` alike."""

import io
import re
import sys
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from tintproof.errors import InputError, UnreadableImage

# Sensors of 10, 12 and 14 bits never reach this value, and a picture that is really 16-bit nearly always does.
_BEYOND_14_BITS = 2**14
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WIDE_SAMPLES = re.compile(r"(?<=;16)[BLN]$")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class UnclearBitDepth(InputError):
    """A 16-bit file that is either very dark or holds fewer bits."""


def upright_rgb(picture: Image.Image, name: str, bit_depth: int | None = None) -> Image.Image:
    """Apply the EXIF orientation, lay transparency over white, and scale 16-bit samples to 8.

    `bit_depth` is how many of their 16 bits such samples use. The picture that is given stays as it is.
    """
    samples = _wide_samples(picture)
    picture.load()
    turn = _turn_upright(picture)
    if samples is not None:
        picture = Image.fromarray(_narrowed(samples, name, bit_depth))
    elif picture.mode in ("I", "F"):
        raise UnreadableImage(name, "has 32-bit pixels, whose range is unknown, in place of 8 or 16 bits")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    if picture.mode != "RGB":
        picture = picture.convert("RGB")
    if turn is not None:
        picture = picture.transpose(turn)
        picture.info = {}  # Or a second call would turn it again.
    return picture


def uses_all_16_bits(picture: Image.Image) -> bool:
    samples = _wide_samples(picture)
    return samples is not None and _brightest(samples) >= _BEYOND_14_BITS


def _turn_upright(picture: Image.Image) -> Image.Transpose | None:
    """Only the orientation is read. Pillow's exif_transpose also rewrites the other tags, and fails on odd ones."""
    with suppress(Exception):  # A damaged block raises whatever it trips into, and the pixels are still good.
        return _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _wide_samples(picture: Image.Image) -> NDArray[np.uint16] | None:
    """The samples of a 16-bit picture, or None for any other."""
    if picture.mode.startswith("I;16") or (picture.mode == "I" and picture.format == "PPM"):
        return np.asarray(picture).astype(np.uint16)
    if not isinstance(picture, ImageFile.ImageFile) or not picture.tile or picture.mode not in ("RGB", "RGBA"):
        return None
    tiles = [_with_bytes_swapped(tile) for tile in picture.tile]
    if tiles == picture.tile or picture.fp is None:
        return None
    # Pillow keeps only the high byte of 16-bit color. Read in the other byte order, it keeps the low one.
    picture.fp.seek(0)
    low_bytes = Image.open(io.BytesIO(picture.fp.read()))
    low_bytes.tile = tiles
    samples: NDArray[np.uint16] = np.asarray(picture).astype(np.uint16) << 8 | np.asarray(low_bytes)
    return samples


def _with_bytes_swapped(tile: ImageFile._Tile) -> ImageFile._Tile:
    def swapped(argument: object) -> object:
        if not isinstance(argument, str) or not argument.startswith(("R", "G", "B", "A")):
            return argument
        return _WIDE_SAMPLES.sub(lambda order: _OTHER_BYTE_ORDER[order[0]], argument)

    arguments = tuple(map(swapped, tile.args)) if isinstance(tile.args, tuple) else swapped(tile.args)
    return tile._replace(args=arguments)  # type: ignore[arg-type]


def _narrowed(samples: NDArray[np.uint16], name: str, bit_depth: int | None) -> NDArray[np.uint8]:
    brightest = _brightest(samples)
    if bit_depth is None and 0 < brightest < _BEYOND_14_BITS:
        likely = max(8, brightest.bit_length() + brightest.bit_length() % 2)
        raise UnclearBitDepth(
            f"{name} has 16-bit samples that reach only {brightest:,}, so it would come out nearly black. "
            f"Say how many bits the camera fills: --bit-depth {likely}, or --bit-depth 16 if it really is that dark."
        )
    white = 2 ** (bit_depth or 16) - 1
    if brightest > white:
        raise InputError(f"{name} has samples up to {brightest:,}, too large for --bit-depth {bit_depth}. Raise it.")
    levels: NDArray[np.uint8] = np.rint(samples * np.float32(255 / white)).clip(0, 255).astype(np.uint8)
    return levels


def _brightest(samples: NDArray[np.uint16]) -> int:
    return int((samples[..., :3] if samples.ndim == 3 else samples).max())
