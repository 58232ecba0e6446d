"""Each of the study's models as measured here, paired with the same as published."""

from typing import NamedTuple

from tintproof.errors import typed
from tintproof.paper.published import PublishedRun, published
from tintproof.paper.study import DEFENSES, plan_jobs, study
from tintproof.paper.study_folder import StudyFolder
from tintproof.report.comparison import Comparison, compare
from tintproof.report.result import Report
from tintproof.report.schema import AttackResult
from tintproof.report.store import load_report
from tintproof.training.train import Defense

FROM_SCRATCH = "(from scratch)"
TRAINED = {"none": "without a defense", "ccp": "with CCP copies", "adversarial": "with noisy copies"}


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
        title = f"{model.title} {FROM_SCRATCH}" if name in from_scratch else model.title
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
