"""Fixing a trained model: audit it, train candidates against what hurts, and keep the best that does no harm."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tintproof.attacks import Attack
from tintproof.attacks.catalog import Shifts
from tintproof.auditing.field import survey_field
from tintproof.auditing.pairing import class_matches, paired
from tintproof.data.batches import fingerprint_of
from tintproof.data.imageset import ImageSet
from tintproof.data.layout import Layout
from tintproof.data.source import Source
from tintproof.data.sources import Data, open_data
from tintproof.data.splits import FOR_EVALUATION, FOR_TRAINING
from tintproof.defense.augment import describe
from tintproof.defense.budget import Budget
from tintproof.defense.candidates import CandidateTrainer
from tintproof.defense.checkpoint import Checkpoints, as_stored
from tintproof.defense.choosing import Chooser, Trial, require_no_harm
from tintproof.defense.division import Divider
from tintproof.defense.loop import Trainer
from tintproof.defense.options import HardenOptions
from tintproof.defense.paired_audits import PairedAudits, on_samples
from tintproof.defense.stages import Stages
from tintproof.defense.targeting import Targeting
from tintproof.errors import InputError, NoSafeModel, differences
from tintproof.models.classes import are_everyday_objects
from tintproof.models.classifier import Classifier
from tintproof.models.front_end import shipped_shield
from tintproof.models.loading import Model, load_model
from tintproof.models.manifest import AUDITS, MODEL_FOLDER
from tintproof.models.storing import record_files, write_model
from tintproof.options import read_options
from tintproof.report.commands import Keywords, limit_keywords
from tintproof.report.comparison import Comparison, compare
from tintproof.report.html import comparison_page, in_a_frame
from tintproof.report.schema import FieldInfo
from tintproof.report.store import COMPARISON_PAGE, REPORT, publish_run, run_folder
from tintproof.report.summary import improvement
from tintproof.report.wording import field_shift
from tintproof.runtime.devices import pick_device
from tintproof.runtime.files import PathLike, public_name, require_apart
from tintproof.runtime.ranks import Ranks
from tintproof.runtime.versions import software_versions
from tintproof.stats.limits import Limits
from tintproof.tasks import CLASSIFICATION

_MOST_TO_TRAIN_ON = 6000
_AUDIT_FILES = [f"{AUDITS}/{name}" for name in (COMPARISON_PAGE, f"before/{REPORT}", f"after/{REPORT}")]


@dataclass(frozen=True)
class Hardened:
    """`choice` says what was done to the model, and `note` on which images that was chosen and checked.

    `comparison` and its `page` are None if there were no images to audit on.
    """

    model: Classifier
    choice: str
    note: str
    remarks: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    comparison: Comparison | None = None
    page: Path | None = None
    audit_keywords: Keywords = field(default_factory=dict)  # The conditions and the limit to audit it with.

    @property
    def summary(self) -> str:
        return " ".join([f"The result is {self.choice}.", self.note, *self.remarks])

    def __repr__(self) -> str:
        return f"{self.summary}\n{self.comparison}" if self.comparison else self.summary

    def _repr_html_(self) -> str | None:
        return in_a_frame(comparison_page(self.comparison, self.summary)) if self.comparison else None


def harden(model: Model, data: Data | None = None, *, out: PathLike, **options: Any) -> Hardened:
    """Write a model that withstands the color shifts that hurt this one to the folder `out`.

    The given model is left as it was. If training is interrupted, the same call resumes it.

    Args:
        data: Training images, with or without labels. Only ImageNet and CIFAR-10 models can do without.
        options: The fields of the groups in `HardenOptions`, such as `max_clean_drop="2%"`. docs/hardening.md has them.

    Raises:
        NoSafeModel: Nothing beat the original without harm, so nothing was written.
    """
    settled, out = read_options(HardenOptions, "harden", options), Path(out)
    hardening, running = settled.hardening, settled.running
    given = load_model(model, task=hardening.task)
    own, other = (
        None if each is None else open_data(each, Layout(hardening.labeled), progress=running.progress)
        for each in (data, hardening.eval_data)
    )
    if own:
        given, _ = paired(given, own.images(settled.selection.split, FOR_TRAINING))
    _require_possible(given, data, settled)
    earlier_run = [run_folder(hardening.from_run)] if hardening.from_run else []
    require_apart(out, *given.sources, *earlier_run, *(source.name for source in (own, other) if source))

    ranks = Ranks.join(running.distributed)
    with ranks.writing(MODEL_FOLDER, out, running.overwrite, _AUDIT_FILES if own or other else []) as draft:
        job = _Job(given, settled, out, draft, ranks)
        try:
            result = job.train_and_choose(own, other) if own else job.take_the_shipped_shield(other)
        except NoSafeModel:
            job.checkpoints.discard()
            raise
    job.checkpoints.discard()
    return replace(result, model=result.model.to(given.mean.device))


def _require_possible(model: Classifier, data: Data | None, options: HardenOptions) -> None:
    method = options.hardening.method
    if method in ("finetune", "both") and model.task is not CLASSIFICATION:
        raise InputError(f"Only classifiers are fine-tuned, and this is {model.task.name}. Use --method shield.")
    if method in ("finetune", "both") and data is None:
        raise InputError(f"--method {method} needs training images. Give DATA.")
    if method in ("finetune", "both") and not list(model.network.parameters()):
        raise InputError(f"{model.name} has no weights to fine-tune in PyTorch. Use --method shield.")
    if data is None and (model.shield is not None or not are_everyday_objects(model.classes, all_of_them=True)):
        why = "has other classes than ImageNet's or CIFAR-10's" if model.shield is None else "is hardened already"
        raise InputError(
            f"{model.name} {why}, and without data nothing shows that the shipped shield would do it no harm. "
            "Give some of your photos as DATA. They need no labels."
        )
    if data is None and (options.training.augment or options.hardening.from_run or options.hardening.field is not None):
        raise InputError("--augment, --from and --field say what to train against, which needs images. Give DATA.")


def _about_the_field(info: FieldInfo) -> list[str]:
    doubts = [f"They differ in more than color, which this cannot mend: {each}." for each in info.other_differences]
    return [f"The field photos are {field_shift(info.shift)}.", *doubts] if info.shift else []


class _Job:
    def __init__(self, given: Classifier, options: HardenOptions, out: Path, draft: Path, ranks: Ranks) -> None:
        self._given, self._options, self._out, self._draft, self._ranks = given, options, out, draft, ranks
        self._original = given.working_copy(pick_device(options.running.device))
        self._outputs, self._budget = self._original.count_outputs(), Budget.of(self._original)
        self.checkpoints = Checkpoints(out, ranks)
        self._targeting = Targeting(given, options)
        self._divider = Divider(given.preprocessing.geometry(), options.selection, options.running, ranks)
        self._scratch = draft / "scratch"
        self._scratch.mkdir()

    def take_the_shipped_shield(self, eval_data: Source | None) -> Hardened:
        model = self._original.working_copy(self._original.mean.device)
        model.shield = shipped_shield().to(model.mean.device)
        images, note = None, "Not audited: there was no data. Pass --eval-data to measure the change."
        if eval_data:
            images = self._divider.screened(eval_data.images(None, FOR_EVALUATION))
            note = f"Audited on {public_name(images.source)}."
        result = Hardened(model, "the shipped shield", note)
        return self._checked_and_written(result, images, self._targeting.the_papers().audited_attacks, {})

    def train_and_choose(self, data: Source, eval_data: Source | None) -> Hardened:
        options, running, given = self._options, self._options.running, self._given
        stages, named = Stages(self._original, options, self._budget), self._targeting.named()
        most = options.selection.limit or (None if named and stages.is_long(named) else _MOST_TO_TRAIN_ON)
        division = self._divider.divide(data, eval_data, most)
        training = division.training
        require_apart(self._out, *training.folders(), *division.report.folders())
        matches = self._matches(training)
        self._matches(division.report)  # Fails now, and not after training.
        running.progress.setting(f"Preprocessing: {given.preprocessing}, from {given.origin}")
        running.progress.setting(f"Training data: {training}")

        remarks = []
        if options.hardening.field is not None:
            survey = survey_field(
                self._original, training, options.hardening.field, options.selection, running, self._ranks
            )
            named, remarks = self._targeting.with_the_field(named, survey), _about_the_field(survey.info)
        audits = self._audits_for_choosing(division.choosing, named.audited_attacks if named else {})
        threat = named or self._targeting.found_by(audits)
        recipes = stages.recipes(threat, len(set(matches.values())) / max(1, self._outputs))
        settings = {
            "code": given.code_fingerprint(),
            "data": fingerprint_of(training, self._ranks).total,
            "labels": matches,
            "attacks": describe(threat.training_attacks),
            **{stage: recipe.model_dump() for stage, recipe in recipes.items()},
        }
        self._begin(self._basic_settings() | settings)
        trainer = Trainer(running.seed, self._original.mean.device, self.checkpoints, running.progress)
        chooser = Chooser(audits, division.is_unseen, options.hardening)
        candidates = CandidateTrainer(self._original, trainer, recipes, threat, self._budget, chooser)
        offers = candidates.train(training, matches, self._scratch, running.workers)
        winner = chooser.choose(offers, candidates.threat.condition_names)
        model = winner.build()

        known = [] if given.training_images is None else [given.training_images]
        model.training_images = np.vstack([*known, *map(self._divider.signatures, (training, division.choosing))])
        titles = given.class_titles(self._outputs, matches)
        remarks += [*(change.in_words(titles) for change in candidates.left_out), *chooser.remarks()]
        settings["left_out"] = [change.condition for change in candidates.left_out]
        result = Hardened(model, winner.name, division.note, remarks, chooser.trials)
        return self._checked_and_written(result, division.report, threat.audited_attacks, settings)

    def _begin(self, settings: dict[str, Any]) -> None:
        """Earlier releases stored no conditions, and made other choices than this one would."""
        stored, running = self.checkpoints.stored_settings(), self._options.running
        is_this_job = all(stored.get(name) == settings[name] for name in ("method", "model", "seed"))
        if (
            starts_again := is_this_job
            and "conditions" not in stored
            and bool(differences(stored, as_stored(settings)))
        ):
            running.progress.note("The interrupted job is from an earlier release, so it starts again.")
        self.checkpoints.begin(settings, running.overwrite or starts_again)

    def _checked_and_written(
        self, result: Hardened, images: ImageSet | None, targets: Mapping[str, Attack], settings: dict[str, Any]
    ) -> Hardened:
        """The images of the report are used here, once, and can only stop the model from being written."""
        model, audits = result.model, None
        model.name, model.sources, model.arguments = str(self._out), (self._out.resolve(),), ()
        model.is_hardened, model.improvement = True, None
        if images:
            audits = self._audits_for_the_report(images, targets)
            comparison = audits.compared(model, "Auditing the result")
            require_no_harm(result.choice, comparison, self._options.hardening.allowed_drop)
            result = replace(result, comparison=comparison, page=self._out / AUDITS / COMPARISON_PAGE)
            model.improvement = improvement(audits.before, comparison)
        conditions, labeled = str(self._targeting.conditions), not images or images.label_kind is not None
        result = replace(
            result, audit_keywords={"conditions": conditions, **limit_keywords(self._targeting.line, labeled)}
        )
        provenance = {"command": "harden", **self._basic_settings(), **settings, "choice": result.choice}
        provenance |= {"improvement": model.improvement}
        self._ranks.from_leader(lambda: self._write(result, audits, provenance | {"versions": software_versions()}))
        return result

    def _write(self, result: Hardened, audits: PairedAudits | None, provenance: dict[str, Any]) -> None:
        write_model(result.model, self._draft, provenance)
        if audits:
            runs = [self._draft / AUDITS / name for name in ("before", "after")]
            for run in runs:
                publish_run(audits.folder / run.name, run)
            (self._draft / AUDITS / COMPARISON_PAGE).write_text(
                comparison_page(compare(*runs), result.summary), "utf-8"
            )
        shutil.rmtree(self._scratch)
        record_files(self._draft)

    def _audits_for_choosing(self, images: ImageSet, targets: Mapping[str, Attack]) -> PairedAudits:
        attacks = self._targeting.to_choose_by(targets)
        passes = sum(max(1, len(attack.levels())) for attack in attacks.values())
        attacks = on_samples(attacks, self._budget.images(2 * passes, 60, 400))
        images = images.sample(self._budget.images(10, 150, 1000), self._options.running.seed)
        return PairedAudits(
            self._original, images, Shifts(attacks), Limits(), self._options, self._ranks, self._scratch / "choosing"
        )

    def _audits_for_the_report(self, images: ImageSet, targets: Mapping[str, Attack]) -> PairedAudits:
        options = self._options
        attacks = on_samples(self._targeting.to_check(targets), self._budget.images(20, 200, 1000))
        images = images.sample(options.hardening.eval_limit, options.running.seed)
        attacks |= self._targeting.requested
        shifts = Shifts(attacks, conditions=self._targeting.conditions, trials=options.shifts.trials)
        limits = Limits.on_harm(self._targeting.line, images.label_kind is not None)
        return PairedAudits(self._original, images, shifts, limits, options, self._ranks, self._scratch / "report")

    def _matches(self, images: ImageSet) -> dict[str, int]:
        _, images = paired(self._given, images)
        return class_matches(self._given, self._outputs, images, self._options.labels.within(images))

    def _basic_settings(self) -> dict[str, Any]:
        method, seed = self._options.hardening.method, self._options.running.seed
        conditions = str(self._targeting.conditions)
        return {"method": method, "model": self._given.fingerprint(), "seed": seed, "conditions": conditions}
