"""What test_ranks.py starts under torchrun. One launch does several things, since each costs seconds."""

import os
import signal
import sys
from pathlib import Path

from toys import COLORS, PLAIN, Gains, color_model

import tintproof
from tintproof.auditing import runner
from tintproof.training import loop as training_loop

ATTACKS = ["ccp-fixed", "ccp-variable", "hue:images=12", "mix-search:eps=0.3,images=7", "universal-mix:images=9"]
RECIPE = {"epochs": 3, "batch_size": 12}


class Dying(tintproof.Progress):
    """Kills the last rank after this many steps."""

    def __init__(self, steps):
        self.left = steps

    def start(self, stage, total, done=0):
        self.counting = stage != "Decoding"

    def advance(self, steps=1):
        self.left -= steps * self.counting
        if self.left < 0 and os.environ["RANK"] == "2":
            os.kill(os.getpid(), signal.SIGKILL)


def audit(data, out, **options):
    return tintproof.audit(color_model(), data, out, attacks=ATTACKS, batch_size=1, resume=True, **options)


def train(data, out, **options):
    return tintproof.train("cifar_resnet20", data, out, recipe=RECIPE, preprocessing={"size": 8}, **options)


def harden(data, out):
    model = tintproof.load_model(Gains(), preprocessing=PLAIN, classes=COLORS)
    return tintproof.harden(model, data, out=out, method="finetune", augment="exposure:stops=1", epochs=2).model


def everything(data, out):
    audit(data, out / "audit")
    audit(data, out / "two-images", limit=2)
    fingerprint = train(data, out / "trained").fingerprint()
    (out / f"rank-{os.environ['RANK']}.txt").write_text(fingerprint)
    harden(data, out / "hardened")


if __name__ == "__main__":
    runner.SECONDS_BETWEEN_SAVES = training_loop.SECONDS_BETWEEN_CHECKPOINTS = 0
    job, data, out = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    if job == "die-auditing":
        audit(data, out / "audit", progress=Dying(0))  # The first stage has no unit for it, and is saved.
    elif job == "die-training":
        train(data, out / "trained", progress=Dying(4))
    else:
        everything(data, out)
