"""What field photos say about the model: its answers on them, as they are and with their light undone."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tintproof.attacks import Attack
from tintproof.attacks.camera import Calibrated, FieldShift
from tintproof.auditing.pictures import thumbnail_jpeg
from tintproof.auditing.spec import Sample, class_matches, paired
from tintproof.calibrating import OTHER_THINGS, Survey, field_photos
from tintproof.color.matching import Match
from tintproof.color.spaces import to_float
from tintproof.data.batches import stream_batches
from tintproof.data.imageset import ImageSet
from tintproof.data.labels import LabelRules
from tintproof.data.opening import Data
from tintproof.errors import InputError, UnreadableImage
from tintproof.models.classifier import Classifier
from tintproof.options import Layout, Running, Selection
from tintproof.report.schema import FieldInfo, FieldPictures
from tintproof.report.store import Report
from tintproof.runtime.ranks import Ranks
from tintproof.stats.figures import Figure

_MOST_UNLABELED, _MOST_LABELED = 400, 2000
_ENOUGH_FOR_A_MEAN = 100


def photos_of(
    field: Data,
    model: Classifier,
    sample: Sample,
    rules: LabelRules,
    selection: Selection,
    running: Running,
    ranks: Ranks,
) -> ImageSet:
    """With their labels, if those are the model's. Their folders are often days or cameras, and no classes."""
    bit_depth = sample.images.bit_depth
    try:
        if sample.matches:
            labeled = field_photos(field, Layout(bit_depth=bit_depth), selection, running, ranks, _MOST_LABELED)
            _, photos = paired(model, labeled)
            names = class_matches(model, sample.outputs, photos, rules.within(photos))
            if names and (not model.task.needs_gallery or names.keys() <= sample.matches.keys()):
                return photos
    except UnreadableImage:
        raise
    except InputError as error:
        running.progress.setting(f"The field photos count as unlabeled. {error}")
    photos = field_photos(field, Layout(False, bit_depth=bit_depth), selection, running, ranks, _MOST_UNLABELED)
    return photos.without_labels()


@torch.no_grad()
def confidence_lost(model: Classifier, own: ImageSet, photos: ImageSet, match: Match, running: Running) -> float:
    """How much less sure a working copy is of the calibrated field photos than of the user's own images."""

    def mean_confidence(images: ImageSet, front: Callable[[Tensor], Tensor]) -> float:
        few, confidences = images.sample(_ENOUGH_FOR_A_MEAN, running.seed), []
        for batch in stream_batches(few, None, model.preprocessing.of_one_size().geometry(), 8, running.workers):
            outputs = model(front(to_float(batch.pixels.to(model.device))))
            task, targets = model.task.on_their_own(outputs)
            confidences.append(task.confidence(outputs, targets))
        return float(torch.cat(confidences).mean())

    if not match.is_shifted:
        return 0
    return max(0, mean_confidence(own, nn.Identity()) - mean_confidence(photos, match.calibration()))


def in_the_field(
    survey: Survey, photos: ImageSet, confidence_lost: float, audit: Callable[[ImageSet, Attack], Report]
) -> tuple[FieldShift, FieldInfo]:
    """`audit` runs the model on images, clean and under one attack."""
    match, lights, shift = survey.match, survey.lights, FieldShift.of(survey.match)
    # Where no shift is found, one that cannot be ruled out still says what the field could cost.
    report = audit(photos, Calibrated(match.calibration(suspected=not match.is_shifted)))
    undone = report.attacks[Calibrated.name]
    simulated = shift.render(survey.own_pixels, survey.lights_shown[:, None].to(torch.float32))
    rows = ([thumbnail_jpeg(each) for each in row] for row in (survey.own_pixels, simulated, survey.field_pixels))
    measured, calibrated = (
        None if each.score is None or each.ci95 is None else Figure(value=each.score, ci95=each.ci95)
        for each in (report.clean, undone)
    )
    return shift, FieldInfo(
        source=photos.source,
        photos=len(match.field),
        p_value=match.lights[0].p_value,
        shift=lights[0].shift,
        lights=lights,
        other_differences=[OTHER_THINGS] if match.shows_other_things else [],
        undone_photos=report.images,
        changed_when_undone=undone.flip_rate,
        changed_when_undone_ci95=undone.flip_rate_ci95,
        confidence_lost_when_undone=confidence_lost,
        measured=measured,
        calibrated=calibrated,
        pictures=FieldPictures(**dict(zip(FieldPictures.model_fields, rows, strict=True))),
    )
