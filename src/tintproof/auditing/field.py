"""A look at field photos: their shift in color, whether anything else differs, and what undoing the shift changes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tintproof.attacks.field import FieldShift
from tintproof.auditing.pictures import thumbnail_jpeg
from tintproof.color.camera_shift import channel_gains
from tintproof.color.illuminants import lamp_of
from tintproof.color.pixels import to_float, to_uint8
from tintproof.color.shift_estimation import Values, estimate_shift, permutation_p_value
from tintproof.color.signatures import signatures_of
from tintproof.color.statistics import color_samples, layout_statistics
from tintproof.data.batches import stream_pixels, without_unreadable
from tintproof.data.imageset import ImageSet
from tintproof.data.layout import Layout
from tintproof.data.sources import Data, open_data
from tintproof.data.splits import FOR_EVALUATION
from tintproof.duplicates import duplicate_sets
from tintproof.errors import InputError
from tintproof.models.classifier import Classifier
from tintproof.options import Running, Selection
from tintproof.report.record import FieldInfo, FieldPictures, PhysicalShift
from tintproof.report.statistics import Design, rate
from tintproof.runtime.devices import full_precision
from tintproof.runtime.ranks import Ranks

FEWEST_PHOTOS = 20

_MOST_PHOTOS = 400
# The model is asked about as many photos of each set as hold this many pixels, and at least so many.
_PIXELS_ASKED_ABOUT, _FEWEST_ASKED_ABOUT = 8_000_000, 32
_PIXELS_AT_ONCE = 1_000_000
_PICTURES = 6
# Content differs if the difference is both sure and large: in deviations between photos, or a share of their variance.
_SURE = 0.005
_LARGE_IN_COLOR, _LARGE_IN_LAYOUT, _LARGE_IN_ANSWERS = 1.5, 0.3, 0.04


class Survey(NamedTuple):
    shift: FieldShift
    info: FieldInfo


class _Sample(NamedTuple):
    colors: Tensor
    pixels: Tensor  # Of the first few.


def survey_field(
    model: Classifier, images: ImageSet, field: Data, selection: Selection, running: Running, ranks: Ranks
) -> Survey:
    """`model` is a working copy. The labels of both sets, and any pairing between them, play no part."""
    source = open_data(field, Layout(labeled=False, bit_depth=images.bit_depth), progress=running.progress)
    photos = source.images(source.split_for(FOR_EVALUATION) or min(source.splits, default=None))
    photos = photos.sample(_MOST_PHOTOS, running.seed)
    if selection.skip_unreadable:
        photos = without_unreadable(photos, running.workers, running.progress, ranks)
    running.progress.setting(f"Field photos: {photos}")
    return ranks.from_leader(lambda: _survey(model, images.sample(_MOST_PHOTOS, running.seed), photos, running))


def _survey(model: Classifier, images: ImageSet, photos: ImageSet, running: Running) -> Survey:
    running.progress.start("Measuring the field's shift", len(images) + len(photos))
    field, own = (_sampled(model, each, running) for each in (photos, images))
    estimate = estimate_shift(own.colors, field.colors, running.seed)
    shift = FieldShift.of(estimate)

    simulated = torch.cat([shift.render(part, torch.tensor([shift.shift])) for part in _parts(own.pixels)])
    undone = torch.cat([to_uint8(shift.undo(to_float(part))) for part in _parts(field.pixels)])
    outputs = [_outputs(model, each) for each in (own.pixels, undone, simulated, field.pixels)]
    differences = list(_differences_in_answers(model, outputs, running.seed))
    if _largest_gap(*(_layouts(each) for each in (simulated, field.pixels))) > _LARGE_IN_LAYOUT:
        differences.append("their scale, framing or background differs")
    if estimate.unexplained > _LARGE_IN_COLOR:
        differences.append("no one shift matches their colors")

    with_shift, without = model.task.predict(outputs[3]).numpy(), model.task.predict(outputs[1]).numpy()
    changed = rate(~model.task.score(with_shift, without), Design(np.arange(len(undone))))
    rows = ([thumbnail_jpeg(each) for each in row[:_PICTURES]] for row in (own.pixels, simulated, field.pixels))
    info = FieldInfo(
        source=photos.source,
        photos=len(field.colors),
        p_value=estimate.p_value,
        shift=_in_physical_units(shift) if estimate.is_found else None,
        other_differences=differences,
        undone_photos=len(undone),
        changed_when_undone=changed.value,
        changed_when_undone_ci95=changed.interval,
        pictures=FieldPictures(**dict(zip(FieldPictures.model_fields, rows, strict=True))),
    )
    return Survey(shift, info)


def _sampled(model: Classifier, images: ImageSet, running: Running) -> _Sample:
    """In a random order, and with one of each set of copies."""
    count = max(_FEWEST_ASKED_ABOUT, _PIXELS_ASKED_ABOUT // math.prod(model.preprocessing.size))
    places = np.argsort(images.sample_order(running.seed))
    colors, signatures, kept = [], [], {}
    for place, pixels in zip(
        places, stream_pixels(images, model.preprocessing.geometry(), running.workers), strict=True
    ):
        colors.append(color_samples(pixels[None]))
        signatures.append(signatures_of(pixels[None]))
        if place < count:
            kept[place] = pixels
        running.progress.advance()
    _, distinct = np.unique(duplicate_sets(np.vstack(signatures)), return_index=True)
    if len(distinct) < FEWEST_PHOTOS:
        copies = f", of which {len(distinct)} are different" if len(distinct) < len(images) else ""
        raise InputError(
            f"--field compares two sets of at least {FEWEST_PHOTOS} different photos, and {images.source} has "
            f"{len(images)}{copies}. Add {FEWEST_PHOTOS - len(distinct)} more; 50 make a good estimate."
        )
    return _Sample(torch.cat(colors)[distinct], torch.stack([kept[place] for place in sorted(kept)]))


def _differences_in_answers(model: Classifier, outputs: list[Tensor], seed: int) -> Iterator[str]:
    """A shift changes answers too. So they must differ both with it undone in the field, and applied to our own."""
    own, undone, simulated, field = (model.task.profile(each).nan_to_num().double().numpy() for each in outputs)
    if _means_differ(own, undone, seed) and _means_differ(simulated, field, seed):
        yield "the model sees other things in them, or in other proportions"


def _means_differ(one: Values, other: Values, seed: int) -> bool:
    pooled = np.vstack([one, other])
    variance = pooled.var(0).sum()
    distance = np.square(one.mean(0) - other.mean(0)).sum() - variance * (1 / len(one) + 1 / len(other))
    p_value = permutation_p_value(pooled - pooled.mean(0), len(one), np.random.default_rng(seed))
    return bool(p_value <= _SURE and distance > _LARGE_IN_ANSWERS * variance)


def _largest_gap(one: Values, other: Values) -> float:
    """Between the means of any statistic, beyond what three standard errors of sampling could leave."""
    errors = np.sqrt(one.var(0) / len(one) + other.var(0) / len(other))
    deviations = np.sqrt((one.var(0) + other.var(0)) / 2) + 0.02
    return float(((np.abs(one.mean(0) - other.mean(0)) - 3 * errors) / deviations).max())


def _in_physical_units(shift: FieldShift) -> PhysicalShift:
    kelvin, tint, stops = lamp_of(channel_gains(torch.tensor(shift.shift)))
    gamma, saturation, hue, haze = shift.shift[3:]
    return PhysicalShift(
        kelvin=round(kelvin),
        tint=round(tint, 4),
        stops=round(stops, 2),
        power=round(math.exp(gamma), 2),
        factor=round(math.exp(saturation), 2),
        degrees=round(math.degrees(hue), 1),
        haze=haze,
    )


@torch.no_grad()
def _outputs(model: Classifier, pixels: Tensor) -> Tensor:
    with full_precision(device := model.mean.device):
        return torch.cat([model(to_float(part.to(device))).cpu() for part in _parts(pixels)])


def _layouts(pixels: Tensor) -> Values:
    return np.vstack([layout_statistics(to_float(part)) for part in _parts(pixels)])


def _parts(pixels: Tensor) -> list[Tensor]:
    return list(pixels.split(max(1, _PIXELS_AT_ONCE // pixels[0, 0].numel())))
