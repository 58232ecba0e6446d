"""The paper's study on one data set: plan, train, audit, publish."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tintproof.auditing.audit import audit
from tintproof.data.caltech import with_caltechs_splits
from tintproof.data.imageset import ImageSet
from tintproof.data.sources import Data, open_data
from tintproof.data.splits import FOR_EVALUATION, FOR_TRAINING
from tintproof.errors import InputError
from tintproof.models.loading import load_model
from tintproof.models.timm_models import download_timm
from tintproof.paper.estimate import estimate_seconds
from tintproof.paper.figures import pictures
from tintproof.paper.losses import loss_chart
from tintproof.paper.pairs import TRAINED, read_pairs
from tintproof.paper.preface import preface, subset_warning
from tintproof.paper.publication import publish
from tintproof.paper.study import ADVERSARY, DEFENSES, Job, plan_jobs, study
from tintproof.paper.study_folder import StudyFolder
from tintproof.paper.tables import tables
from tintproof.report.wording import count, duration
from tintproof.runtime.devices import pick_device
from tintproof.runtime.files import PathLike
from tintproof.runtime.progress import SILENT, Progress
from tintproof.training.train import train


def reproduce(
    dataset: str,
    data: Data | None = None,
    out: PathLike | None = None,
    *,
    budget: str = "quick",
    models: Sequence[str] = (),
    defenses: Sequence[str] = (),
    dry_run: bool = False,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = SILENT,
) -> Path | None:
    """Train and audit the paper's models, and return the page that sets the results beside the published ones.

    The same call resumes, and a later call with other `models` or `defenses` adds to the same tables.

    Args:
        dataset: `"cifar10"`, `"caltech256"` or `"tiny-imagenet"`. It is downloaded unless `data` is given.
        out: The default is `runs/DATASET-BUDGET`.
        budget: `"paper"` for the full schedules and 30 trials, `"quick"` for a laptop, or `"brief"` for less.
        dry_run: Only tell `progress` the plan and its time, and return None.
    """
    jobs, folder = plan_jobs(dataset, budget, models, defenses), StudyFolder(Path(out or f"runs/{dataset}-{budget}"))
    sets = None if data is None else _splits(dataset, data, progress)
    from_scratch = folder.started_from_scratch(plan_jobs(dataset, budget))
    if not dry_run:
        from_scratch |= _without_weights(jobs, folder, plan_jobs(dataset, budget), progress)
    jobs = plan_jobs(dataset, budget, models, defenses, from_scratch)
    counts = (len(sets[0]), len(sets[1])) if sets else study().datasets[dataset].images
    progress.note(f"{study().datasets[dataset].title} at the {budget} budget, into {folder.path}:")
    seconds = sum(_announce(job, folder, counts, device, progress) for job in jobs)
    progress.note(f"Time left: about {duration(seconds)}.")
    if dry_run:
        return None

    training, testing = sets or _splits(dataset, dataset, progress)
    folder.claim(
        {"dataset": dataset, "budget": budget, "seed": seed, "data": training.fingerprint + testing.fingerprint}
    )
    if unfinished := [job for job in jobs if not folder.has_run(job)]:
        folder.require_same_recipes(plan_jobs(dataset, budget, from_scratch=from_scratch))
    for job in unfinished:
        _run(job, folder, training, testing, seed=seed, device=device, distributed=False, progress=progress)
        if job is not unfinished[-1]:  # A study can take days, so show what there is.
            _publish(folder, dataset, budget, training, testing)
    return _publish(folder, dataset, budget, training, testing)


def _without_weights(jobs: list[Job], folder: StudyFolder, all_jobs: list[Job], progress: Progress) -> set[str]:
    """The models whose ImageNet weights cannot be fetched. One that has begun goes on as it did, to stay comparable."""
    begun = {job.model for job in all_jobs if folder.has_model(job)}
    wanted = {job.model: job.architecture for job in jobs if job.recipe.pretrained and job.model not in begun}
    missing = set()
    for model, architecture in wanted.items():
        try:
            download_timm(architecture)
        except InputError as error:
            progress.note(f"{model} starts from scratch, as its tables will say. {error}")
            missing.add(model)
    return missing


def _splits(dataset: str, data: Data, progress: Progress) -> tuple[ImageSet, ImageSet]:
    source = open_data(data, progress=progress)
    if dataset == "caltech256" and not source.splits:
        source = with_caltechs_splits(source.name, partial(source.images, None))
    training, testing = source.split_for(FOR_TRAINING), source.split_for(FOR_EVALUATION)
    if not training or not testing:
        raise InputError(f"{source.name} needs a train split and a val or test split. Give the whole set as --data.")
    sets = source.images(training), source.images(testing)
    pattern = study().datasets[dataset].class_names
    if pattern and all(re.fullmatch(pattern, name) for name in sets[0].present_classes):
        return sets
    for name, other in study().datasets.items():
        if name != dataset and other.classes == len(sets[0].present_classes):
            raise InputError(
                f"{source.name} has {other.classes} classes, as {other.title} does. Reproduce {name}, or check --data."
            )
    return sets


def _announce(job: Job, folder: StudyFolder, counts: tuple[int, int], device: str, progress: Progress) -> float:
    done, to_train = folder.has_run(job), 0 if folder.has_model(job) else counts[0]
    seconds = 0 if done else estimate_seconds(job, to_train, counts[1], pick_device(device))
    start = "ImageNet weights" if job.recipe.pretrained else "random weights"
    work = f"{job.architecture} from {start}, {count(job.recipe.epochs, 'epoch')}, {job.budget.trials} trials"
    progress.note(f"  {job.name}: {work}: {'done' if done else duration(seconds)}")
    return seconds


def _run(job: Job, folder: StudyFolder, training: ImageSet, testing: ImageSet, **running: Any) -> None:
    model, recipe, budget = folder.model(job), job.recipe, job.budget
    if not folder.has_model(job):
        running["progress"].note(f"Training {job.name}")
        augment = ADVERSARY if job.defense == "adversarial" else ()
        train(job.architecture, training, model, defense=job.defense, augment=augment, recipe=recipe, **running)
    trained = load_model(model)
    trained.training_images = None  # The study scores the whole test split, as the paper does, copies and all.
    audit(
        trained,
        testing,
        folder.run(job),
        attacks=budget.attacks,
        trials=budget.trials,
        limit=budget.limit,
        scale=recipe.scale,
        bias=recipe.bias,
        resume=True,
        **running,
    )


def _publish(folder: StudyFolder, dataset: str, budget: str, training: ImageSet, testing: ImageSet) -> Path:
    pairs = read_pairs(folder, dataset, budget)
    finished = [job for job in plan_jobs(dataset, budget) if folder.has_run(job)]
    shown = min(finished, key=lambda job: DEFENSES.index(job.defense))
    subject = f"{study().datasets[dataset].models[shown.model].title} {TRAINED[shown.defense]}"
    drawn = list(pictures(folder.run(shown), testing, subject, broken_number=5 if dataset == "cifar10" else 6))
    if undefended := {pair.title: pair.measured for pair in pairs["none"] if pair.measured}:
        drawn.insert(0, loss_chart(undefended))
    results = tables(dataset, pairs)
    if warning := subset_warning(dataset, training):
        results = [replace(table, title=f"{table.title}. {warning}") for table in results]
    return publish(folder.path, preface(dataset, budget, pairs, training), results, drawn)
