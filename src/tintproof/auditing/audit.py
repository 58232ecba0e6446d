"""An audit from start to finish: check the inputs, measure, store."""

import math
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tintproof.attacks import Search
from tintproof.attacks.catalog import AttackChoice, resolve_attacks
from tintproof.auditing.engine import EngineChoice
from tintproof.auditing.journal import Journal, may_replace
from tintproof.auditing.judge import Judge
from tintproof.auditing.measurement import Measurement
from tintproof.auditing.plan import Plan
from tintproof.auditing.provenance import data_info, engine_info, model_info, shared_fingerprint
from tintproof.auditing.stopping import PrecisionTarget
from tintproof.batch import Batch
from tintproof.data.batches import stream_batches, without_unreadable
from tintproof.data.imageset import ImageSet
from tintproof.data.labels import LabelOrder, LabelRules, model_labels
from tintproof.data.sources import Data, load_data
from tintproof.errors import InputError, require_at_least
from tintproof.models.classifier import Classifier
from tintproof.models.loading import Model, load_model
from tintproof.report.limits import Share, read_share
from tintproof.report.record import Provenance, Report, Settings
from tintproof.report.run_folder import ROWS, RUN_FOLDER, write_report
from tintproof.runtime.devices import pick_device
from tintproof.runtime.files import PathLike
from tintproof.runtime.progress import SILENT, Progress
from tintproof.runtime.ranks import Ranks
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
    precision_target: Share | None = None,
    label_map: Mapping[str, str] | None = None,
    label_order: LabelOrder | None = None,
    restrict_classes: bool = False,
    skip_unreadable: bool = False,
    expect_accuracy: Share | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    workers: int | None = None,
    device: str = "auto",
    engine: EngineChoice = "auto",
    distributed: bool | None = None,
    overwrite: bool = False,
    resume: bool = False,
    progress: Progress = SILENT,
) -> Report:
    """Measure how a model's answers change when colors shift. The model itself is left as it was.

    Args:
        model: A Classifier, or anything that `load_model` takes.
        data: The result of `load_data`, or anything that it takes.
        out: A folder for report.json, rows.parquet and report.html. Without it, nothing is stored.
        attacks: Names such as `"ccp-variable:scale=1,bias=30"`, or Attack objects. They add to `suite`.
        trials: Full passes for each random attack; the paper makes 30. The default spends about one.
        scale: For attacks given by name that have this setting. Likewise `bias`.
        limit: Audit a seeded sample of this many images.
        precision_target: Stop once the intervals are within plus or minus this much, such as `"1%"`.
        label_map: Class names in the data, each with the model's name for that class.
        label_order: Match classes by position instead: `"index"`, `"text"` or `"natural"`.
        restrict_classes: Let the model choose only among the classes that the data has.
        expect_accuracy: The clean accuracy that you know the model to have. Missing it is a serious finding.
        engine: How float32's answers are computed. The default times the ways, if the job is long.
        distributed: Under torchrun the ranks share the work, unless the program has a process group of its own.
        resume: Go on with the interrupted audit in `out`, if there is one.
    """
    started, ranks, run = time.monotonic(), Ranks.join(distributed), None if out is None else Path(out)
    require_at_least(1, trials=trials, batch_size=batch_size)
    chosen, rules = resolve_attacks(attacks, suite, scale, bias), LabelRules(label_map or {}, label_order)
    expected = None if expect_accuracy is None else read_share("--expect-accuracy", expect_accuracy)
    target = None if precision_target is None else PrecisionTarget.read(precision_target)
    replacing = ranks.from_leader(lambda: bool(run and may_replace(run, overwrite, resume)))

    with ranks.writing(RUN_FOLDER, run, replacing) as folder:
        everything = load_data(data, split, progress=progress)
        images = everything.sample(limit, seed).sample(target.most_images if target else None, seed)
        classifier = load_model(model)
        working = classifier.working_copy(pick_device(device))
        outputs = working.count_outputs()
        # Matched on the whole set, so that a sample neither hides a wrong name nor narrows the classes.
        matches = rules.match(everything, classifier.class_spellings(), outputs)
        if not matches and (restrict_classes or expected is not None):
            option = "--restrict-classes" if restrict_classes else "--expect-accuracy"
            raise InputError(f"{option} needs labeled data. Leave it out.")
        images = without_unreadable(images, workers, progress, ranks) if skip_unreadable else images
        batch_size = batch_size or _default_batch_size(working)
        judge = Judge(working, batch_size, matches.values() if restrict_classes else None)
        progress.note(f"Model: {classifier.name}, on {judge.device}")
        progress.note(f"Preprocessing: {classifier.preprocessing}")
        progress.note(f"Data: {images}")
        for attack in chosen.values():
            if isinstance(attack, Search):
                attack.require_usable(judge.oracle())
        prepare = classifier.preprocessing.geometry()

        def stream(part: ImageSet, size: int) -> Iterator[Batch]:
            batches = stream_batches(part, model_labels(part, matches), prepare, size, workers)
            return (batch.to(judge.device) for batch in batches)

        plans = {key: Plan.of(attack, len(images), trials, target) for key, attack in chosen.items()}
        subject, fingerprint = model_info(classifier, outputs, matches), shared_fingerprint(images, ranks)
        options: dict[str, Any] = {"seed": seed, "trials": trials, "limit": limit, "restrict_classes": restrict_classes}
        options["precision_target"] = target.half_width if target else None
        identity = {"model": subject.fingerprint, "data": fingerprint, "labels": sorted(matches.items()), **options}
        identity["attacks"] = [(key, plan.settings) for key, plan in plans.items()]
        journal = Journal(run if run and ranks.leads else folder, started)
        measurement = Measurement(
            judge, images, stream, plans, subject.classes, seed, ranks, journal, folder / ROWS, progress
        )
        state = ranks.from_leader(lambda: measurement.start(identity, resume, engine, batch_size))
        audited = measurement.run(state, target)

        def conclude() -> Report:
            clean, results, findings = measurement.scored(state, expected)
            provenance = Provenance(
                model=subject,
                data=data_info(audited, fingerprint if audited is images else audited.fingerprint, matches),
                settings=Settings(**options, batch_size=state.batch_size, device=str(judge.device), ranks=ranks.count),
                engine=engine_info(state),
                versions=software_versions(),
                created=datetime.now(UTC),
                seconds=state.seconds,
            )
            return Report(images=len(audited), findings=findings, clean=clean, attacks=results, provenance=provenance)

        report = ranks.from_leader(conclude)
        if run and ranks.leads:
            write_report(report, folder)
    journal.discard()
    return report


def _default_batch_size(model: Classifier) -> int:
    """A CPU is fastest while a batch's activations stay in its cache."""
    budget, most = (400_000, 64) if model.mean.is_cpu else (6_000_000, 512)
    return max(1, min(most, budget // math.prod(model.preprocessing.size)))
