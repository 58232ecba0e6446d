"""An audit from start to finish: settle the spec, run it, score its rows, store the report."""

import math
import os
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tintproof.attacks import Attack
from tintproof.attacks.catalog import Shifts
from tintproof.auditing.field import confidence_lost, in_the_field, photos_of
from tintproof.auditing.pictures import showcase_of
from tintproof.auditing.runner import Journal, Run, State
from tintproof.auditing.spec import AuditSpec, Sample, Sampler, plans_for
from tintproof.calibrating import Survey
from tintproof.conditions import Conditions
from tintproof.data.batches import fingerprint_of
from tintproof.data.imageset import ImageSet
from tintproof.data.labels import LabelRules
from tintproof.data.opening import Data, open_data
from tintproof.errors import InputError
from tintproof.models.classifier import Classifier
from tintproof.models.engines import Engine
from tintproof.models.loading import Model, load_model
from tintproof.options import (
    Measuring,
    Running,
    Selection,
    as_arguments,
    given_in,
    read_options,
)
from tintproof.report.schema import (
    MOST_SINGLE_IMAGES,
    DataInfo,
    EngineInfo,
    FieldInfo,
    Invocation,
    ModelInfo,
    Provenance,
    Settings,
)
from tintproof.report.scoring import Expectations, score
from tintproof.report.store import ROWS, RUN_FOLDER, Report, rows_digest, write_report
from tintproof.report.verdict import narrower_conditions
from tintproof.runtime.devices import pick_device
from tintproof.runtime.files import PathLike, software_versions
from tintproof.runtime.progress import Titled
from tintproof.runtime.ranks import Ranks
from tintproof.stats.limits import Limits
from tintproof.stats.rows import Rows, join_rows
from tintproof.stats.sequential import PrecisionTarget
from tintproof.tasks import CLASSIFICATION

_MOST_NARROWINGS = 4


@dataclass(frozen=True)
class AuditOptions:
    shifts: Shifts
    selection: Selection
    labels: LabelRules
    limits: Limits
    measuring: Measuring
    running: Running


def audit(model: Model, data: Data, out: PathLike | None = None, **options: Any) -> Report:
    """Measure how a model's answers change when colors shift. The model itself is left as it was.

    Args:
        model: A Classifier, or anything that `load_model` takes.
        data: The result of `load_data`, or anything that it takes.
        out: A folder for report.json, rows.parquet and report.html. Without it, nothing is stored.
        options: Those of `tintproof audit --help`, such as `conditions="indoor"`. docs/auditing.md explains them.
    """
    return run_audit(model, data, None if out is None else Path(out), read_options(AuditOptions, "audit", options))


def run_audit(
    model: Model,
    data: Data,
    out: Path | None,
    options: AuditOptions,
    is_inner: bool = False,
    only: set[int] | None = None,
) -> Report:
    """An inner audit serves another job. It takes its images as they are given, and suggests nothing.

    With `only`, the model chooses among those outputs.
    """
    measuring, running = options.measuring, options.running
    ranks = Ranks.join(running.distributed)
    replacing = ranks.from_leader(lambda: bool(out and Journal(out).may_replace(running.overwrite, measuring.resume)))

    with ranks.writing(RUN_FOLDER, out, replacing) as draft:
        journal = Journal(out if out and ranks.leads else draft)
        earlier = ranks.from_leader(lambda: journal.earlier(running.progress) if measuring.resume else None)
        source = open_data(data, progress=running.progress)
        most = PrecisionTarget(measuring.half_width).most_images if measuring.half_width else None
        sampler = Sampler(options.selection, options.labels, running, ranks)
        classifier, sample = sampler.sample(load_model(model, task=measuring.task), source, most, held_out=not is_inner)
        working = classifier.working_copy(pick_device(running.device))
        spec = _settled(classifier, sample, options, ranks)
        running.progress.setting(f"Model: {classifier.name}, for {classifier.task.name}, on {working.device}")
        running.progress.setting(f"Preprocessing: {classifier.preprocessing}, from {classifier.origin}")
        running.progress.setting(f"Data: {spec.images}")

        batch_size = earlier.batch_size if earlier else running.batch_size or default_batch_size(working)
        engine = Engine(working, batch_size, set(sample.matches.values()) if measuring.restrict_classes else only)
        run = Run(spec, engine, journal, ranks, running)
        if earlier:
            journal.require_same(earlier, spec.identity)
            running.progress.note("Resuming the interrupted audit.")
        state = earlier or ranks.from_leader(lambda: run.new_state(batch_size, measuring.engine))
        run.work(state)

        def conclude() -> Report:
            join_rows(journal.parts(state), draft / ROWS)
            journal.count_time(state)
            return _report(run, state, draft / ROWS, _invocation(spec, out, options), options, is_inner)

        report = ranks.from_leader(conclude)
        if classifier.is_hardened and not is_inner and (narrower := _widest_that_holds(spec, report, options)):
            report = Report.of(report.model_copy(update={"holds_under": narrower}))
        if out and ranks.leads:
            write_report(report, draft)
        if ranks.leads:
            report.with_rows((out or draft) / ROWS, keep=out is None)
    journal.discard()
    return report


def default_batch_size(model: Classifier) -> int:
    """A CPU is fastest while a batch's activations stay in its cache."""
    if model.preprocessing.keeps_shape:
        return 1
    budget, most = (400_000, 64) if model.device.type == "cpu" else (6_000_000, 512)
    return max(1, min(most, budget // math.prod(model.preprocessing.size)))


def _settled(model: Classifier, sample: Sample, options: AuditOptions, ranks: Ranks) -> AuditSpec:
    measuring, running, shifts, images = options.measuring, options.running, options.shifts, sample.images
    if measuring.restrict_classes and model.task is not CLASSIFICATION:
        raise InputError(f"--restrict-classes is for classification, and this is {model.task.name}. Leave it out.")
    if not sample.matches and (measuring.restrict_classes or measuring.expect_accuracy is not None):
        option = "--restrict-classes" if measuring.restrict_classes else "--expect-accuracy"
        raise InputError(f"{option} needs labeled data. Leave it out.")
    attacks, field = shifts.resolve(model.conditions), None
    if measuring.field is not None:
        shift, field = _surveyed(model, sample, measuring.field, options, ranks)
        attacks = {shift.name: shift} | attacks
    target = PrecisionTarget(measuring.half_width) if measuring.half_width else None
    plans = plans_for(attacks, shifts, options.limits, target, model, int(sample.is_scored.sum()))
    labeled = images.label_kind is not None
    options.limits.require_applicable({key: plan.for_scoring() for key, plan in plans.items()}, labeled)
    return AuditSpec(
        model=model,
        classes=model.class_titles(sample.outputs, sample.matches),
        sample=sample,
        fingerprint=fingerprint_of(images, ranks),
        plans=plans,
        limits=options.limits,
        target=target,
        seed=running.seed,
        field=field,
        settings={
            "trials": shifts.trials,
            "limit": options.selection.limit,
            "restrict_classes": measuring.restrict_classes,
            "precision_target": measuring.half_width,
        },
    )


def _surveyed(
    model: Classifier, sample: Sample, field: Data, options: AuditOptions, ranks: Ranks
) -> tuple[Attack, FieldInfo]:
    running, working = options.running, model.working_copy(pick_device(options.running.device))
    photos = photos_of(field, model, sample, options.labels, options.selection, running, ranks)
    running.progress.setting(f"Field photos: {photos}")

    def audited(images: ImageSet, attack: Attack) -> Report:
        titled = replace(running, progress=Titled(running.progress, "Asking the model about the field photos"))
        rules, measuring = options.labels.within(images), Measuring(engine=options.measuring.engine)
        inner = AuditOptions(Shifts({attack.name: attack}), Selection(), rules, Limits(), measuring, titled)
        only = set(sample.matches.values()) if options.measuring.restrict_classes else None
        return run_audit(model, images, None, inner, is_inner=True, only=only)

    survey = ranks.from_leader(lambda: Survey.of(sample.images, photos, working, running))
    lost = ranks.from_leader(lambda: confidence_lost(working, sample.images, photos, survey.match, running))
    return in_the_field(survey, photos, lost, audited)


def _widest_that_holds(spec: AuditSpec, report: Report, options: AuditOptions) -> Conditions | None:
    """Narrower conditions have corners of their own, so only an audit under them shows that the model holds there."""
    if report.portraits or any(finding.serious or finding.prevents_passing for finding in report.findings):
        return None
    running = replace(options.running, progress=Titled(options.running.progress, "Trying narrower conditions"))
    measuring = Measuring(restrict_classes=options.measuring.restrict_classes, engine=options.measuring.engine)
    # A narrower audit may lack an attack that a limit names, so the strictest limit stands for all.
    limits = [
        share for key, each in report.within("camera").items() for share in report.line.shares_for(key, each).values()
    ]
    line = Limits.on_harm({"camera": min(limits, default=0)}, report.labeled)
    for _ in range(_MOST_NARROWINGS):
        if not (conditions := narrower_conditions(report)):
            return None
        shifts = Shifts(suite="camera", conditions=conditions)
        inner = AuditOptions(shifts, Selection(), options.labels.within(spec.images), line, measuring, running)
        report = run_audit(spec.model, spec.images, None, inner, is_inner=True)
        if report.verdict.outcome == "holds":
            return conditions
    return None


def _report(
    run: Run, state: State, path: Path, invocation: Invocation, options: AuditOptions, is_inner: bool
) -> Report:
    spec, rows = run.spec, Rows.in_file(path, run.spec.model.task)
    handful = rows.image_ids if len(rows.image_ids) <= MOST_SINGLE_IMAGES else []
    every_strength = [(key, at) for key, each in run.attack_specs.items() for at in range(len(each.strengths) or 1)]
    singles = [run.single_image(image_id, every_strength) for image_id in handful]
    observed = state.tally.observations(run.findings(state.batch_size), singles)
    expected = Expectations(
        accuracy=options.measuring.expected_accuracy,
        training_images=spec.model.training_images,
        is_training_split=spec.sample.is_training_split,
        without_a_match=len(spec.images) - len(spec.order),
    )
    counts = {name: state.tally.counts[name] for name in ("screened", "rescored", "overruled")}
    provenance = Provenance(
        model=_model_info(spec),
        data=_data_info(spec, len(rows.image_ids)),
        settings=Settings(
            **spec.settings,
            seed=spec.seed,
            batch_size=state.batch_size,
            device=str(run.device),
            ranks=run.ranks.count,
            conditions=options.shifts.conditions_tested(spec.model.conditions),
            line=spec.limits.line(spec.images.label_kind is not None),
        ),
        engine=EngineInfo(name=state.tuning.engine, close_margin=state.tuning.close_margin, **counts),
        invocation=invocation,
        rows_sha256=rows_digest(path),
        versions=software_versions(),
        created=datetime.now(UTC),
        seconds=state.seconds,
    )
    report = Report.of(score(run.attack_specs, rows, observed, expected, spec.field, provenance, run.schedule.scorer))
    if handful or is_inner:
        return report
    return report.model_copy(update={"showcase": run.single_image(*showcase_of(report, rows), is_large=True)})


def _model_info(spec: AuditSpec) -> ModelInfo:
    model = spec.model
    return ModelInfo(
        name=model.name,
        fingerprint=spec.identity["model"],
        preprocessing=model.preprocessing.model_dump(mode="json"),
        preprocessing_text=str(model.preprocessing),
        shield=model.front_end is not None,
        hardened=model.is_hardened,
        improvement=model.improvement,
        classes=spec.classes,
    )


def _data_info(spec: AuditSpec, audited: int) -> DataInfo:
    images = spec.images
    is_whole = audited == len(images)
    return DataInfo(
        source=images.source,
        form=images.form,
        split=images.split,
        available=spec.sample.available,
        fingerprint=spec.fingerprint.total if is_whole else images.take(spec.order[:audited]).fingerprint,
        passed_over=dict(images.passed_over),
        unreadable=dict(images.unreadable),
        class_matches=spec.sample.matches,
    )


def _invocation(spec: AuditSpec, out: Path | None, options: AuditOptions) -> Invocation:
    model, data, labels = spec.model.arguments, spec.images.arguments, as_arguments(given_in(options.labels))
    skipping = ["--skip-unreadable"] if options.selection.skip_unreadable else []
    inputs = [model[0], data[0], *model[1:], *data[1:], *labels, *skipping] if model and data else []
    selection = ["--split", spec.images.split] if spec.images.split else []
    selection += ["--restrict-classes"] if options.measuring.restrict_classes else []
    field = os.fspath(given) if isinstance(given := options.measuring.field, str | os.PathLike) else None
    selection += ["--field", field] if field else []
    return Invocation(
        inputs=inputs, selection=selection, run=out and str(out), data=[*data, *skipping] if data else [], field=field
    )
