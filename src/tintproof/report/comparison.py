"""Paired differences between two runs, on the images and draws that they share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from tintproof.errors import InputError
from tintproof.report.changes import Change, Comparison
from tintproof.report.outcomes import Outcomes
from tintproof.report.publishing import hashed_id
from tintproof.report.record import AttackResult
from tintproof.report.result import Report
from tintproof.report.retests import retests
from tintproof.report.rows import RowReader
from tintproof.report.run_folder import load_report, open_rows
from tintproof.report.statistics import Estimate, Indices, rate
from tintproof.report.task_scores import Score, Share
from tintproof.runtime.files import PathLike


@dataclass(frozen=True)
class _Run:
    """`shared` gives each image of the run its number among those that both runs have, or -1."""

    report: Report
    rows: RowReader
    shared: Indices

    def clean(self) -> Outcomes:
        return self._renumbered(self.rows.outcomes())

    def conditions(self, key: str) -> dict[str, Outcomes]:
        """An attack's rows by the label of their strength, which is empty if it has none."""
        result = self.report.attacks[key]
        outcomes = self._renumbered(self.rows.outcomes(key, result.randomness == "shared"))
        if result.randomness == "estimated":
            outcomes = outcomes.best_guess()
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
        common = {label: pair for label in old if label in new and (pair := _paired(old[label], new[label]))}
        changes = {label: change_between(*pair, among=len(common)) for label, pair in common.items()}
        if not changes:
            del pairs[old_key]
        elif first.report.attacks[old_key].sweep:
            levels[old_key], attacks[old_key] = changes, _worst_against_worst(common, changes)
        else:
            attacks[old_key] = changes[""]
    if not attacks:
        raise InputError(f"{runs} attacked no image in common. Audit both with the same --limit.")

    clean = _paired(first.clean(), second.clean())
    assert clean is not None
    titles, labeled = first.report.provenance.model.classes, first.report.labeled
    changed = None
    # Without labels, an embedding's answers are images, which two runs number differently.
    if titles and titles == second.report.provenance.model.classes:
        changed = rate(~clean[0].task.keeps(clean[1].clean, clean[0].clean), clean[0].design)
    per_class = _changes_by_class(*clean, _same_classes(first.report, second.report)) if labeled else {}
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
        verdicts=(first.report.verdict, second.report.verdict),
        retests=retests(first.report, second.report, second.rows, pairs),
        unpaired=[key for key in first.report.attacks if key not in pairs]
        + [key for key in second.report.attacks if key not in pairs.values()],
    )


def change_between(old: Outcomes, new: Outcomes, among: int = 1) -> Change:
    """For rows that are paired already. `among` is how many such changes are looked at together."""
    was, now = _measured(old).estimate(old.design), _measured(new).estimate(old.design)
    change = _difference(old, new)
    return Change(
        images=old.image_count,
        before=was.value,
        before_ci95=was.interval,
        after=now.value,
        after_ci95=now.interval,
        change=change.value,
        ci95=change.interval,
        joint_ci95=(_difference(old.among(among), new) if among > 1 else change).interval,
    )


def _changes_by_class(old: Outcomes, new: Outcomes, same: Mapping[int, int]) -> dict[int, Change]:
    theirs = dict(new.by_class())
    pairs = {label: (part, theirs[same[label]]) for label, part in old.by_class() if same.get(label) in theirs}
    # A label map may have joined classes in one run alone.
    pairs = {label: pair for label, pair in pairs.items() if np.array_equal(pair[0].images, pair[1].images)}
    return {label: change_between(*pair, among=len(pairs)) for label, pair in pairs.items()}


def _same_classes(first: Report, second: Report) -> dict[int, int]:
    """From one model's outputs to the other's, by the data's names for them. Their order may differ."""
    old, new = (report.provenance.data.class_matches for report in (first, second))
    return {output: new[name] for name, output in old.items() if name in new}


def _further_changes(old: AttackResult, new: AttackResult) -> dict[str, float]:
    return {name: fmean(new.at_each_strength(name)) - fmean(old.at_each_strength(name)) for name in old.further}


def _measured(outcomes: Outcomes) -> Score:
    return Share(outcomes.flipped) if outcomes.labels is None else outcomes.score


def _difference(old: Outcomes, new: Outcomes) -> Estimate:
    return _measured(new).minus(_measured(old), old.design)


def _paired(old: Outcomes, new: Outcomes) -> tuple[Outcomes, Outcomes] | None:
    """The rows for the same image and trial. Where either run may have stopped early, the intervals allow for it."""
    old_keys, new_keys = ((each.trials << 32) + each.images for each in (old, new))
    _, in_old, in_new = np.intersect1d(old_keys, new_keys, assume_unique=True, return_indices=True)
    tail = min(old.tail, new.tail)
    if not len(in_old):
        return None
    # The same units, so that a bootstrap draws the same samples of both.
    return replace(old.take(in_old), tail=tail), replace(new.take(in_new), tail=tail, units=old.units[in_old])


def _worst_against_worst(levels: dict[str, tuple[Outcomes, Outcomes]], changes: dict[str, Change]) -> Change:
    """Each model at its own worst strength, as an audit and the gate show it.

    The new worst is no better than the new model anywhere, and the old worst no better than the old anywhere.
    That bounds their difference by paired ones, whichever strengths are truly the worst.
    """
    worse = 1 if next(iter(levels.values()))[0].labels is None else -1
    old_worst = max(changes, key=lambda label: worse * changes[label].before)
    new_worst = max(changes, key=lambda label: worse * changes[label].after)
    was, now = changes[old_worst], changes[new_worst]

    def bounds(pairs: list[tuple[str, str]]) -> list[float]:
        joined = filter(None, (_paired(levels[old][0], levels[new][1]) for old, new in pairs))
        return [bound for old, new in joined for bound in _difference(old.among(len(levels)), new).interval]

    from_old_worst = bounds([(old_worst, label) for label in levels])
    to_new_worst = bounds([(label, new_worst) for label in levels])
    change = now.after - was.before
    lows, highs = (to_new_worst, from_old_worst) if worse > 0 else (from_old_worst, to_new_worst)
    interval = min(change, *lows), max(change, *highs)
    before = {"before": was.before, "before_ci95": was.before_ci95, "images": min(was.images, now.images)}
    return now.model_copy(update=before | {"change": change, "ci95": interval, "joint_ci95": interval})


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
    hashed = old.data.hashed_ids or new.data.hashed_ids
    ids = [
        list(map(hashed_id, rows.image_ids)) if hashed and not each.data.hashed_ids else rows.image_ids
        for rows, each in zip(readers, (old, new), strict=True)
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
        if not pairs and name != "field":
            one, other = (next(iter(results.values())).settings for results in (old, new))
            raise InputError(f"{runs} ran {name} with different settings ({one} and {other}). Use the same.")
        yield from pairs


def _likeness(one: AttackResult, other: AttackResult) -> float:
    """1 for the same settings, less for sweeps that share only some strengths, and 0 for anything else."""
    differing = {name for name in one.settings if one.settings[name] != other.settings.get(name)} - {"images"}
    if one.scope == "field":  # Two models may settle on slightly different shifts from one estimate, with its errors.
        return float("shift" not in differing or (bool(one.settings["errors"]) and "errors" not in differing))
    if not (one.sweep and other.sweep):
        return float(not differing)
    mine, theirs = ({level.label for level in sweep.levels} for sweep in (one.sweep, other.sweep))
    return len(mine & theirs) / len(mine | theirs) if differing <= one.sweep.worst_level.position.keys() else 0.0
