"""How well --field predicts what real lamps and slides do to a model, and what hardening for them gains.

    python benchmarks/field.py DATA [forms] [predictions] [false-alarms] [hardening]

DATA is laid out as CONTRIBUTING.md describes. The estimator's constants were set on every third of the lamps' objects
and on training splits, and no figure here is from those.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
import torch
from scipy.optimize import least_squares
from subjects import groceries_model, malaria_model
from torch import Tensor

import tintproof
from tintproof import Classifier
from tintproof.attacks.camera import WhiteBalance
from tintproof.color.camera_shift import shifted
from tintproof.color.illuminants import lighting_matrix
from tintproof.color.pixels import affine, to_float, to_uint8
from tintproof.color.shift_estimation import estimate_shift
from tintproof.color.spaces import from_linear, to_linear
from tintproof.color.statistics import black_level_of, color_samples
from tintproof.data.batches import stream_pixels
from tintproof.data.imageset import ImageSet

PHOTOS, DRAWS = 50, 5
PERIODS = (("blue", "pink"), ("pink", "blue"))
DEVELOPMENT_OBJECTS, SCORED_OBJECTS = range(0, 400, 3), [number for number in range(400) if number % 3]


def lamp(data: Path, name: str, objects: range | list[int]) -> ImageSet:
    return tintproof.load_data(data / f"lamps/{name}.zip", labeled=False).take(objects)


def pixels_of(model: Classifier, images: ImageSet) -> Tensor:
    return torch.stack(list(stream_pixels(images, model.preprocessing.geometry(), None)))


@torch.no_grad()
def answers(model: Classifier, pixels: Tensor) -> Tensor:
    return torch.cat([model.task.predict(model(to_float(part))) for part in pixels.split(16)])


def percent(hits: Tensor) -> float:
    return 100 * float(hits.float().mean())


def accuracy(model: Classifier, images: ImageSet, change: Callable[[Tensor], Tensor] = lambda each: each) -> float:
    """These data sets list their classes in their model's order."""
    return percent(answers(model, change(pixels_of(model, images))) == torch.tensor(images.labels))


def forms(data: Path) -> Iterator[str]:
    """Each form of shift is fitted to paired pixels of the development objects, and tried on the others."""
    model = tintproof.load_model("resnet18.a1_in1k")
    before, after = (
        to_float(color_samples(pixels_of(model, lamp(data, name, DEVELOPMENT_OBJECTS)))) for name in ("neutral", "warm")
    )
    neutral, warm = (pixels_of(model, lamp(data, name, SCORED_OBJECTS)) for name in ("neutral", "warm"))
    clean, black = answers(model, neutral), black_level_of(before)
    real = answers(model, warm) != clean

    def by_matrix(images: Tensor, matrix: Tensor) -> Tensor:
        return from_linear(affine(to_linear(images), matrix))

    def sweep(images: Tensor, values: Tensor) -> Tensor:
        mireds, tint, stops = values.tolist()
        return by_matrix(images, lighting_matrix(1e6 / (154 + 100 * mireds), tint / 100) * 2**stops)

    def padded(values: Tensor) -> Tensor:
        return torch.cat([values, torch.zeros(7 - len(values))])[None]

    candidates = {
        "The white-balance and exposure sweeps": (3, sweep),
        "A gain for each channel": (3, lambda images, values: shifted(images, padded(values), 0 * black)),
        "A full matrix": (9, lambda images, values: by_matrix(images, torch.eye(3) + values.view(3, 3))),
        "Gains and a tone curve": (4, lambda images, values: shifted(images, padded(values), 0 * black)),
        "Gains above the black level": (3, lambda images, values: shifted(images, padded(values), black)),
    }
    yield f"The real lamp flips {percent(real):.1f}%."
    noise = torch.randn(neutral.shape, generator=torch.Generator().manual_seed(0)) / 255
    yield f"Noise of one level flips {percent(answers(model, to_uint8(to_float(neutral) + noise)) != clean):.1f}%."
    for name, (count, form) in candidates.items():
        fit = least_squares(
            lambda values, form=form: (form(before, torch.tensor(values).float()) - after).flatten().double().numpy(),
            np.full(count, 0.05),
            diff_step=0.05,
            max_nfev=12,
        )
        made = torch.cat([to_uint8(form(to_float(part), torch.tensor(fit.x).float())) for part in neutral.split(16)])
        flips, error = answers(model, made) != clean, (made.float() - warm).square().mean().sqrt()
        yield f"| {name} | {error:.2f} | {percent(flips):.1f} | {percent(real[flips]):.0f} |"


def predictions(data: Path) -> Iterator[str]:
    def row(name: str, model: Classifier, own: ImageSet, field: ImageSet, truth: float) -> str:
        values, intervals, flagged = [], [], 0
        for draw in range(DRAWS):
            photos = field.without_labels().sample(PHOTOS, 100 + draw)
            report = tintproof.audit(model, own, field=photos, attacks="identity", seed=draw)
            result = report.attacks["field"]
            values.append(100 * (result.accuracy or result.flip_rate))
            intervals.append([100 * end for end in result.ci95 or result.flip_rate_ci95])
            flagged += bool(report.field.other_differences)
        covered = sum(low <= truth <= high for low, high in intervals)
        error, width = fmean(abs(each - truth) for each in values), np.median(np.diff(intervals))
        predicted = ", ".join(f"{each:.1f}" for each in values)
        return f"| {name} | {truth:.1f} | {predicted} | {error:.1f} | {covered} of {DRAWS} | {width:.0f} | {flagged} |"

    yield "| | Real | Predicted | Mean error | Covered | Width | More than color |"
    for own, other in PERIODS:
        model = malaria_model(data, own)
        images, field = (tintproof.load_data(data / f"malaria/{each}.zip", "test") for each in (own, other))
        yield row(f"{own} to {other}", model, images, field, accuracy(model, field))
    model = tintproof.load_model("resnet18.a1_in1k")
    neutral, warm = (lamp(data, name, SCORED_OBJECTS) for name in ("neutral", "warm"))
    flips = answers(model, pixels_of(model, warm)) != answers(model, pixels_of(model, neutral))
    yield row("lamps", model, neutral, warm, percent(flips))


def false_alarms(data: Path) -> Iterator[str]:
    """Two samples of one set, and then how long an estimate takes where there is a shift."""
    model = malaria_model(data, "blue")
    samples = {}
    for name in ("cifar10", "groceries/photos.zip", "malaria/blue.zip", "malaria/pink.zip"):
        colors = samples[name] = color_samples(
            pixels_of(model, tintproof.load_data(data / name, "test").sample(1500, 0))
        )
        orders = (np.random.default_rng(draw).permutation(len(colors)) for draw in range(50))
        found = sum(estimate_shift(colors[each[PHOTOS:400]], colors[each[:PHOTOS]], 0).is_found for each in orders)
        yield f"{name}: a shift was found in {found} of 50 draws."
    started = time.perf_counter()
    estimate_shift(samples["malaria/blue.zip"][:400], samples["malaria/pink.zip"][::30], 0)
    yield f"An estimate takes {time.perf_counter() - started:.1f} s."


def hardening(data: Path) -> Iterator[str]:
    def row(name: str, model: Classifier, own: object, photos: object, score: Callable[[Classifier], float]) -> str:
        with TemporaryDirectory() as folder:
            try:
                after = f"{score(tintproof.harden(model, own, field=photos, out=Path(folder) / 'model').model):.1f}"
            except tintproof.NoSafeModel as refusal:
                after = f"kept as it is: {refusal}"
        return f"| {name} | {score(model):.1f} | {after} |"

    for own, other in PERIODS:
        field = tintproof.load_data(data / f"malaria/{other}.zip", "test")
        photos = tintproof.load_data(data / f"malaria/{other}.zip", "train", labeled=False).sample(PHOTOS, 0)
        model, images = malaria_model(data, own), data / f"malaria/{own}.zip"
        yield row(f"{own} to {other}", model, images, photos, lambda each, field=field: accuracy(each, field))

    def under_a_bulb(pixels: Tensor) -> Tensor:
        return WhiteBalance().render(pixels, (lighting_matrix(3300, 0.01) / 2).expand(len(pixels), 3, 3))

    model, images = groceries_model(data), tintproof.load_data(data / "groceries/photos.zip", "test")
    photos, others = (
        under_a_bulb(pixels_of(model, images.sample(PHOTOS, 0))),
        images.take(images.sample_order(0)[PHOTOS:]),
    )
    yield f"Without the bulb, the groceries score {accuracy(model, others):.1f}."
    yield row(
        "groceries", model, data / "groceries/photos.zip", photos, lambda each: accuracy(each, others, under_a_bulb)
    )

    model = tintproof.load_model("resnet18.a1_in1k")
    neutral, warm = (pixels_of(model, lamp(data, name, SCORED_OBJECTS)) for name in ("neutral", "warm"))
    own, photos = lamp(data, "neutral", DEVELOPMENT_OBJECTS), lamp(data, "warm", DEVELOPMENT_OBJECTS).sample(PHOTOS, 0)
    yield row("lamps", model, own, photos, lambda each: percent(answers(each, warm) != answers(each, neutral)))


if __name__ == "__main__":
    parts = {"forms": forms, "predictions": predictions, "false-alarms": false_alarms, "hardening": hardening}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    for part in arguments.parts:
        for line in parts[part](arguments.data):
            print(line, flush=True)
