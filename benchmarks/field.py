"""How well --field predicts what real lights and labs do to a model, and what calibrating and hardening win back.

    python benchmarks/field.py DATA [predictions] [calibration] [false-alarms] [hardening] [--draws 5]

DATA is laid out as CONTRIBUTING.md describes. A prediction sees 100 of the scored photos, without their labels. A fix
sees only photos of other scenes.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from subjects import REAL_SHIFTS, malaria_model, real_light_model
from torch import Tensor, nn

import tintproof
from tintproof import Classifier
from tintproof.color.matching import Match, PhotoColors
from tintproof.data.batches import stream_pixels
from tintproof.data.imageset import ImageSet

PHOTOS = 100


class Case(NamedTuple):
    name: str
    model: Classifier
    home: Path
    scored: ImageSet
    others: ImageSet  # Unlabeled, from the same light.


def cases(data: Path, with_malaria: bool = True) -> Iterator[Case]:
    for name, shifts in REAL_SHIFTS.items():
        folder = data / "real-light" / name
        for shift in shifts:
            others = tintproof.load_data(folder / f"{shift}-field.zip", labeled=False)
            scored = tintproof.load_data(folder / f"{shift}.zip")
            yield Case(f"{name}, {shift}", real_light_model(folder), folder / "home.zip", scored, others)
    for own, other in (("blue", "pink"), ("pink", "blue")) if with_malaria else ():
        there = data / f"malaria/{other}.zip"
        scored, others = tintproof.load_data(there, "test"), tintproof.load_data(there, "train", labeled=False)
        yield Case(f"malaria, {own} to {other}", malaria_model(data, own), data / f"malaria/{own}.zip", scored, others)


def pixels_of(model: Classifier, images: ImageSet) -> Tensor:
    return torch.stack(list(stream_pixels(images, model.preprocessing.geometry(), None)))


@torch.no_grad()
def answers(model: Classifier, images: ImageSet, front: Callable[[Tensor], Tensor] | None = None) -> np.ndarray:
    front = front or nn.Identity()
    return torch.cat([model(front(part / 255)).argmax(1) for part in pixels_of(model, images).split(32)]).numpy()


def accuracy(model: Classifier, images: ImageSet, front: Callable[[Tensor], Tensor] | None = None) -> float:
    labels = [model.classes.index(images.class_names[label]) for label in images.labels]
    return 100 * float((answers(model, images, front) == labels).mean())


def predictions(data: Path, draws: int) -> Iterator[str]:
    def row(name: str, model: Classifier, home: object, there: ImageSet, truth: float) -> str:
        values, intervals = [], []
        for draw in range(draws):
            photos = there.without_labels().sample(PHOTOS, 100 + draw)
            result = tintproof.audit(model, home, field=photos, attacks="identity", seed=draw).attacks["field"]
            values.append(100 * (result.score if result.ci95 else result.flip_rate))
            intervals.append([100 * end for end in result.ci95 or result.flip_rate_ci95])
        covered = sum(low <= truth <= high for low, high in intervals)
        error, widest = fmean(abs(each - truth) for each in values), np.diff(intervals).max()
        span = f"{min(values):.0f} to {max(values):.0f}"
        return f"| {name} | {truth:.1f} | {span} | {error:.1f} | {covered} of {draws} | {widest:.0f} |"

    yield "| | Real | Predicted | Mean error | Covered | Widest |"
    for name, model, home, scored, _ in cases(data):
        yield row(name, model, home, scored, accuracy(model, scored))
    model = tintproof.load_model("resnet18.a1_in1k")
    neutral, warm = (tintproof.load_data(data / f"lamps/{name}.zip", labeled=False) for name in ("neutral", "warm"))
    # Other objects on each side, since real field photos have no pairs.
    neutral_others, neutral, warm = neutral.take(range(150)), neutral.take(range(150, 400)), warm.take(range(150, 400))
    yield row(
        "lamps, flips", model, neutral_others, warm, 100 * (answers(model, warm) != answers(model, neutral)).mean()
    )


def calibration(data: Path, draws: int) -> Iterator[str]:
    yield "| | At home | As given | Calibrated | Seconds, with decoding |"
    for name, model, home, scored, others in cases(data):
        started = time.perf_counter()
        fixes = [tintproof.calibrate(home, others.sample(PHOTOS, draw), seed=draw) for draw in range(draws)]
        seconds, at_home = (time.perf_counter() - started) / draws, accuracy(model, tintproof.load_data(home, "test"))
        after = fmean(accuracy(model, scored, fix) for fix in fixes)
        yield f"| {name} | {at_home:.1f} | {accuracy(model, scored):.1f} | {after:.1f} | {seconds:.1f} |"


def false_alarms(data: Path, draws: int) -> Iterator[str]:
    """Two samples of one set."""
    model = malaria_model(data, "blue")
    homes = (f"real-light/{name}/home.zip" for name in REAL_SHIFTS)
    for name in ("cifar10", "groceries/photos.zip", "malaria/blue.zip", *homes):
        colors = PhotoColors.of([pixels_of(model, tintproof.load_data(data / name, "test").sample(1500, 0))])
        orders = (torch.from_numpy(np.random.default_rng(draw).permutation(len(colors))) for draw in range(10 * draws))
        matches = [Match(colors[each[PHOTOS : PHOTOS + 400]], colors[each[:PHOTOS]]) for each in orders]
        found = sum(each.is_shifted or each.shows_other_things for each in matches)
        yield f"{name}: a difference was found in {found} of {len(matches)} draws."


def hardening(data: Path, draws: int) -> Iterator[str]:
    yield "| | As given | Hardened for it | At home | Under the other light | Seconds |"
    every = list(cases(data, with_malaria=False))
    for name, model, home, scored, others in every:
        sets = [scored, tintproof.load_data(home, "test")]
        sets += [each.scored for each in every if each.home == home and each.name != name]
        results, started = [], time.perf_counter()
        for draw in range(draws):
            with TemporaryDirectory() as folder:
                hardened = tintproof.harden(model, home, field=others, out=folder, seed=draw).model
            results.append([accuracy(hardened, each) for each in sets])
        cells = [f"{each:.1f}" for each in np.mean(results, 0)] + [""] * (3 - len(sets))
        seconds = (time.perf_counter() - started) / draws
        yield f"| {name} | {accuracy(model, scored):.1f} | {' | '.join(cells)} | {seconds:.0f} |"


if __name__ == "__main__":
    parts = {
        "predictions": predictions,
        "calibration": calibration,
        "false-alarms": false_alarms,
        "hardening": hardening,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--draws", type=int, default=5)
    arguments = parser.parse_args()
    for part in arguments.parts:
        for line in parts[part](arguments.data, arguments.draws):
            print(line, flush=True)
