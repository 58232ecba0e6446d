"""An audit from start to finish: settle the spec, run it, score its rows, store the report."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tintproof.attacks.camera import ChannelGains
from tintproof.attacks.catalog import Shifts, resolve_attacks
from tintproof.auditing.field import Survey, survey_field
from tintproof.auditing.journal import Journal, State
from tintproof.auditing.pairing import class_matches, paired
from tintproof.auditing.run import Run
from tintproof.auditing.spec import AuditSpec, Plan, economical_looks, full_sample
from tintproof.data.batches import fingerprint_of, without_unreadable
from tintproof.data.imageset import ImageSet
from tintproof.data.labels import LabelRules
from tintproof.data.sources import Data, load_data
from tintproof.errors import InputError
from tintproof.models.classifier import Classifier
from tintproof.models.engines import Engine, EngineChoice
from tintproof.models.loading import Model, load_model
from tintproof.options import Running, Selection, read_options
from tintproof.report.gate import Limits
from tintproof.report.limits import Share, read_share
from tintproof.report.portraits import MOST_PORTRAITS
from tintproof.report.precision import PrecisionTarget
from tintproof.report.record import DataInfo, EngineInfo, Invocation, ModelInfo, Provenance, Settings
from tintproof.report.result import Report
from tintproof.report.rows import RowReader, join_rows
from tintproof.report.run_folder import ROWS, RUN_FOLDER, rows_digest, write_report
from tintproof.report.scoring import score
from tintproof.report.spec import ScoringSpec
from tintproof.runtime.devices import pick_device
from tintproof.runtime.files import PathLike
from tintproof.runtime.ranks import Ranks
from tintproof.runtime.versions import software_versions
from tintproof.tasks import CLASSIFICATION

_MOST_ROWS = 500_000_000
_LARGE_IMAGE = 512 * 512


@dataclass(frozen=True)
class Measuring:
    """The options that only an audit has.

    Attributes:
        task: What the model's answers are, where neither it nor the labels say. See `load_model`.
        field: Unlabeled photos from where the model will run. Their shift in color becomes the attack `field`.
        precision_target: Stop once the intervals are within plus or minus this much, such as `"1%"`.
        restrict_classes: Let the model choose only among the classes that the data has.
        expect_accuracy: The clean accuracy that you know the model to have. Missing it is a serious finding.
        engine: How float32's answers are computed. The default times the ways, if the job is long.
        resume: Go on with the interrupted audit in `out`, if there is one.
    """

    task: str | None = None
    field: Data | None = None
    precision_target: Share | None = None
    restrict_classes: bool = False
    expect_accuracy: Share | None = None
    engine: EngineChoice = "auto"
    resume: bool = False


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
        options: The fields of the groups in `AuditOptions`, such as `suite="camera"`. docs/auditing.md has them.
    """
    return run_audit(model, data, None if out is None else Path(out), read_options(AuditOptions, "audit", options))


def run_audit(model: Model, data: Data, out: Path | None, options: AuditOptions) -> Report:
    measuring, running = options.measuring, options.running
    ranks = Ranks.join(running.distributed)
    expected = None if measuring.expect_accuracy is None else read_share("--expect-accuracy", measuring.expect_accuracy)
    replacing = ranks.from_leader(lambda: bool(out and Journal(out).may_replace(running.overwrite, measuring.resume)))

    with ranks.writing(RUN_FOLDER, out, replacing) as draft:
        journal = Journal(out if out and ranks.leads else draft)
        earlier = ranks.from_leader(lambda: journal.earlier() if measuring.resume else None)
        everything = load_data(data, options.selection.split, progress=running.progress)
        classifier, everything = paired(load_model(model, task=measuring.task), everything)
        working = classifier.working_copy(pick_device(running.device))
        spec = _settled(classifier, working, everything, options, ranks, earlier)
        running.progress.setting(f"Model: {classifier.name}, for {classifier.task.name}, on {working.mean.device}")
        running.progress.setting(f"Preprocessing: {classifier.preprocessing}, from {classifier.origin}")
        running.progress.setting(f"Data: {spec.images}")

        batch_size = earlier.batch_size if earlier else running.batch_size or default_batch_size(working)
        engine = Engine(working, batch_size, set(spec.matches.values()) if measuring.restrict_classes else None)
        run = Run(spec, engine, journal, ranks, running)
        if earlier:
            journal.require_same(earlier, spec.identity)
            running.progress.note("Resuming the interrupted audit.")
        state = earlier or ranks.from_leader(lambda: run.new_state(batch_size, measuring.engine))
        audited = run.work(state)

        def conclude() -> Report:
            join_rows(journal.parts(state), draft / ROWS)
            observed = state.tally.observations(run.findings(batch_size))
            journal.count_time(state)
            provenance = Provenance(
                model=_model_info(spec),
                data=_data_info(spec, audited, len(everything)),
                settings=Settings(
                    **spec.settings,
                    seed=spec.seed,
                    batch_size=batch_size,
                    device=str(working.mean.device),
                    ranks=ranks.count,
                ),
                engine=_engine_info(state),
                invocation=_invocation(spec, out, options),
                rows_sha256=rows_digest(draft / ROWS),
                versions=software_versions(),
                created=datetime.now(UTC),
                seconds=state.seconds,
            )
            scoring = ScoringSpec(
                classifier.task, spec.classes, run.attack_specs, expected, classifier.training_images, spec.field
            )
            return score(scoring, RowReader([draft / ROWS], classifier.task), observed, provenance)

        report = ranks.from_leader(conclude)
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
    budget, most = (400_000, 64) if model.mean.is_cpu else (6_000_000, 512)
    return max(1, min(most, budget // math.prod(model.preprocessing.size)))


def _settled(
    model: Classifier,
    working: Classifier,
    everything: ImageSet,
    options: AuditOptions,
    ranks: Ranks,
    earlier: State | None,
) -> AuditSpec:
    measuring, running, selection = options.measuring, options.running, options.selection
    outputs = working.count_outputs()
    target = None if measuring.precision_target is None else PrecisionTarget.read(measuring.precision_target)
    # Matched on the whole set, so that a sample neither hides a wrong name nor narrows the classes.
    matches = class_matches(model, outputs, everything, options.labels)
    if measuring.restrict_classes and model.task is not CLASSIFICATION:
        raise InputError(f"--restrict-classes is for classification, and this is {model.task.name}. Leave it out.")
    if not matches and (measuring.restrict_classes or measuring.expect_accuracy is not None):
        option = "--restrict-classes" if measuring.restrict_classes else "--expect-accuracy"
        raise InputError(f"{option} needs labeled data. Leave it out.")
    images = everything.sample(selection.limit, running.seed).sample(
        target.most_images if target else None, running.seed
    )
    if selection.skip_unreadable:
        images = without_unreadable(images, running.workers, running.progress, ranks)
    survey = None
    if measuring.field is not None:
        survey = survey_field(working, images, measuring.field, selection, running, ranks)
    plans = _plans(options, model, images, target, survey, is_version_1=bool(earlier and earlier.format_version == 1))
    if (rows := sum(plan.looks[-1] * plan.passes for plan in plans.values())) > _MOST_ROWS:
        raise InputError(f"This audit would make {rows:,} predictions, over {_MOST_ROWS:,}. Lower --trials or --limit.")
    return AuditSpec(
        model=model,
        classes=model.class_titles(outputs, matches),
        images=images,
        fingerprint=fingerprint_of(images, ranks),
        matches=matches,
        plans=plans,
        limits=options.limits,
        target=target,
        seed=running.seed,
        field=survey.info if survey else None,
        settings={
            "trials": options.shifts.trials,
            "limit": selection.limit,
            "restrict_classes": measuring.restrict_classes,
            "precision_target": target and target.half_width,
        },
    )


def _plans(
    options: AuditOptions,
    model: Classifier,
    images: ImageSet,
    target: PrecisionTarget | None,
    survey: Survey | None,
    is_version_1: bool,
) -> dict[str, Plan]:
    shifts, limits = options.shifts, options.limits
    attacks, economical = shifts.resolve(), shifts.economical
    if is_version_1:  # An audit that was interrupted then ends as it began: every strength, on its whole sample.
        attacks, economical = resolve_attacks(shifts.attacks, shifts.suite, shifts.scale, shifts.bias), set()
        attacks.pop(ChannelGains.name, None)  # No suite had it yet.
    if survey:
        attacks = {survey.shift.name: survey.shift} | attacks
    names = {key: (key, attack.name, attack.scope, attack.kind) for key, attack in attacks.items()}
    limits.require_applicable(names.values(), images.label_kind is not None)
    plans, are_large = {}, math.prod(model.preprocessing.size) > _LARGE_IMAGE
    for key, attack in attacks.items():
        if attack.fit_size and model.task is not CLASSIFICATION:
            raise InputError(
                f"{key} learns from a classifier's loss, and this is {model.task.name}. Choose other attacks."
            )
        looks: tuple[int, ...] = full_sample(attack, len(images))
        is_economical = key in economical and len(images) > MOST_PORTRAITS and bool(attack.sample_size or not target)
        if is_economical:
            looks = economical_looks(attack, len(images), limits.apply_to(*names[key]), are_large)
        plans[key] = Plan.of(
            attack, looks, shifts.trials, target.matrices if target else 0, is_economical and are_large
        )
    return plans


def _model_info(spec: AuditSpec) -> ModelInfo:
    model = spec.model
    return ModelInfo(
        name=model.name,
        fingerprint=spec.identity["model"],
        preprocessing=model.preprocessing.model_dump(mode="json"),
        preprocessing_text=str(model.preprocessing),
        shield=model.shield is not None,
        hardened=model.is_hardened,
        classes=spec.classes,
    )


def _data_info(spec: AuditSpec, audited: int, available: int) -> DataInfo:
    images = spec.images
    is_whole = audited == len(images)
    return DataInfo(
        source=images.source,
        form=images.form,
        split=images.split,
        available=available - len(images.unreadable),
        fingerprint=spec.fingerprint.total if is_whole else images.take(spec.order[:audited]).fingerprint,
        passed_over=dict(images.passed_over),
        unreadable=dict(images.unreadable),
        class_matches=dict(spec.matches),
    )


def _engine_info(state: State) -> EngineInfo:
    counts = {name: state.tally.counts[name] for name in ("screened", "rescored", "overruled")}
    return EngineInfo(name=state.tuning.engine, close_margin=state.tuning.close_margin, **counts)


def _invocation(spec: AuditSpec, out: Path | None, options: AuditOptions) -> Invocation:
    model, data = spec.model.arguments, spec.images.arguments
    skipping = ["--skip-unreadable"] if options.selection.skip_unreadable else []
    inputs = [model[0], data[0], *model[1:], *data[1:], *options.labels.arguments, *skipping] if model and data else []
    selection = ["--split", spec.images.split] if spec.images.split else []
    selection += ["--restrict-classes"] if options.measuring.restrict_classes else []
    return Invocation(inputs=inputs, selection=selection, run=out and str(out))
