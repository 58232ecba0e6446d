"""The images that hardening trains on, chooses on and reports on. No image, copy or group is in two of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tintproof.data.batches import Prepare, signatures_in, without_unreadable
from tintproof.data.imageset import ImageSet
from tintproof.data.source import FOR_EVALUATION, FOR_TRAINING, Source
from tintproof.duplicates import Signatures, among
from tintproof.errors import InputError
from tintproof.options import Running, Selection
from tintproof.runtime.files import public_name
from tintproof.runtime.ranks import Ranks

_HELD_OUT_SHARE = 0.2
_AUDITED = "also among the audited images"
_MOST_TO_REPORT_ON, _MOST_TO_CHOOSE_ON = 5000, 1000
_FEWEST_TO_TRAIN_ON, _FEWEST_TO_CHOOSE_ON = 2, 20


class Splits(NamedTuple):
    training: ImageSet
    choosing: ImageSet
    report: ImageSet
    is_unseen: bool  # Whether the model itself cannot have trained on `choosing`.
    note: str


@dataclass(frozen=True)
class Splitter:
    prepare: Prepare
    selection: Selection
    running: Running
    ranks: Ranks
    _known: dict[tuple[object, int], Signatures] = field(default_factory=dict)

    def split(self, data: Source, eval_data: Source | None, most: int | None) -> Splits:
        """`most` limits the training images."""
        seed, training = self.running.seed, data.images(self.selection.split, FOR_TRAINING)
        test, validation = (
            None if name == training.split else name
            for name in (data.split_for(["test"]), data.split_for(["validation"]))
        )
        if eval_data is not None:
            report = eval_data.images(None, FOR_EVALUATION)
            note = f"Audited on {public_name(report.source)}."
        elif test or validation:
            report, validation = data.images(test or validation), test and validation
            note = f"Audited on the {report.split} split."
            if report.label_kind is None and validation:  # As in a competition, whose test labels are secret.
                report, note, validation = data.images(validation), f"Audited on the {validation} split.", None
        else:
            training, report = training.hold_out(_a_fifth(training, _MOST_TO_REPORT_ON), seed)
            note = (
                f"Audited on {len(report):,} images held out of hardening. The original model may have seen them in "
                "its own training, which makes the comparison unreliable; prefer --eval-data."
            )
        report = self.screened(report)
        sample = self.screened(training.sample(most, seed))
        training = self._enough(self._without(sample, report))
        if 2 * training.passed_over.get(f"of a group that is {_AUDITED}", 0) > len(sample):
            raise InputError(
                f"Most of the training images of {training.source} are of a patient, video or other group that is in "
                "both splits, so neither the fix nor its audit could be trusted. Split the data by group."
            )

        if validation:
            choosing = self._without(self.screened(data.images(validation).sample(_MOST_TO_CHOOSE_ON, seed)), report)
            if len(choosing) >= _FEWEST_TO_CHOOSE_ON:
                training = self._enough(self._without(training, choosing))
                return Splits(training, choosing, report, True, f"Chosen on the {validation} split. {note}")
        if len(training) >= _FEWEST_TO_CHOOSE_ON:
            # Under another key than the report's images, which came first under the seed's own.
            kept, choosing = training.hold_out(_a_fifth(training, _MOST_TO_CHOOSE_ON), seed + 1)
            if len(kept := self._without(kept, choosing, "also among the images to choose on")) >= len(choosing):
                return Splits(kept, choosing, report, False, f"Chosen by how far the clean outputs moved. {note}")
        return Splits(training, training, report, False, note)

    def screened(self, images: ImageSet) -> ImageSet:
        if not self.selection.skip_unreadable or not len(images):
            return images
        return without_unreadable(images, self.running.workers, self.running.progress, self.ranks)

    def signatures(self, images: ImageSet) -> Signatures:
        """Each image is decoded for this only once, however its set is split afterward."""
        keys = [(images.reader, row) for row in images.rows.tolist()]
        if missing := [at for at, key in enumerate(keys) if key not in self._known]:
            found = signatures_in(images.take(missing), self.prepare, self.running, self.ranks)
            self._known.update(zip((keys[at] for at in missing), found, strict=True))
        return np.stack([self._known[key] for key in keys])

    def _without(self, images: ImageSet, others: ImageSet, why: str = _AUDITED) -> ImageSet:
        if not len(images):
            return images
        is_copy = among(self.signatures(images), self.signatures(others))
        images = images.keeping((~is_copy).tolist(), why)
        # Two data sets may well both number their patients from 1.
        shared = set(others.groups or ()) - {""} if images.source == others.source else set()
        return images.keeping([group not in shared for group in images.groups or ()], f"of a group that is {why}")

    def _enough(self, training: ImageSet) -> ImageSet:
        if len(training) < _FEWEST_TO_TRAIN_ON:
            raise InputError(
                f"{training.source} has too few images to train on, apart from those that the result is audited on "
                "and their copies. Give more, and keep each patient, video or other group out of both splits."
            )
        return training


def _a_fifth(images: ImageSet, most: int) -> int:
    return min(most, max(1, round(len(images) * _HELD_OUT_SHARE)))
