"""From an audit's rows and tally to each attack's result."""

from collections.abc import Sequence

from tintproof.attacks import Search, Sweep
from tintproof.auditing.gallery import as_histogram
from tintproof.auditing.plan import Plan
from tintproof.auditing.tally import Tally
from tintproof.report.record import AttackResult
from tintproof.report.rows import RowReader
from tintproof.report.scoring import score_search, score_sweep, score_trials


def attack_result(
    key: str, plan: Plan, passes: int, rows: RowReader, tally: Tally, titles: Sequence[str]
) -> AttackResult:
    attack = plan.attack
    outcomes = rows.outcomes(key, attack.randomness == "shared")
    if isinstance(attack, Sweep):
        levels = [(level.label, level.position) for level in plan.levels]
        scores = score_sweep(outcomes, titles, levels, attack.neutral, rows.image_ids)
    elif isinstance(attack, Search):
        scores = score_search(outcomes, titles, budget=passes)
    else:
        scores = score_trials(outcomes, titles)
    return AttackResult(
        name=attack.name,
        description=attack.description(),
        kind=attack.kind,
        about_color=attack.about_color,
        settings=plan.settings,
        randomness=attack.randomness,
        histogram_before=as_histogram(tally.before[key]),
        histogram_after=as_histogram(tally.after[key][scores["sweep"].worst if plan.levels else 0]),
        examples=[example for _, example in sorted(tally.examples[key].items())],
        **scores,
    )
