"""The pictures of a comparison: images that broke one model, and the other's answers to them."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice, zip_longest

import numpy as np

from tintproof.report import wording
from tintproof.report.changes import Retest
from tintproof.report.record import Figures
from tintproof.report.rows import RowReader
from tintproof.tasks import DETECTION, TASKS

_MOST = 6


def retests(first: Figures, second: Figures, rows: RowReader, pairs: Mapping[str, str]) -> list[Retest]:
    """From the first run's own random samples, whatever became of them. `rows` are the second run's."""
    if first.task == DETECTION.name:  # Its thumbnails have the first model's boxes on them.
        return []
    # A search tries other colors on each model.
    keys = [key for key in pairs if not first.attacks[key].search]
    keys.sort(key=lambda key: (first.attacks[key].scope not in ("field", "camera"), -first.attacks[key].harm[0]))
    in_turns = zip_longest(*(_of_attack(first, second, rows, key, pairs[key]) for key in keys[: _MOST // 2]))
    return list(islice(filter(None, chain.from_iterable(in_turns)), _MOST))


def _of_attack(first: Figures, second: Figures, rows: RowReader, key: str, other_key: str) -> Iterator[Retest]:
    result, other, task = first.attacks[key], second.attacks[other_key], TASKS[first.task]
    outcomes = rows.outcomes(other_key)
    numbers = {level.label: number for number, level in enumerate(other.sweep.levels)} if other.sweep else {}
    for example in result.examples:
        level = result.sweep.levels[example.trial] if result.sweep else None
        trial = numbers.get(level.label, -1) if level else example.trial
        image = rows.image_ids.index(example.image_id) if example.image_id in rows.image_ids else -1
        found = outcomes.take(np.flatnonzero((outcomes.images == image) & (outcomes.trials == trial)))
        if not len(found.images) or found.confidences is None:
            continue
        target = found.classes[0] if task.answer_shape else found.classes[:1]
        answer = task.in_words(found.attacked[0], target, second.provenance.model.classes)
        after = example.attacked.model_copy(update={"prediction": answer, "confidence": float(found.confidences[0])})
        condition = wording.condition(key, result.name, level)
        yield Retest(condition=condition, example=example, after=after, is_fixed=bool(found.right[0]))
