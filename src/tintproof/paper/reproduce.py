"""The paper's study on one data set: plan, train, audit, publish."""

import json
from collections.abc import Sequence
from pathlib import Path

from tintproof.auditing.audit import audit
from tintproof.data.imageset import ImageSet
from tintproof.data.source import EVALUATION_SPLITS, TRAINING_SPLITS
from tintproof.data.sources import Data, open_data
from tintproof.defense.train import train
from tintproof.errors import InputError, differences
from tintproof.models.folder import MANIFEST
from tintproof.paper.estimate import estimate_seconds
from tintproof.paper.figures import pictures
from tintproof.paper.publication import publish
from tintproof.paper.published import headline
from tintproof.paper.study import ADVERSARY, DEFENSES, Job, plan_jobs, study
from tintproof.paper.tables import tables
from tintproof.report.figures import count, duration
from tintproof.report.record import Report
from tintproof.report.run_folder import REPORT, load_report
from tintproof.report.verdict import Verdict
from tintproof.runtime.devices import pick_device
from tintproof.runtime.files import PathLike, atomic_file
from tintproof.runtime.progress import SILENT, Progress
from tintproof.runtime.reading import read_json

FORMAT_VERSION = 1
STUDY = "study.json"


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
        budget: `"paper"` for the full schedules and 30 trials, or `"quick"` for a laptop.
        dry_run: Only tell `progress` the plan and its time, and return None.
    """
    jobs, out = plan_jobs(dataset, budget, models, defenses), Path(out or f"runs/{dataset}-{budget}")
    sets = None if data is None else _splits(data, progress)
    counts = (len(sets[0]), len(sets[1])) if sets else study().datasets[dataset].images
    progress.note(f"{study().datasets[dataset].title} at the {budget} budget, into {out}:")
    progress.note(f"Time left: about {duration(sum(_announce(job, out, counts, device, progress) for job in jobs))}.")
    if dry_run:
        return None

    training, testing = sets or _splits(dataset, progress)
    _claim(
        out, {"dataset": dataset, "budget": budget, "seed": seed, "data": training.fingerprint + testing.fingerprint}
    )
    for job in jobs:
        model, run = out / "models" / job.name, out / "runs" / job.name
        if not (model / MANIFEST).exists():
            progress.note(f"Training {job.name}")
            augment = ADVERSARY if job.defense == "adversarial" else ()
            train(
                job.architecture,
                training,
                model,
                defense=job.defense,
                augment=augment,
                recipe=job.recipe,
                seed=seed,
                device=device,
                distributed=False,
                progress=progress,
            )
        if not (run / REPORT).exists():
            spending, recipe = job.budget, job.recipe
            audit(
                model,
                testing,
                run,
                attacks=spending.attacks,
                trials=spending.trials,
                limit=spending.limit,
                scale=recipe.scale,
                bias=recipe.bias,
                seed=seed,
                device=device,
                distributed=False,
                resume=True,
                progress=progress,
            )
        page = _publish(out, dataset, budget, training, testing)
    return page


def _splits(data: Data, progress: Progress) -> tuple[ImageSet, ImageSet]:
    source = open_data(data, progress=progress)
    training, testing = source.first_of(TRAINING_SPLITS), source.first_of(EVALUATION_SPLITS)
    if not training or not testing:
        raise InputError(f"{source.name} needs a train split and a val or test split. Give the whole set as --data.")
    return source.images(training, ()), source.images(testing, ())


def _announce(job: Job, out: Path, counts: tuple[int, int], device: str, progress: Progress) -> float:
    done = (out / "runs" / job.name / REPORT).exists()
    seconds = 0 if done else estimate_seconds(job, *counts, pick_device(device))
    start = "ImageNet weights" if job.recipe.pretrained else "random weights"
    work = f"{job.architecture} from {start}, {count(job.recipe.epochs, 'epoch')}, {job.budget.trials} trials"
    progress.note(f"  {job.name}: {work}: {'done' if done else duration(seconds)}")
    return seconds


def _claim(out: Path, settings: dict[str, object]) -> None:
    """Finished jobs are skipped, so a folder must never mix two studies."""
    if (out / STUDY).exists():
        stored = read_json(out / STUDY)
        if stored.get("format_version", 0) > FORMAT_VERSION:
            raise InputError(f"{out} is from a newer tintproof. Upgrade, or choose another --out.")
        if changes := differences(stored.get("settings", {}), settings):
            raise InputError(f"{out} holds a study with other settings ({changes}). Choose another --out.")
    elif any(out.glob("[!.]*")):
        raise InputError(f"{out} holds other files and no study. Choose a new folder with --out.")
    else:
        with atomic_file(out / STUDY) as draft:
            draft.write_text(json.dumps({"format_version": FORMAT_VERSION, "settings": settings}), "utf-8")


def _publish(out: Path, dataset: str, budget: str, training: ImageSet, testing: ImageSet) -> Path:
    models = study().datasets[dataset].models
    runs: dict[tuple[str, str], Path] = {
        (model, defense): out / "runs" / f"{model}-{defense}" for model in models for defense in DEFENSES
    }
    reports = {key: load_report(run) for key, run in runs.items() if (run / REPORT).exists()}
    model, defense = min(reports, key=lambda key: DEFENSES.index(key[1]))
    subject = f"{models[model].title} (defense: {defense})"
    drawn = list(pictures(runs[model, defense], testing, subject, broken_number=5 if dataset == "cifar10" else 6))
    about = _about(dataset, budget, len(training), reports)
    return publish(out, about, tables(dataset, reports), drawn)


def _about(dataset: str, budget: str, training_images: int, reports: dict[tuple[str, str], Report]) -> Verdict:
    described, (drop, gain) = study().datasets[dataset], headline()
    details = [
        f"Measured here: {', '.join(map('-'.join, reports))}, each trained on {training_images:,} images.",
        f"Over its nine models, the paper's own tables give a mean drop of {drop:.1f}% under CCP, and a mean gain "
        f"of {gain:.1f}% from training with it. Both are relative.",
        "The paper gives no code or strength for its one-pixel and adversarial attacks. They stand beside our "
        "random pixel and our noise, which they resemble, and the real searches are listed too.",
    ]
    if dataset == "cifar10":
        details.append("The paper's DenseNet figures come from the small network, and appear beside both DenseNets.")
    if dataset == "tiny-imagenet":
        details.append("Tiny ImageNet is drawn from ImageNet, so ImageNet weights may have seen its images.")
    caveat = "These models trained briefly, so compare drops and gains with the paper's, and not levels."
    closing = (
        f"{caveat if budget == 'quick' else ''} Figures are in percent, and tables have the paper's numbers.".strip()
    )
    return Verdict("unclear", f"The CCP study on {described.title}, at the {budget} budget", details, closing)
