"""The paper's tables, with measured figures beside the published ones. All figures are in percent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from tintproof.defense.train import Defense
from tintproof.paper.published import SCHEMES, PublishedRun, published, relative_change
from tintproof.paper.study import ADVERSARY, study
from tintproof.report.record import AttackResult, Report

NOT_RUN = "not run"

Cell = str | int | float | None

_TRAINED = {"none": "without a defense", "ccp": "with CCP copies", "adversarial": "with noisy copies"}
# Which of our attacks stand beside each of the paper's two comparisons, for which it gives no code.
_COUNTERPARTS = {"random-pixel": "one-pixel", ADVERSARY: "adversarial"} | {scheme: scheme for scheme in SCHEMES}


@dataclass(frozen=True)
class Table:
    number: int  # In the paper.
    title: str
    headers: list[str]
    rows: list[list[Cell]]


class Pair(NamedTuple):
    title: str
    measured: Report | None
    paper: PublishedRun


def tables(dataset: str, reports: Mapping[tuple[str, Defense], Report]) -> list[Table]:
    """`reports` holds the finished audits by model and defense."""
    offset = list(published()).index(dataset)

    def pairs(defense: Defense) -> list[Pair]:
        return [
            Pair(model.title, reports.get((name, defense)), published()[dataset][model.published_as or name][defense])
            for name, model in study().datasets[dataset].models.items()
        ]

    return [
        _summary(1 + offset, "none", pairs("none")),
        _comparison(4, "none", pairs("none"), None),
        _summary(5 + offset, "ccp", pairs("ccp")),
        _comparison(8, "ccp", pairs("ccp"), pairs("none")),
        _trials(9 + offset, "none", pairs("none"), SCHEMES),
        _trials(12 + offset, "ccp", pairs("ccp"), SCHEMES),
        _trials(15 + offset, "ccp", pairs("ccp"), ("random-pixel", ADVERSARY)),
        _comparison(18, "adversarial", pairs("adversarial"), pairs("none")),
    ]


def _summary(number: int, defense: str, pairs: list[Pair]) -> Table:
    rows: list[list[Cell]] = []
    for title, measured, paper in pairs:
        for scheme in SCHEMES:
            if measured and (spread := (result := measured.attacks[scheme]).spread):
                figures = measured.clean.accuracy, spread.mean, spread.deviation, spread.minimum, spread.maximum
                counts = len(result.trial_flip_rates), result.images
                rows.append([title, scheme, "measured", *_percent(*figures, *result.ci95 or ()), *counts])
            else:
                rows.append([title, scheme, NOT_RUN])
            theirs = paper.attacks[scheme]
            figures = paper.clean, theirs.mean, theirs.deviation, min(theirs.trials), max(theirs.trials)
            rows.append([title, scheme, "published", *figures, None, None, len(theirs.trials)])
    headers = ["Model", "Attack", "Source", "Clean", "Mean", "Deviation", "Minimum", "Maximum", "95% from", "95% to"]
    return _table(number, f"CCP over trials, trained {_TRAINED[defense]}", [*headers, "Trials", "Images"], rows)


def _comparison(number: int, defense: str, pairs: list[Pair], undefended: list[Pair] | None) -> Table:
    controls: Sequence[Pair | None] = undefended or [None] * len(pairs)
    rows = [row for pair, control in zip(pairs, controls, strict=True) for row in _compared(pair, control)]
    headers = ["Model", "Attack", "Accuracy", "95% from", "95% to", "Deviation", "Images", "Change"]
    headers += ["Published attack", "Published accuracy", "Published deviation", "Published change"]
    against = "the undefended model's accuracy under that attack" if undefended else "clean accuracy on the same images"
    return _table(number, f"All attacks, trained {_TRAINED[defense]}. Change is relative to {against}", headers, rows)


def _compared(pair: Pair, control: Pair | None) -> Iterator[list[Cell]]:
    title, measured, paper = pair
    before = control.measured if control else None
    ours: list[Cell] = [NOT_RUN, *[None] * 5]
    if measured:
        clean = measured.clean
        change = relative_change(before.clean.accuracy or 0, clean.accuracy or 0) if before else None
        ours = [*_percent(clean.accuracy, *clean.ci95 or ()), None, clean.images, change]
    change = relative_change(control.paper.clean, paper.clean) if control else None
    yield [title, "clean", *ours, "none", paper.clean, None, change]

    for key in measured.attacks if measured else _COUNTERPARTS:
        if measured:
            ours = _measured(measured.attacks[key], control is not None, before.attacks.get(key) if before else None)
        theirs: list[Cell] = []
        if name := _COUNTERPARTS.get(key):
            attack, reference = paper.attacks[name], control.paper.attacks[name].mean if control else paper.clean
            theirs = [name, attack.mean, attack.deviation, relative_change(reference, attack.mean)]
        yield [title, key, *ours, *theirs]


def _measured(result: AttackResult, defended: bool, undefended: AttackResult | None) -> list[Cell]:
    accuracy = result.accuracy or 0.0
    reference = accuracy + (result.drop or 0) if not defended else undefended.accuracy if undefended else None
    figures = _percent(accuracy, *result.ci95 or (), result.spread.deviation if result.spread else None)
    return [*figures, result.images, relative_change(reference or 0, accuracy)]


def _trials(number: int, defense: str, pairs: list[Pair], attacks: tuple[str, ...]) -> Table:
    columns: dict[str, list[Cell]] = {}
    for title, measured, paper in pairs:
        for key in attacks:
            if measured:
                columns[f"{title}, {key}"] = _percent(*measured.attacks[key].trials or ())
            if trials := paper.attacks[_COUNTERPARTS[key]].trials:
                columns[f"{title}, {_COUNTERPARTS[key]}, published"] = list(trials)
    rows: list[list[Cell]] = [[trial, *cells] for trial, cells in enumerate(zip_longest(*columns.values()), 1)]
    title = f"Each trial, trained {_TRAINED[defense]}. Our trials and the paper's share no draws"
    return _table(number, title, ["Trial", *columns], rows)


def _table(number: int, title: str, headers: list[str], rows: list[list[Cell]]) -> Table:
    return Table(number, title, headers, [[*row, *[None] * (len(headers) - len(row))] for row in rows])


def _percent(*shares: float | None) -> list[Cell]:
    return [None if share is None else share * 100 for share in shares]
