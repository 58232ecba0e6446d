"""Paired differences between two runs on the same images and draws."""

from collections.abc import Iterator
from typing import Literal

from tintproof.errors import InputError
from tintproof.report.changes import Change, Comparison
from tintproof.report.record import AttackResult, Report
from tintproof.report.rows import Outcomes, RowReader
from tintproof.report.run_folder import ROWS, load_report, run_folder
from tintproof.report.statistics import Indices, difference, rate
from tintproof.runtime.files import PathLike


def compare(before: PathLike, after: PathLike) -> Comparison:
    """Compare two run folders. Runs that differ in data, seed or attack settings are refused."""
    first, second = load_report(before), load_report(after)
    _require_pairable(first, second, f"{before} and {after}")
    pairs = dict(_paired_attacks(first, second, f"{before} and {after}"))
    old_rows, new_rows = (RowReader(run_folder(run) / ROWS) for run in (before, after))
    measure: Literal["accuracy", "flip_rate"] = "accuracy" if first.labeled else "flip_rate"

    attacks, levels = {}, {}
    for old_key, new_key in pairs.items():
        result = first.attacks[old_key]
        shared = result.randomness == "shared"
        old, new = old_rows.outcomes(old_key, shared), new_rows.outcomes(new_key, shared)
        attacks[old_key] = _change(old, new)
        if result.sweep:
            levels[old_key] = {
                result.sweep.levels[at].label: change for at, change in _changes_by(old.trials, old, new)
            }

    old, new = old_rows.outcomes(), new_rows.outcomes()
    titles = first.provenance.model.classes
    same_classes = titles == second.provenance.model.classes
    changed = rate(old.clean != new.clean, old.design) if same_classes else None
    per_class = _changes_by(old.classes, old, new) if first.labeled else ()
    return Comparison(
        before=first.provenance,
        after=second.provenance,
        images=first.images,
        measure=measure,
        clean=_change(old, new) if first.labeled else None,
        clean_per_class={titles[label]: change for label, change in per_class},
        clean_answers_changed=changed and changed.value,
        clean_answers_changed_ci95=changed and changed.interval,
        attacks=attacks,
        levels=levels,
        unpaired=[key for key in first.attacks if key not in pairs]
        + [key for key in second.attacks if key not in pairs.values()],
    )


def _changes_by(keys: Indices, old: Outcomes, new: Outcomes) -> Iterator[tuple[int, Change]]:
    for (key, before), (_, after) in zip(old.split_by(keys), new.split_by(keys), strict=True):
        yield key, _change(before, after)


def _change(old: Outcomes, new: Outcomes) -> Change:
    design = old.design
    before, after = (old.flipped, new.flipped) if old.labels is None else (old.right, new.right)
    was, now, change = rate(before, design), rate(after, design), difference(after, before, design)
    return Change(
        images=design.images.count,
        before=was.value,
        before_ci95=was.interval,
        after=now.value,
        after_ci95=now.interval,
        change=change.value,
        ci95=change.interval,
    )


def _require_pairable(first: Report, second: Report, runs: str) -> None:
    old, new = first.provenance, second.provenance
    for name in ("seed", "trials", "restrict_classes", "precision_target"):
        if (one := getattr(old.settings, name)) != (other := getattr(new.settings, name)):
            option = f"--{name.replace('_', '-')}"
            raise InputError(f"{runs} differ in {option} ({one} and {other}). Audit both with the same one.")
    if old.data.fingerprint != new.data.fingerprint:
        raise InputError(
            f"{runs} were measured on different images or labels ({first.images:,} from {old.data.source} and "
            f"{second.images:,} from {new.data.source}). Audit both on the same data, split and --limit."
        )


def _paired_attacks(first: Report, second: Report, runs: str) -> Iterator[tuple[str, str]]:
    """Pair on what an attack resolved to. Its key is only what someone typed."""

    def named(report: Report, name: str) -> dict[str, AttackResult]:
        return {key: result for key, result in report.attacks.items() if result.name == name}

    names = [result.name for result in first.attacks.values() if named(second, result.name)]
    if not names:
        raise InputError(f"{runs} have no attack in common. Audit both with the same attacks.")
    for name in dict.fromkeys(names):
        old, new = named(first, name), named(second, name)
        pairs = [(a, b) for a in old for b in new if old[a].settings == new[b].settings]
        if not pairs:
            one, other = (next(iter(results.values())).settings for results in (old, new))
            raise InputError(f"{runs} ran {name} with different settings ({one} and {other}). Use the same.")
        yield from pairs
