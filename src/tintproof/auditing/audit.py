"""An audit from start to finish: check the inputs, measure, store."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from tintproof.attacks.catalog import AttackChoice, resolve_attacks
from tintproof.auditing.judge import Judge
from tintproof.auditing.loop import Loop
from tintproof.auditing.plan import Plan
from tintproof.auditing.validity import PROBE_IMAGES, check_model, check_results
from tintproof.batch import Batch
from tintproof.data.batches import stream_batches
from tintproof.data.imageset import ImageSet
from tintproof.data.labels import match_classes, model_labels
from tintproof.data.sources import Data, load_data
from tintproof.errors import InputError, require_at_least
from tintproof.models.classifier import Classifier
from tintproof.models.loading import Model, load_model
from tintproof.report.limits import Share, read_share
from tintproof.report.record import DataInfo, ModelInfo, Provenance, Report, Settings
from tintproof.report.run_folder import ROWS, RUN_FOLDER, write_report
from tintproof.runtime.devices import pick_device
from tintproof.runtime.files import PathLike
from tintproof.runtime.progress import SILENT, Progress
from tintproof.runtime.versions import software_versions


def audit(
    model: Model,
    data: Data,
    out: PathLike | None = None,
    *,
    attacks: AttackChoice | None = None,
    suite: str | None = None,
    trials: int | None = None,
    scale: float | None = None,
    bias: float | None = None,
    split: str | None = None,
    limit: int | None = None,
    label_map: Mapping[str, str] | None = None,
    restrict_classes: bool = False,
    expect_accuracy: Share | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    workers: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> Report:
    """Measure how a model's answers change when colors shift. The model itself is left as it was.

    Args:
        model: A Classifier, or anything that `load_model` takes.
        data: A path to class folders, parquet files or unlabeled images, or the result of `load_data`.
        out: A folder for report.json, rows.parquet and report.html. Without it, nothing is stored.
        attacks: Names such as `"ccp-variable:scale=1,bias=30"`, or Attack objects. They add to `suite`.
        trials: Full passes for each random attack; the paper makes 30. The default spends about one.
        scale: For attacks given by name that have this setting. Likewise `bias`.
        limit: Audit a seeded sample of this many images.
        label_map: Class names in the data, each with the model's name for that class.
        restrict_classes: Let the model choose only among the classes that the data has.
        expect_accuracy: The clean accuracy that you know the model to have. Missing it is a serious finding.
    """
    started = time.monotonic()
    require_at_least(1, trials=trials, batch_size=batch_size)
    chosen = resolve_attacks(attacks, suite, scale, bias)
    expected = None if expect_accuracy is None else read_share("--expect-accuracy", expect_accuracy)
    with _run_folder(out, overwrite) as folder:
        everything = load_data(data, split)
        images = everything.sample(limit, seed)
        classifier = load_model(model)
        # Matched on the whole set, so that a sample neither hides a wrong name nor narrows the classes.
        matches = match_classes(everything, classifier.class_spellings(), label_map)
        if not matches and (restrict_classes or expected is not None):
            option = "--restrict-classes" if restrict_classes else "--expect-accuracy"
            raise InputError(f"{option} needs labeled data. Leave it out.")
        judge = Judge(classifier, pick_device(device), matches.values() if restrict_classes else None)
        batch_size = batch_size or _default_batch_size(classifier, judge.device)
        progress.note(f"Model: {classifier.name}, on {judge.device}")
        progress.note(f"Preprocessing: {classifier.preprocessing}")
        progress.note(f"Data: {images}")

        data_info = DataInfo(
            source=images.source,
            split=images.split,
            fingerprint=images.fingerprint,
            passed_over=dict(images.passed_over),
            class_matches=matches,
        )
        prepare = classifier.preprocessing.geometry()

        def stream(part: ImageSet) -> Iterator[Batch]:
            batches = stream_batches(part, model_labels(part, matches), prepare, batch_size, workers)
            return (batch.to(judge.device) for batch in batches)

        plans = {key: Plan.of(attack, len(images), trials) for key, attack in chosen.items()}
        findings = list(check_model(judge, list(stream(images.sample(PROBE_IMAGES, seed))), chosen, seed))
        measured = Loop(judge, stream, batch_size, seed, progress).measure(images, plans, folder / ROWS)
        findings += check_results(measured, judge.unanswered, expected)

        settings = Settings(
            seed=seed,
            trials=trials,
            limit=limit,
            restrict_classes=restrict_classes,
            batch_size=batch_size,
            device=str(judge.device),
        )
        provenance = Provenance(
            model=_model_info(classifier, judge),
            data=data_info,
            settings=settings,
            versions=software_versions(),
            created=datetime.now(UTC),
            seconds=time.monotonic() - started,
        )
        report = Report(
            images=len(images), findings=findings, clean=measured.clean, attacks=measured.attacks, provenance=provenance
        )
        if out is not None:
            write_report(report, folder)
    return report


@contextmanager
def _run_folder(out: PathLike | None, overwrite: bool) -> Iterator[Path]:
    with TemporaryDirectory() if out is None else RUN_FOLDER.writing(Path(out), overwrite) as folder:
        yield Path(folder)


def _default_batch_size(model: Classifier, device: torch.device) -> int:
    """A CPU is fastest while a batch's activations stay in its cache."""
    budget, most = (400_000, 64) if device.type == "cpu" else (6_000_000, 512)
    return max(1, min(most, budget // math.prod(model.preprocessing.size)))


def _model_info(model: Classifier, judge: Judge) -> ModelInfo:
    return ModelInfo(
        name=model.name,
        fingerprint=model.fingerprint(),
        preprocessing=model.preprocessing.model_dump(mode="json"),
        preprocessing_text=str(model.preprocessing),
        shield=model.shield is not None,
        classes=judge.class_titles,
    )
