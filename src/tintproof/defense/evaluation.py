"""Picks the images that hardening trains on and the ones that judge it, so that none is in both."""

from dataclasses import replace
from typing import NamedTuple

from tintproof.data.imageset import ImageSet
from tintproof.data.sources import EVALUATION_SPLITS, TRAINING_SPLITS, Data, find_split, load_data
from tintproof.errors import InputError

_HELD_OUT_SHARE = 0.2
_MOST_HELD_OUT = 5000
_FEWEST_TO_TRAIN_ON = 2


class Division(NamedTuple):
    training: ImageSet | None
    evaluation: ImageSet | None
    note: str


def divide(data: Data | None, split: str | None, eval_data: Data | None, seed: int, labeled: bool) -> Division:
    training = None if data is None else load_data(data, split, labeled=labeled, prefer=TRAINING_SPLITS)
    if eval_data is not None:
        evaluation = load_data(eval_data, labeled=labeled)
        note = f"Audited on {evaluation.source}."
    elif data is None or training is None:
        return Division(None, None, "Not audited: there was no data. Pass --eval-data to measure the change.")
    elif other := find_split(data, tuple(name for name in EVALUATION_SPLITS if name != str(training.split).lower())):
        evaluation = load_data(data, other, labeled=labeled)
        note = f"Audited on the {other} split."
    else:
        count = min(_MOST_HELD_OUT, max(1, round(len(training) * _HELD_OUT_SHARE)))
        training, evaluation = training.hold_out(count, seed)
        note = (
            f"Audited on {count:,} images held out of hardening. The original model may have seen them in its "
            "own training, which makes the comparison unreliable; prefer --eval-data."
        )
    return Division(None if training is None else _without_copies(training, evaluation), evaluation, note)


def _without_copies(training: ImageSet, evaluation: ImageSet) -> ImageSet:
    judged = set(evaluation.digests())
    kept = training.take([position for position, digest in enumerate(training.digests()) if digest not in judged])
    if len(kept) < _FEWEST_TO_TRAIN_ON:
        raise InputError(
            f"{training.source} has too few images to train on, apart from those that the result is audited on. "
            "Give more, or leave DATA out to use the shipped shield."
        )
    copies = {"also among the audited images": len(training) - len(kept)} if len(kept) < len(training) else {}
    return replace(kept, passed_over={**kept.passed_over, **copies})
