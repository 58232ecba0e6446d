"""The default audit beside that of an earlier release, as commands, one after the other. Start-up counts.

    python benchmarks/time_to_verdict.py DATA [resnet18] [dinov2] [detr]

It takes the release from this checkout's history. All three cases take about 50 minutes on two cores.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import tintproof

RELEASE, TARGET = "350565f", 3
CHECKOUT = Path(__file__).parent.parent
CASES = {
    "resnet18": ("resnet18.a1_in1k", "imagenet-photos"),
    "dinov2": ("facebook/dinov2-small", "groceries/photos.zip"),
    "detr": ("facebook/detr-resnet-50", "coco128.zip"),
}


def seconds_for(source: Path, arguments: list[object]) -> float:
    environment = os.environ | {"PYTHONPATH": str(source)}
    command = [sys.executable, "-m", "tintproof", *map(str, arguments)]
    subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
    started = time.monotonic()
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    args = parser.parse_args()

    with TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(["git", "archive", RELEASE, "src", "-o", folder / "release.zip"], cwd=CHECKOUT, check=True)
        shutil.unpack_archive(folder / "release.zip", folder)
        for case in args.cases:
            model, images = CASES[case]
            tintproof.load_model(model)  # So that neither side pays for the download.
            seconds, outcomes = [], []
            for source in (CHECKOUT / "src", folder / "src"):
                run = folder / f"{case}-{len(seconds)}"
                seconds.append(seconds_for(source, ["audit", model, args.data / images, "--out", run]))
                outcomes.append(json.loads((run / "report.json").read_bytes())["verdict"]["outcome"])
            now, before = (f"{time:.0f} s ({outcome})" for time, outcome in zip(seconds, outcomes, strict=True))
            ratio = f"{seconds[1] / seconds[0]:.1f} times sooner (target {TARGET})"
            print(f"{case}: release {before}, now {now}, {ratio}", flush=True)


if __name__ == "__main__":
    main()
