"""The default audit, or `harden`, beside that of an earlier release, as commands, one after the other. Start-up counts.

    python benchmarks/time_to_verdict.py DATA [resnet18] [dinov2] [detr] [cards] [signs] [malaria]

It takes the release from this checkout's history. The three audits take about 50 minutes on two cores, and the
other three cases, which harden, about 10.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import tintproof

RELEASE, TARGETS = "350565f", {"audit": 3, "harden": 4}
CHECKOUT = Path(__file__).resolve().parent.parent
CARDS, SIGNS, MALARIA = (
    f"--weights {weights}.safetensors --config {Path(weights).parent}/model.toml"
    for weights in ("real-light/cards/model", "real-light/signs/model", "malaria/pink")
)
CASES = {
    "resnet18": "audit resnet18.a1_in1k imagenet-photos",
    "dinov2": "audit facebook/dinov2-small groceries/photos.zip",
    "detr": "audit facebook/detr-resnet-50 coco128.zip",
    "cards": f"harden real-light/cards/net.py:build real-light/cards/home.zip {CARDS}",
    "signs": f"harden mobilenetv3_small_100 real-light/signs/home.zip {SIGNS}",
    "malaria": f"harden malaria/nets.py:build malaria/pink.zip {MALARIA}",
}


def seconds_for(source: Path, data: Path, arguments: list[object]) -> float:
    environment = os.environ | {"PYTHONPATH": str(source)}
    command = [sys.executable, "-m", "tintproof", *map(str, arguments)]
    subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
    started = time.monotonic()
    subprocess.run(command, cwd=data, env=environment, check=True, capture_output=True)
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
            arguments = CASES[case].split()
            if "--weights" not in arguments:
                tintproof.load_model(arguments[1])  # So that neither side pays for the download.
            now, before = (
                seconds_for(source, args.data, [*arguments, "--out", folder / f"{case}-{number}"])
                for number, source in enumerate((CHECKOUT / "src", folder / "src"))
            )
            ratio = f"{before / now:.1f} times sooner (target {TARGETS[arguments[0]]})"
            print(f"{case}: release {before:.0f} s, now {now:.0f} s, {ratio}", flush=True)


if __name__ == "__main__":
    main()
