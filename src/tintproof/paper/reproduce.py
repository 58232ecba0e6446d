"""The paper's study on one data set: plan, estimate the time, train, audit, publish."""

import math
import re
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from tintproof.attacks import resolve_attacks
from tintproof.attacks.base import TargetModel
from tintproof.auditing.audit import audit
from tintproof.auditing.spec import Plan, full_sample
from tintproof.data.imageset import ImageSet
from tintproof.data.known_sets import with_caltechs_splits
from tintproof.data.opening import Data, open_data
from tintproof.data.source import FOR_EVALUATION, FOR_TRAINING
from tintproof.errors import InputError
from tintproof.models.architectures import build_network
from tintproof.models.classifier import Classifier
from tintproof.models.loading import load_model
from tintproof.models.preprocessing import Preprocessing
from tintproof.models.timm_models import describe_timm, download_timm
from tintproof.paper.figures import loss_chart, pictures
from tintproof.paper.publication import publish
from tintproof.paper.study import ADVERSARY, DEFENSES, Job, StudyFolder, plan_jobs, study
from tintproof.paper.tables import TRAINED, preface, read_pairs, subset_warning, tables
from tintproof.report.wording import count, duration
from tintproof.runtime.devices import has_native_bfloat16, pick_device
from tintproof.runtime.files import PathLike
from tintproof.runtime.progress import SILENT, Progress
from tintproof.runtime.randomness import seeded_torch
from tintproof.training.train import train

_MOST_PIXELS_TIMED = {"cpu": 2**18, "other": 2**21}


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
    seconds = 0 if done else _estimate_seconds(job, to_train, counts[1], pick_device(device))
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


def _estimate_seconds(job: Job, training_images: int, test_images: int, device: torch.device) -> float:
    """Searches are counted at their full budget, and the optimizer's own time is left out."""
    size = job.recipe.preprocessing.get("size")
    stepping, answering = _seconds_per_image(job.architecture, size, job.recipe.batch_size, device)
    copies = 1 if job.defense == "none" else 2
    seconds = job.recipe.epochs * training_images * copies * stepping
    model = TargetModel(torch.clone, 1)
    for attack in resolve_attacks(job.budget.attacks).values():
        plan = Plan.of(
            attack, full_sample(attack, min(test_images, job.budget.limit or test_images)), job.budget.trials
        )
        passes = plan.passes * max(1, attack.budget(model))
        seconds += plan.sample_sizes[-1] * passes * (stepping if attack.uses_gradients(model) else answering)
    return seconds


@cache
def _seconds_per_image(architecture: str, size: int | None, batch: int, device: torch.device) -> tuple[float, float]:
    """For a training step, and for an answer."""
    with seeded_torch(0, "estimate"):
        network = build_network(architecture)
        preprocessing = Preprocessing.resolve(
            architecture, describe_timm(network).known_preprocessing, {"size": size} if size else {}
        )
        model, bfloat16 = Classifier(network, preprocessing).working_copy(device), has_native_bfloat16(device)
        most = _MOST_PIXELS_TIMED["cpu" if device.type == "cpu" else "other"] // math.prod(preprocessing.size)
        count = max(4, min(batch, most))
        images = torch.rand(count, 3, *preprocessing.size, device=device)

        def step() -> float:
            (loss := model.train().in_bfloat16(images, bfloat16).mean()).backward()
            return float(loss.detach())  # Waits for a GPU.

        @torch.no_grad()
        def answer() -> float:
            return float(model.eval().in_bfloat16(images, bfloat16).mean())

        return _fastest_call(step) / count, _fastest_call(answer) / count


def _fastest_call(work: Callable[[], float]) -> float:
    """The first calls also pay for choosing kernels and for fresh memory."""
    return min(timeit.repeat(work, number=1, repeat=3))
