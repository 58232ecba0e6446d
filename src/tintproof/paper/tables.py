"""The paper's tables, with measured figures beside the published ones, and the sentences that lead them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from tintproof.data.imageset import ImageSet
from tintproof.errors import typed
from tintproof.paper.study import (
    ADVERSARY,
    DEFENSES,
    SCHEMES,
    PublishedRun,
    StudyFolder,
    headline,
    plan_jobs,
    published,
    relative_change,
    study,
)
from tintproof.report.comparison import Comparison, compare
from tintproof.report.schema import AttackResult, Summary
from tintproof.report.store import Report, load_report
from tintproof.report.wording import percent
from tintproof.stats.figures import Accuracy
from tintproof.stats.scores import Change
from tintproof.training.train import Defense

_FROM_SCRATCH = "(from scratch)"
TRAINED = {"none": "without a defense", "ccp": "with CCP copies", "adversarial": "with noisy copies"}

_ATTACK = "ccp-variable"
_NEARLY_ALL = 0.98  # A few unreadable or stray files do not make a subset.

_NOT_RUN = "not run"

Cell = str | int | float | None
Row = dict[str, Cell]

# Which of our attacks stand beside each of the paper's two comparisons, for which it gives no code.
_COUNTERPARTS = {scheme: scheme for scheme in SCHEMES} | {"random-pixel": "one-pixel", ADVERSARY: "adversarial"}
_CHANGES = ["Change", "Points", "Points from", "Points to"]
_OURS = ["Model", "Attack", "Strength", "Accuracy", "95% from", "95% to", "Deviation", "Images", *_CHANGES]
_THEIRS = ["Published attack", "Published accuracy", "Published deviation", "Published change"]


class Pair(NamedTuple):
    title: str
    paper: PublishedRun
    measured: Report | None
    gains: Comparison | None  # Over the same model without a defense, if both are finished.


Pairs = dict[Defense, list[Pair]]


def read_pairs(folder: StudyFolder, dataset: str, budget: str) -> Pairs:
    """From every finished job in the folder, whichever call ran it."""
    jobs = plan_jobs(dataset, budget)
    runs = {(job.model, job.defense): folder.run(job) for job in jobs if folder.has_run(job)}
    from_scratch = folder.started_from_scratch(jobs)
    pairs: Pairs = {defense: [] for defense in DEFENSES}
    for name, model in study().datasets[dataset].models.items():
        title = f"{model.title} {_FROM_SCRATCH}" if name in from_scratch else model.title
        for defense in DEFENSES:
            run, control = runs.get((name, defense)), runs.get((name, "none"))
            paper = published()[dataset][model.published_as or name][defense]
            gains = compare(control, run) if control and run and run != control else None
            pairs[defense].append(Pair(title, paper, load_report(run) if run else None, gains))
    return pairs


def strength(result: AttackResult) -> str:
    """What the paper leaves unsaid about the attacks that it compares with."""
    if levels := result.settings.get("sigma") or result.settings.get("eps"):
        return f"{typed(levels)}/255"
    return f"{result.search.budget:,} queries" if result.search else ""


def preface(dataset: str, budget: str, pairs: Pairs, training: ImageSet) -> Summary:
    described, (drop, gain) = study().datasets[dataset], headline()
    details = [
        *(line for defense in pairs for pair in pairs[defense] for line in _outcome(pair, TRAINED[defense])),
        f"Ours trained on {len(training):,} images in {len(training.present_classes)} classes. "
        f"The whole training set has {described.images[0]:,} in {described.classes}.",
        *_about_missing_weights(pairs),
        *study().budgets[budget].remarks,
        *described.remarks,
        "The paper gives no code or strength for its one-pixel and adversarial attacks. They stand beside our "
        "random pixel and our noise, which they resemble, and the real searches are listed too.",
        f"Over its nine models, the paper's own tables give a mean drop of {drop:.1f}% under CCP, and a mean gain "
        f"of {gain:.1f}% from training with it. Both are relative.",
    ]
    closing = "Accuracies are in percent, with 95% intervals. Tables and figures are numbered as in the paper."
    subject = f"a subset of {described.title}" if subset_warning(dataset, training) else described.title
    return Summary("unclear", f"The CCP study on {subject}, at the {budget} budget", details, closing)


def subset_warning(dataset: str, training: ImageSet) -> str | None:
    described, classes = study().datasets[dataset], len(training.present_classes)
    if classes >= described.classes and len(training) >= _NEARLY_ALL * described.images[0]:
        return None
    return (
        f"Measured on a subset ({classes} of {described.classes} classes, {len(training):,} training images), "
        "so the figures cannot be compared with the paper's"
    )


def _about_missing_weights(pairs: Pairs) -> Iterator[str]:
    if any(pair.title.endswith(_FROM_SCRATCH) for pair in pairs["none"]):
        yield f"The models marked {_FROM_SCRATCH} should start from ImageNet weights, which could not be fetched."


def _outcome(pair: Pair, trained: str) -> Iterator[str]:
    if report := pair.measured:
        clean, attacked = (percent(each.accuracy or 0) for each in (report.clean, report.attacks[_ATTACK]))
        yield (
            f"{pair.title} {trained} scores {clean} clean and {attacked} under CCP. "
            f"Published: {pair.paper.clean:.1f}% and {pair.paper.attacks[_ATTACK].mean:.1f}%."
        )
        yield from (f"Its audit is in doubt: {finding.message}" for finding in report.findings if finding.serious)


@dataclass(frozen=True)
class Table:
    number: int  # In the paper.
    title: str
    headers: list[str]
    rows: list[list[Cell]]

    def holds_words(self, column: int) -> bool:
        return any(isinstance(row[column], str) and row[column] != _NOT_RUN for row in self.rows)


def tables(dataset: str, pairs: Pairs) -> list[Table]:
    offset = list(published()).index(dataset)
    return [
        _summary(1 + offset, "none", pairs["none"]),
        _comparison(4, "none", pairs["none"], None),
        _summary(5 + offset, "ccp", pairs["ccp"]),
        _comparison(8, "ccp", pairs["ccp"], pairs["none"]),
        _trials(9 + offset, "none", pairs["none"], SCHEMES),
        _trials(12 + offset, "ccp", pairs["ccp"], SCHEMES),
        _trials(15 + offset, "ccp", pairs["ccp"], ("random-pixel", ADVERSARY)),
        _comparison(18, "adversarial", pairs["adversarial"], pairs["none"]),
    ]


def _summary(number: int, defense: str, pairs: list[Pair]) -> Table:
    rows: list[list[Cell]] = []
    for title, paper, measured, _ in pairs:
        for scheme in SCHEMES:
            if measured and (spread := (result := measured.attacks[scheme]).spread):
                figures = measured.clean.accuracy, spread.mean, spread.deviation, spread.minimum, spread.maximum
                counts = len(result.trial_flip_rates), result.images
                rows.append([title, scheme, "measured", *_percent(*figures, *result.ci95 or ()), *counts])
            else:
                rows.append([title, scheme, _NOT_RUN])
            theirs = paper.attacks[scheme]
            figures = paper.clean, theirs.mean, theirs.deviation, min(theirs.trials), max(theirs.trials)
            rows.append([title, scheme, "published", *figures, None, None, len(theirs.trials)])
    headers = ["Model", "Attack", "Source", "Clean", "Mean", "Deviation", "Minimum", "Maximum", "95% from", "95% to"]
    return _table(number, f"CCP over trials, trained {TRAINED[defense]}", [*headers, "Trials", "Images"], rows)


def _comparison(number: int, defense: str, pairs: list[Pair], undefended: list[Pair] | None) -> Table:
    controls: Sequence[Pair | None] = undefended or [None] * len(pairs)
    headers = _OURS + _THEIRS
    rows = [
        [row.get(header) for header in headers]
        for pair, control in zip(pairs, controls, strict=True)
        for row in _compared(pair, control)
    ]
    against = "the undefended model under that attack" if undefended else "clean accuracy on the same images"
    title = f"All attacks, trained {TRAINED[defense]}. Change is relative to {against}, and points are absolute"
    return Table(number, title, headers, rows)


def _compared(pair: Pair, control: Pair | None) -> Iterator[Row]:
    title, paper, measured, gains = pair
    row: Row = {"Model": title, "Attack": "clean", "Accuracy": _NOT_RUN}
    if measured:
        row |= _level(measured.clean) | _gain(gains.clean if gains else None)
    change = relative_change(control.paper.clean, paper.clean) if control else None
    yield row | dict(zip(_THEIRS, ["none", paper.clean, None, change], strict=True))

    for key in measured.attacks if measured else _COUNTERPARTS:
        row = {"Model": title, "Attack": key, "Accuracy": _NOT_RUN}
        if measured:
            result = measured.attacks[key]
            row |= {"Attack": result.name, "Strength": strength(result), **_level(result)}
            row["Deviation"] = result.spread.deviation * 100 if result.spread else None
            row |= _gain(gains.attacks.get(key) if gains else None) if control else _drop(result)
        if name := _COUNTERPARTS.get(key):
            theirs, reference = paper.attacks[name], control.paper.attacks[name].mean if control else paper.clean
            cells: list[Cell] = [name, theirs.mean, theirs.deviation, relative_change(reference, theirs.mean)]
            row |= dict(zip(_THEIRS, cells, strict=True))
        yield row


def _level(result: Accuracy) -> Row:
    cells = _percent(result.accuracy, *result.ci95 or ())
    return dict(zip(["Accuracy", "95% from", "95% to"], cells, strict=False)) | {"Images": result.images}


def _drop(result: AttackResult) -> Row:
    drops = [result.relative_drop, result.drop, *reversed(result.drop_ci95 or ())]
    return {header: -100 * drop for header, drop in zip(_CHANGES, drops, strict=False) if drop is not None}


def _gain(change: Change | None) -> Row:
    if change is None:
        return {}
    cells = [relative_change(change.before, change.after), *_percent(change.change, *change.ci95)]
    return dict(zip(_CHANGES, cells, strict=True))


def _trials(number: int, defense: str, pairs: list[Pair], attacks: tuple[str, ...]) -> Table:
    columns: dict[str, list[Cell]] = {}
    for title, paper, measured, _ in pairs:
        for key in attacks:
            if measured:
                columns[f"{title}, {key}"] = _percent(*measured.attacks[key].trials or ())
            if trials := paper.attacks[_COUNTERPARTS[key]].trials:
                columns[f"{title}, {_COUNTERPARTS[key]}, published"] = list(trials)
    rows: list[list[Cell]] = [[trial, *cells] for trial, cells in enumerate(zip_longest(*columns.values()), 1)]
    title = f"Each trial, trained {TRAINED[defense]}. Our trials and the paper's share no draws"
    return _table(number, title, ["CandidateScore", *columns], rows)


def _table(number: int, title: str, headers: list[str], rows: list[list[Cell]]) -> Table:
    return Table(number, title, headers, [[*row, *[None] * (len(headers) - len(row))] for row in rows])


def _percent(*shares: float | None) -> list[Cell]:
    return [None if share is None else share * 100 for share in shares]
