"""Two runs side by side: joining their images and attacks, and what changed between them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from statistics import fmean

import numpy as np

from tintproof.errors import InputError
from tintproof.report import wording
from tintproof.report.html import comparison_page, in_a_frame
from tintproof.report.schema import AttackResult, Changes, Figures, Retest
from tintproof.report.store import Report, load_report, open_rows, published_ids
from tintproof.report.summary import summary_of_change
from tintproof.runtime.files import PathLike
from tintproof.runtime.text import plain
from tintproof.stats.figures import DECISIVE, conditions_in
from tintproof.stats.intervals import Indices, rate
from tintproof.stats.rows import Outcomes, Rows
from tintproof.stats.scores import change_between, changes_by_class, paired, worst_against_worst
from tintproof.tasks import TASKS

_MOST_RETESTS = 6


class Comparison(Changes):
    """The result of `compare`."""

    def __repr__(self) -> str:
        summary = summary_of_change(self)
        return "\n".join(plain(line).plain for line in (summary.headline, *summary.details))

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return in_a_frame(comparison_page(self))


@dataclass(frozen=True)
class _Run:
    """`shared` gives each image of the run its number among those that both runs have, or -1."""

    report: Report
    rows: Rows
    shared: Indices

    def clean(self) -> Outcomes:
        return self._renumbered(self.rows.outcomes())

    def conditions(self, key: str) -> dict[str, Outcomes]:
        """An attack's rows by the label of their strength, which is empty if it has none."""
        result = self.report.attacks[key]
        outcomes = self._renumbered(self.rows.outcomes(key, result.randomness == "shared"))
        if result.randomness == "estimated":  # The first trial was the estimate, and the others showed its error.
            outcomes = outcomes.take(np.flatnonzero(outcomes.trials == 0))
        if not result.sweep:
            return {"": replace(outcomes, tail=result.tail)}
        levels = result.sweep.levels
        return {
            levels[at].label: replace(part, trials=np.zeros_like(part.trials), tail=levels[at].tail)
            for at, part in outcomes.split_by(outcomes.trials)
        }

    def _renumbered(self, outcomes: Outcomes) -> Outcomes:
        kept = outcomes.take(np.flatnonzero(self.shared[outcomes.images] >= 0))
        return replace(kept, images=self.shared[kept.images])


def compare(before: PathLike, after: PathLike) -> Comparison:
    """Compare two run folders, image by image. Runs that differ in data, seed or attack settings are refused."""
    runs = f"{before} and {after}"
    first, second = _joined_runs(before, after)
    pairs = dict(_paired_attacks(first.report, second.report, runs))

    attacks, levels = {}, {}
    for old_key, new_key in list(pairs.items()):
        old, new = first.conditions(old_key), second.conditions(new_key)
        common = {label: pair for label in old if label in new and (pair := paired(old[label], new[label]))}
        changes = {label: change_between(*pair, among=len(common)) for label, pair in common.items()}
        if not changes:
            del pairs[old_key]
        elif first.report.attacks[old_key].sweep:
            levels[old_key], attacks[old_key] = changes, worst_against_worst(common, changes)
        else:
            attacks[old_key] = changes[""]
    if not attacks:
        raise InputError(f"{runs} attacked no image in common. Audit both with the same --limit.")

    clean = paired(first.clean(), second.clean())
    assert clean is not None
    titles, labeled = first.report.provenance.model.classes, first.report.labeled
    changed = None
    # Without labels, an embedding's answers are images, which two runs number differently.
    # Nor do rows hold masks.
    if titles and titles == second.report.provenance.model.classes and clean[0].task.label_kind != "masks":
        changed = rate(~clean[0].task.keeps(clean[1].clean, clean[0].clean), clean[0].design)
    per_class = changes_by_class(*clean, _same_classes(first.report, second.report)) if labeled else {}
    leading = [key for key in attacks if key in first.report.decisive or first.report.attacks[key].named]
    return Comparison(
        before=first.report.provenance,
        after=second.report.provenance,
        images=clean[0].image_count,
        measure="flip_rate" if not labeled else "score" if clean[0].task.answer_shape else "accuracy",
        score_name=first.report.score_name,
        clean=change_between(*clean) if labeled else None,
        clean_per_class={titles[label]: change for label, change in per_class.items()},
        clean_answers_changed=changed and changed.value,
        clean_answers_changed_ci95=changed and changed.interval,
        attacks=attacks,
        levels=levels,
        further={
            key: _further_changes(first.report.attacks[key], second.report.attacks[pairs[key]]) for key in attacks
        },
        leading=leading or list(attacks),
        in_words={each.name: wording.under(each) for each in conditions_in(first.report.attacks)},
        verdicts=(first.report.verdict, second.report.verdict),
        retests=_retests(first.report, second.report, second.rows, pairs),
        unpaired=[key for key in first.report.attacks if key not in pairs]
        + [key for key in second.report.attacks if key not in pairs.values()],
    )


def _same_classes(first: Report, second: Report) -> dict[int, int]:
    """From one model's outputs to the other's, by the data's names for them. Their order may differ."""
    old, new = (report.provenance.data.class_matches for report in (first, second))
    return {output: new[name] for name, output in old.items() if name in new}


def _further_changes(old: AttackResult, new: AttackResult) -> dict[str, float]:
    return {name: fmean(new.at_each_strength(name)) - fmean(old.at_each_strength(name)) for name in old.further}


def _joined_runs(before: PathLike, after: PathLike) -> tuple[_Run, _Run]:
    reports = load_report(before), load_report(after)
    old, new = (report.provenance for report in reports)
    if reports[0].task != reports[1].task:
        raise InputError(
            f"{before} is of {reports[0].task}, and {after} of {reports[1].task}. Compare runs of one task."
        )
    for name in ("seed", "trials", "restrict_classes"):
        if (one := getattr(old.settings, name)) != (other := getattr(new.settings, name)):
            option = f"--{name.replace('_', '-')}"
            raise InputError(f"{before} and {after} differ in {option} ({one} and {other}). Audit both with the same.")
    readers = open_rows(before, reports[0]), open_rows(after, reports[1])
    forms = [each.data.ids_by_content if each.data.hashed_ids else None for each in (old, new)]
    by_content = max((form for form in forms if form is not None), default=None)
    ids = [
        rows.image_ids if by_content in (None, form) else published_ids(rows, bool(by_content))
        for rows, form in zip(readers, forms, strict=True)
    ]
    _, *places = np.intersect1d(ids[0], ids[1], assume_unique=True, return_indices=True)
    digests = [rows.clean["digest"].take(at) for rows, at in zip(readers, places, strict=True)]
    # An id alone could name two different images, such as row 0 of two data sets.
    same_files = not digests[0].null_count and digests[0].equals(digests[1])
    if not len(places[0]) or not (same_files or old.data.fingerprint == new.data.fingerprint):
        raise InputError(
            f"{before} and {after} were measured on different images or labels ({reports[0].images:,} from "
            f"{old.data.source} and {reports[1].images:,} from {new.data.source}). Audit both on the same data."
        )
    runs = []
    for report, rows, at in zip(reports, readers, places, strict=True):
        shared = np.full(len(rows.image_ids), -1)
        shared[at] = np.arange(len(at))
        runs.append(_Run(report, rows, shared))
    return runs[0], runs[1]


def _paired_attacks(first: Report, second: Report, runs: str) -> Iterator[tuple[str, str]]:
    """Pair on what an attack resolved to. Its key is only what someone typed."""

    def named(report: Report, name: str) -> dict[str, AttackResult]:
        return {key: result for key, result in report.attacks.items() if result.name == name}

    names = [result.name for result in first.attacks.values() if named(second, result.name)]
    if not names:
        raise InputError(f"{runs} have no attack in common. Audit both with the same attacks.")
    for name in dict.fromkeys(names):
        old, new = named(first, name), named(second, name)
        closest = {key: max(new, key=lambda other, key=key: _likeness(old[key], new[other])) for key in old}  # type: ignore[misc]
        pairs = [(key, other) for key, other in closest.items() if _likeness(old[key], new[other])]
        # What the conditions or the field made of an attack may well differ. What a user typed should not.
        if not pairs and name != "field" and all(each.named for each in (*old.values(), *new.values())):
            one, other = (next(iter(results.values())).settings for results in (old, new))
            raise InputError(f"{runs} ran {name} with different settings ({one} and {other}). Use the same.")
        yield from pairs


def _likeness(one: AttackResult, other: AttackResult) -> float:
    """1 for the same settings, less for sweeps that share only some strengths, and 0 for anything else."""
    differing = {name for name in one.settings if one.settings[name] != other.settings.get(name)} - {"images"}
    if not (one.sweep and other.sweep):
        return float(not differing)
    mine, theirs = ({level.label for level in sweep.levels} for sweep in (one.sweep, other.sweep))
    return len(mine & theirs) / len(mine | theirs) if differing <= one.sweep.worst_level.position.keys() else 0.0


def _retests(first: Figures, second: Figures, rows: Rows, pairs: Mapping[str, str]) -> list[Retest]:
    """From the first run's own random samples, whatever became of them. `rows` are the second run's."""
    if TASKS[first.task].label_kind in ("boxes", "masks"):  # The thumbnails have the first model's answers on them.
        return []
    # A search tries other colors on each model.
    keys = [key for key in pairs if not first.attacks[key].search]
    keys.sort(key=lambda key: (first.attacks[key].scope not in DECISIVE, -first.attacks[key].harm[0]))
    in_turns = zip_longest(*(_retests_of(first, second, rows, key, pairs[key]) for key in keys[: _MOST_RETESTS // 2]))
    return list(islice(filter(None, chain.from_iterable(in_turns)), _MOST_RETESTS))


def _retests_of(first: Figures, second: Figures, rows: Rows, key: str, other_key: str) -> Iterator[Retest]:
    result, other, task = first.attacks[key], second.attacks[other_key], TASKS[first.task]
    outcomes = rows.outcomes(other_key, with_extras=True)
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
        condition = wording.under_level(key, result.name, level)
        yield Retest(condition=condition, example=example, after=after, is_fixed=bool(found.right[0]))
