"""Train a shield from random weights. This is how the shipped one is made:

python benchmarks/make_shield.py CIFAR10 TINY_IMAGENET --out src/tintproof/assets/shield.safetensors

Only the training split of each data set is used, without its labels. The same command resumes.
"""

import argparse
import time
from pathlib import Path

import torch

from tintproof import Preprocessing, load_data
from tintproof.cli.console import TerminalProgress
from tintproof.data.batches import cached_pixels, stream_pixels
from tintproof.hardening.fitting import fit_shield
from tintproof.models.checkpoints import write_weights
from tintproof.models.front_ends import SHIELD_SIDE, Shield
from tintproof.runtime.randomness import seeded_torch
from tintproof.runtime.ranks import Ranks
from tintproof.training.checkpoint import Checkpoints
from tintproof.training.loop import Trainer
from tintproof.training.recipe import resolve_recipe

SEED = 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    started = time.monotonic()
    sets = [load_data(path, "train", labeled=False) for path in args.data]
    recipe = resolve_recipe("shield", {"learning_rate": 0.004, "flip": True}, epochs=args.epochs)
    settings = {"data": [images.fingerprint for images in sets], "recipe": recipe.model_dump()}
    checkpoints = Checkpoints(args.out.parent, Ranks())
    checkpoints.begin(settings, overwrite=False)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with seeded_torch(SEED, "initial weights"):
        shield = Shield()
    prepare = Preprocessing(size=SHIELD_SIDE, mean=0, std=1, interpolation="box").geometry()
    ids = [image_id for images in sets for image_id in images.ids]
    pixels = (image for images in sets for image in stream_pixels(images, prepare, None))
    with TerminalProgress() as progress, cached_pixels(ids, None, pixels, args.out.parent, progress) as thumbnails:
        fit_shield(Trainer(SEED, torch.device("cpu"), checkpoints, progress), shield, thumbnails, recipe)
    write_weights(shield.state_dict(), args.out)
    checkpoints.discard()
    print(f"Wrote {args.out} in {(time.monotonic() - started) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
