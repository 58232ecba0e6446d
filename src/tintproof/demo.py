"""The demo's subject: views of four bundled photos, and a small network that learns to tell which one it sees."""

import io
import math
import zipfile
from pathlib import Path
from typing import Any

from PIL import Image

from tintproof.runtime.files import atomic_file, is_signed, require_replaceable
from tintproof.runtime.randomness import Draws

PHOTOS = Path(__file__).parent / "assets" / "photos"
_SCENES = {"astronaut": "astronaut.jpg", "cat": "chelsea.jpg", "coffee": "coffee.jpg", "rocket": "rocket.jpg"}
_VIEWS_OF_EACH = {"train": 50, "val": 20, "test": 150}

ARCHITECTURE = "test_resnet"  # timm's smallest.
TRAINING: dict[str, Any] = {
    "preprocessing": {"size": 48, "mean": 0.5, "std": 0.25, "crop_fraction": 1},
    # As most models are trained: with nothing that changes colors.
    "recipe": {"optimizer": "adamw", "learning_rate": 0.004, "weight_decay": 0.01, "batch_size": 32, "epochs": 16},
}
CONDITIONS = "kelvin=3000..6500,stops=-1..1"
HARDENING: dict[str, Any] = {
    "method": "shield",
    "recipe": {"min_steps": 500, "max_steps": 500, "batch_size": 32},
    "eval_limit": 60,
}

_SIDE = 96
_SIGNATURE = "views-for-tintproofs-demo.txt"
_SMALLEST, _LARGEST, _MOST_DEGREES = 0.45, 0.75, 20


def write_views(path: Path, overwrite: bool) -> None:
    """A zip of class folders in three splits. Each view has its own place, zoom and tilt."""
    require_replaceable(path, lambda each: is_signed(each, _SIGNATURE.encode()), overwrite)
    with atomic_file(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(f".{_SIGNATURE}", (PHOTOS.parent / "CREDITS.md").read_bytes())
        for scene, file in _SCENES.items():
            photo = Image.open(PHOTOS / file).convert("RGB")
            names = [
                f"{split}/{scene}/{number}.jpg" for split, count in _VIEWS_OF_EACH.items() for number in range(count)
            ]
            for name, draws in zip(names, Draws.keyed(0, "views", 0, names).uniform(4).tolist(), strict=True):
                _view(photo, *draws).save(encoded := io.BytesIO(), "JPEG", quality=92)
                archive.writestr(name, encoded.getvalue())


def _view(photo: Image.Image, across: float, down: float, zoom: float, tilt: float) -> Image.Image:
    """Each of the four numbers is in 0..1."""
    side = min(photo.size) * (_SMALLEST + (_LARGEST - _SMALLEST) * zoom)
    angle = math.radians(_MOST_DEGREES * (2 * tilt - 1))
    cosine, sine = side / 2 * math.cos(angle), side / 2 * math.sin(angle)
    reach = cosine + abs(sine)
    x, y = (reach + share * (length - 2 * reach) for share, length in zip((across, down), photo.size, strict=True))
    corners = [
        (x + right * cosine - below * sine, y + right * sine + below * cosine)
        for right, below in ((-1, -1), (-1, 1), (1, 1), (1, -1))
    ]
    quad = [value for corner in corners for value in corner]
    return photo.transform((_SIDE, _SIDE), Image.Transform.QUAD, quad, Image.Resampling.BILINEAR)
