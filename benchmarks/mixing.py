"""`mix` on uint8 and the transforms, beside what one would use otherwise. The targets are 3 times NumPy's speed on
batches, and 3 times ColorJitter's.

    python benchmarks/mixing.py
"""

import time
from collections.abc import Callable

import cv2
import numpy as np
import torch
from PIL import Image
from sides import in_fresh_process
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

import tintproof

IMAGES = 1024  # So many that the best of several passes does not just pick lucky draws.
SHAPES = ((1, 32), (256, 32), (1, 224), (64, 224))
TRANSFORMS: dict[str, Callable[[], Callable]] = {
    "RandomLight()": lambda: tintproof.RandomLight(),
    "RandomLight(p=1)": lambda: tintproof.RandomLight(p=1),
    "RandomCCP(p=1)": lambda: tintproof.RandomCCP(p=1),
    "ColorJitter": lambda: v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
}


def per_channel(image: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The equations as one would type them, in float32."""
    red, green, blue = (image[..., channel].astype(np.float32) for channel in range(3))
    result = np.empty_like(image)
    for channel in range(3):
        alpha = weights[:, channel, :, None, None]
        result[..., channel] = np.rint(
            np.clip(2 * (alpha[:, 0] * red + alpha[:, 1] * green + alpha[:, 2] * blue) / 3, 0, 255)
        )
    return result


def mixers(count: int, side: int) -> dict[str, Callable[[], object]]:
    """Each gets the images in its own layout, and a matrix for each image."""
    random = np.random.default_rng(0)
    arrays, weights = (
        random.integers(256, size=(count, side, side, 3), dtype=np.uint8),
        random.random((count, 3, 3), np.float32),
    )
    tensors, matrices = torch.from_numpy(arrays).permute(0, 3, 1, 2).contiguous(), torch.from_numpy(weights)
    pictures = [
        (Image.fromarray(a), tuple(np.pad(w * 2 / 3, ((0, 0), (0, 1))).ravel()))
        for a, w in zip(arrays, weights, strict=True)
    ]
    return {
        "mix, tensor": lambda: tintproof.mix(tensors, matrices),
        "mix, array": lambda: tintproof.mix(arrays, weights),
        "NumPy": lambda: per_channel(arrays, weights),
        "Pillow": lambda: [picture.convert("RGB", matrix) for picture, matrix in pictures],
        "OpenCV": lambda: [cv2.transform(a, w * 2 / 3) for a, w in zip(arrays, weights, strict=True)],
        "Copy": arrays.copy,
    }


def microseconds_per_image(name: str) -> list[float]:
    return [best_seconds(mixers(count, side)[name]) / count * 1e6 for count, side in SHAPES]


def best_seconds(work: Callable[[], object], patience: float = 0.4) -> float:
    seconds, end = [], time.perf_counter() + patience
    while len(seconds) < 3 or time.perf_counter() < end:
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


class Augmented(Dataset):
    def __init__(self, side: int, augment: Callable) -> None:
        pixels = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
        self.picture, self.transform = Image.fromarray(pixels), v2.Compose([augment, v2.PILToTensor()])

    def __len__(self) -> int:
        return IMAGES

    def __getitem__(self, row: int) -> torch.Tensor:
        return self.transform(self.picture)


def microseconds_in_a_loader(name: str) -> list[float]:
    loaders = (DataLoader(Augmented(side, TRANSFORMS[name]()), batch_size=32) for side in (32, 224))
    return [best_seconds(lambda loader=loader: list(loader)) / IMAGES * 1e6 for loader in loaders]


def print_table(headers: list[str], rows: dict[str, list[float]]) -> None:
    print("| Microseconds per image |", " | ".join(headers), "|\n" + "|---" * (1 + len(headers)) + "|")
    for name, cells in rows.items():
        print(f"| {name} |", " | ".join(f"{cell:,.1f}" for cell in cells), "|")
    print()


if __name__ == "__main__":
    timed = {name: in_fresh_process(microseconds_per_image, name).result for name in mixers(1, 1)}
    print_table([f"{count} of {side} px" for count, side in SHAPES], timed)
    timed = {name: in_fresh_process(microseconds_in_a_loader, name).result for name in TRANSFORMS}
    print_table(["32 px", "224 px"], timed)
