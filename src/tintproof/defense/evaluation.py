"""Picks the images that hardening trains on and the ones that judge it, so that none is in both."""

from collections.abc import Callable
from typing import NamedTuple

from tintproof.data.imageset import ImageSet
from tintproof.data.source import EVALUATION_SPLITS, TRAINING_SPLITS, Source
from tintproof.errors import InputError

_HELD_OUT_SHARE = 0.2
_MOST_HELD_OUT = 5000
_FEWEST_TO_TRAIN_ON = 2


class Division(NamedTuple):
    training: ImageSet | None
    evaluation: ImageSet | None
    note: str


def divide(
    data: Source | None, split: str | None, eval_data: Source | None, seed: int, screen: Callable[[ImageSet], ImageSet]
) -> Division:
    """`screen` may leave out unreadable images."""
    training = None if data is None else screen(data.images(split, TRAINING_SPLITS))
    if eval_data is not None:
        evaluation = screen(eval_data.images(None, EVALUATION_SPLITS))
        note = f"Audited on {evaluation.source}."
    elif data is None or training is None:
        return Division(None, None, "Not audited: there was no data. Pass --eval-data to measure the change.")
    elif other := data.first_of(name for name in EVALUATION_SPLITS if name != str(training.split).lower()):
        evaluation = screen(data.images(other, ()))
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
    kept = training.keeping([digest not in judged for digest in training.digests()], "also among the audited images")
    if len(kept) < _FEWEST_TO_TRAIN_ON:
        raise InputError(
            f"{training.source} has too few images to train on, apart from those that the result is audited on. "
            "Give more, or leave DATA out to use the shipped shield."
        )
    return kept
