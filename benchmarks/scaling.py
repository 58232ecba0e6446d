"""Time and peak memory at 10,000 and 100,000 images, and the size of a page with 1,000 classes.

    python benchmarks/scaling.py

The model is tiny and the images are noise in class folders, so that what grows is tintproof's own work.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from sides import in_fresh_process

import tintproof

CLASSES, SIDE = 1000, 32


def write_images(folder: Path, numbers: range) -> None:
    random = np.random.default_rng(numbers.start)
    for number in numbers:
        (path := folder / f"class {number % CLASSES}" / f"{number}.bmp").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)).save(path)


def audit(data: Path, run: Path, suite: str) -> None:
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.AvgPool2d(8), torch.nn.Flatten(), torch.nn.Linear(48, CLASSES))
    model = tintproof.load_model(network, preprocessing={"size": SIDE, "mean": 0.5, "std": 0.25})
    tintproof.audit(model, data, run, suite=suite, label_order="natural", overwrite=True)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        data, run, written = Path(folder, "data"), Path(folder, "run"), 0
        for count in (10_000, 100_000):
            write_images(data, range(written, written := count))
            timed = in_fresh_process(audit, data, run, "quick")
            page = (run / "report.html").stat().st_size / 1e6
            print(
                f"{count:,} images: {timed.seconds:.0f} s, peak {timed.peak_megabytes:.0f} MB, page {page:.2f} MB",
                flush=True,
            )
