"""The default audit beside that of an earlier release, as commands, one after the other. Start-up counts.

    python benchmarks/time_to_verdict.py DATA [cifar] [photos]

It takes the release from this checkout's history.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

RELEASE = "edd4af2"
CHECKOUT = Path(__file__).parent.parent
TARGETS = {"cifar": 4, "photos": 2.5}


def inputs(data: Path, case: str) -> list[object]:
    if case == "photos":
        return ["resnet18.a1_in1k", data / "imagenet-photos"]
    return ["cifar_resnet56", data / "cifar10", "--weights", data / "weights/resnet56-4bfd9763.th"]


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
    parser.add_argument("cases", nargs="*", default=list(TARGETS))
    args = parser.parse_args()

    with TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(["git", "archive", RELEASE, "src", "-o", folder / "release.zip"], cwd=CHECKOUT, check=True)
        shutil.unpack_archive(folder / "release.zip", folder)
        for case in args.cases:
            audit = ["audit", *inputs(args.data, case), "--out"]
            now = seconds_for(CHECKOUT / "src", [*audit, folder / f"{case}-now"])
            before = seconds_for(folder / "src", [*audit, folder / f"{case}-release"])
            ratio = f"{before / now:.1f} times sooner (target {TARGETS[case]})"
            print(f"{case}: release {before:.0f} s, now {now:.1f} s, {ratio}", flush=True)


if __name__ == "__main__":
    main()
