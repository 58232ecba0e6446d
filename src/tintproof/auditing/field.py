"""A look at field photos: their shift in color, whether anything else differs, and what undoing the shift changes."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import softmax
from torch import Tensor

from tintproof.attacks.field import FieldShift
from tintproof.auditing.likeness import layouts_differ, log_likelihoods, outputs_differ
from tintproof.auditing.pictures import thumbnail_jpeg
from tintproof.color.camera_shift import channel_gains
from tintproof.color.illuminants import lamp_of
from tintproof.color.pixels import to_float, to_uint8
from tintproof.color.shift_estimation import Values, estimate_shift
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
from tintproof.report.schema import FieldInfo, FieldPictures, PhysicalShift
from tintproof.runtime.devices import full_precision
from tintproof.runtime.ranks import Ranks
from tintproof.stats.intervals import Design, rate

FEWEST_PHOTOS = 20

_MOST_PHOTOS = 400
# The model is asked about as many photos of each set as hold this many pixels, and at least so many.
_PIXELS_ASKED_ABOUT, _FEWEST_ASKED_ABOUT = 8_000_000, 32
_PIXELS_AT_ONCE = 1_000_000
_PICTURES = 6
_ODDS_OF_THE_ESTIMATE = 3
_LARGE_IN_COLOR = 2  # In deviations between photos.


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

    as_they_are = _outputs(model, field.pixels)
    if estimate.is_found and estimate.unexplained > 0:
        shift = _nearest_in_outputs(model, shift, own.pixels, as_they_are)

    simulated = _shifted(own.pixels, shift, shift.shift)
    undone = _outputs(model, torch.cat([to_uint8(shift.undo(to_float(part))) for part in _parts(field.pixels)]))
    # A shift changes answers too. So they must differ both with it undone in the field, and applied to our own images.
    comparisons = ((own.pixels, undone), (simulated, as_they_are))
    signs = {
        "the model sees other things in them, or in other proportions": all(
            outputs_differ(model.task, _outputs(model, ours), theirs, running.seed) for ours, theirs in comparisons
        ),
        "their scale, framing or background differs": layouts_differ(_layouts(simulated), _layouts(field.pixels)),
        "no one shift matches their colors": estimate.unexplained > _LARGE_IN_COLOR,
    }
    task, targets = model.task.on_their_own(as_they_are)
    kept = task.keeps(task.predict(undone, targets).numpy(), targets.numpy())
    changed = rate(~kept, Design(np.arange(len(undone))))
    rows = ([thumbnail_jpeg(each) for each in row[:_PICTURES]] for row in (own.pixels, simulated, field.pixels))
    info = FieldInfo(
        source=photos.source,
        photos=len(field.colors),
        p_value=estimate.p_value,
        shift=_in_physical_units(shift) if estimate.is_found else None,
        other_differences=[sign for sign, is_seen in signs.items() if is_seen],
        undone_photos=len(undone),
        changed_when_undone=changed.value,
        changed_when_undone_ci95=changed.interval,
        pictures=FieldPictures(**dict(zip(FieldPictures.model_fields, rows, strict=True))),
    )
    return Survey(shift, info)


def _sampled(model: Classifier, images: ImageSet, running: Running) -> _Sample:
    """In a random order, and with one of each set of copies."""
    preprocessing = model.preprocessing.of_one_size()
    count = max(_FEWEST_ASKED_ABOUT, _PIXELS_ASKED_ABOUT // math.prod(preprocessing.size))
    places = np.argsort(images.sample_order(running.seed))
    colors, signatures, kept = [], [], {}
    for place, pixels in zip(places, stream_pixels(images, preprocessing.geometry(), running.workers), strict=True):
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


def _nearest_in_outputs(model: Classifier, shift: FieldShift, own: Tensor, field: Tensor) -> FieldShift:
    """Where no shift fits the colors well, several fit about as badly. The model can tell which is most like the field.

    Each guess is weighted by how likely it makes the outputs on the field photos, `field`. No label is needed.
    """
    own = own[: max(_FEWEST_ASKED_ABOUT, _PIXELS_AT_ONCE // own[0, 0].numel())]
    guesses = np.array([guess.parameters for guess in shift.guesses()])
    simulated = [_outputs(model, _shifted(own, shift, guess)) for guess in guesses]
    evidence = log_likelihoods(model.task, simulated, field)
    evidence[0] += math.log(_ODDS_OF_THE_ESTIMATE)
    weights = softmax(evidence)
    return replace(shift, shift=tuple((weights @ guesses).round(4).tolist()))


def _shifted(pixels: Tensor, shift: FieldShift, settings: ArrayLike) -> Tensor:
    return torch.cat([shift.render(part, torch.tensor(np.array([settings])).float()) for part in _parts(pixels)])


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
