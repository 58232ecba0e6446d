"""A segmenter at dusk, after each fix, and what an audit adds to a segmenter's own time at 512 pixels.

    python benchmarks/segmentation.py DATA [dusk] [overhead]

DATA is laid out as CONTRIBUTING.md describes.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from subjects import real_light_model
from tasks import FOUR_SHIFTS, Subject, added_time
from torchvision.models.segmentation import fcn_resnet50, lraspp_mobilenet_v3_large

import tintproof


def dusk(streets: Path, folder: Path) -> Iterator[str]:
    model, home, photos = real_light_model(streets), streets / "home.zip", streets / "dusk-field.zip"

    def row(way: str, scored: tintproof.Classifier, by_day: tintproof.Classifier | None = None) -> str:
        pairs = (by_day or scored, home), (scored, streets / "dusk.zip")
        reports = (tintproof.audit(*each, attacks="identity") for each in pairs)
        return f"| {way} | {' | '.join(f'{100 * report.clean.score:.1f}' for report in reports)} |"

    yield "| mIoU | By day | At dusk |"
    yield row("As given", model)
    calibrated = real_light_model(streets)
    calibrated.front_end = tintproof.calibrate(home, photos)
    yield row("calibrate", calibrated, by_day=model)  # The table is for dusk alone.
    yield row("harden", tintproof.harden(model, home, out=folder / "general").model)
    yield row("harden --field", tintproof.harden(model, home, field=photos, out=folder / "field").model)


def overhead(streets: Path, folder: Path) -> Iterator[str]:
    """The weights are random, which changes no timing but the pictures': every image breaks."""
    for build, images in ((fcn_resnet50, 8), (lraspp_mobilenet_v3_large, 50)):
        network = build(weights_backbone=None, num_classes=11).eval()
        model = tintproof.load_model(network, preprocessing={"size": 512, "mean": 0.5, "std": 0.25})
        subject = Subject("segmentation", model, streets / "home.zip", images)
        yield f"{build.__name__}: {added_time(subject, folder / build.__name__, attacks=FOUR_SHIFTS)}"


if __name__ == "__main__":
    parts = {"dusk": dusk, "overhead": overhead}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    for part in arguments.parts:
        with TemporaryDirectory() as name:
            for line in parts[part](arguments.data / "real-light/streets", Path(name)):
                print(line, flush=True)
