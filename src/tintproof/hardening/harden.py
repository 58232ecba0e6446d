"""Fixing a trained model: split the images, train candidates, choose the best, and check that it does no harm."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tintproof.attacks.camera import FieldShift
from tintproof.attacks.ccp import CCPVariable
from tintproof.auditing.spec import class_matches, paired
from tintproof.calibrating import OTHER_THINGS, Survey, field_photos
from tintproof.data.batches import PixelCache, Prepare, cached_pixels, fingerprint_of, stream_pixels
from tintproof.data.imageset import ImageSet
from tintproof.data.labels import model_labels
from tintproof.data.opening import Data, open_data
from tintproof.data.source import FOR_EVALUATION, FOR_TRAINING, Source
from tintproof.errors import InputError, NoSafeModel, differences
from tintproof.hardening import choosing, fitting
from tintproof.hardening.checking import Auditor, latency_in_words, require_no_harm
from tintproof.hardening.choosing import Candidate, CandidateScore, Judge
from tintproof.hardening.fitting import Recipes, WorkBudget
from tintproof.hardening.splits import Splitter
from tintproof.hardening.threat import HardenOptions, Threat
from tintproof.models.classes import are_everyday_objects
from tintproof.models.classifier import Classifier, copied
from tintproof.models.front_ends import Corrector, FrontEnd, shipped_shield
from tintproof.models.loading import Model, load_model
from tintproof.models.store import AUDITS, MODEL_FOLDER, record_files, write_model
from tintproof.options import Layout, read_options
from tintproof.report.commands import Keywords, limit_keywords
from tintproof.report.comparison import Comparison, compare
from tintproof.report.html import comparison_page, in_a_frame
from tintproof.report.store import COMPARISON_PAGE, REPORT, RUN_FOLDER, Report, load_report, publish_run, run_folder
from tintproof.report.summary import improvement
from tintproof.report.wording import duration, field_lights
from tintproof.runtime.devices import pick_device
from tintproof.runtime.files import PathLike, public_name, require_apart, software_versions
from tintproof.runtime.randomness import seeded_torch
from tintproof.runtime.ranks import Ranks
from tintproof.tasks import CLASSIFICATION
from tintproof.tasks.base import title_of
from tintproof.training.augment import describe
from tintproof.training.checkpoint import FOLDER, Checkpoints, as_stored
from tintproof.training.loop import Trainer

_MOST_TO_TRAIN_ON = 6000
_FEWEST_TO_CHOOSE_ON, _MOST_TO_CHOOSE_ON, _PASSES_TO_CHOOSE = 24, 1000, 50
# For the estimate of the time alone.
_PASSES_TO_CHECK, _SECONDS_FOR_A_FRONT_END = 20, 10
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
    scores: list[CandidateScore] = field(default_factory=list)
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
        options: Those of `tintproof harden --help`, such as `max_clean_drop="2%"`. docs/hardening.md explains them.

    Raises:
        NoSafeModel: Nothing beat the original without harm, so nothing was written.
    """
    settled, out = read_options(HardenOptions, "harden", options), Path(out)
    hardening, running = settled.hardening, settled.running
    given = load_model(model, task=hardening.task)
    own, other = (
        None
        if each is None
        else open_data(each, Layout(hardening.labeled), progress=running.progress).labeled_with(given.task.label_kind)
        for each in (data, hardening.eval_data)
    )
    if own:
        given, _ = paired(given, own.images(settled.selection.split, FOR_TRAINING))
    own, other = (each and each.changed(lambda images: paired(given, images)[1]) for each in (own, other))
    earlier_run = [run_folder(hardening.from_run)] if hardening.from_run else []
    require_apart(out, *given.sources, *earlier_run, *(source.name for source in (own, other) if source))

    ranks = Ranks.join(running.distributed)
    with ranks.writing(MODEL_FOLDER, out, running.overwrite, _AUDIT_FILES if own or other else []) as draft:
        job = _Job(given, settled, out, draft, ranks)
        try:
            result = job.run(own, other) if own else job.take_the_shipped_shield(other)
        except NoSafeModel:
            job.discard_checkpoints()
            raise
    job.discard_checkpoints()
    return replace(result, model=result.model.to(given.device))


class _Job:
    def __init__(self, given: Classifier, options: HardenOptions, out: Path, draft: Path, ranks: Ranks) -> None:
        self.given, self.options, self.out, self.draft, self.ranks = given, options, out, draft, ranks
        self.running, self.progress = options.running, options.running.progress
        self.original = given.working_copy(pick_device(self.running.device))
        self.outputs = self.original.count_outputs()
        self.threat = Threat.asked_for(given, options)
        self.splitter = Splitter(given.preprocessing.geometry(), options.selection, self.running, ranks)
        self.trainer = Trainer(self.running.seed, self.original.device, Checkpoints(out, ranks), self.progress)
        self.settings: dict[str, Any] = {
            "method": options.hardening.method,
            "model": given.fingerprint(),
            "seed": self.running.seed,
            "conditions": str(self.threat.conditions),
        }
        self.remarks: list[str] = []
        self.scratch = draft / "scratch"
        self.scratch.mkdir()
        self.first_audit = self.scratch / "before"

    def run(self, data: Source, eval_data: Source | None) -> Hardened:
        options, original, budget = self.options, self.original, WorkBudget.of(self.original)

        # Split.
        takes_all = fitting.is_the_papers(original, self.threat, options.hardening.method)
        splits = self.splitter.split(
            data, eval_data, options.selection.limit or (None if takes_all else _MOST_TO_TRAIN_ON)
        )
        training, report = splits.training, splits.report.sample(options.hardening.eval_limit, self.running.seed)
        require_apart(self.out, *training.folders(), *report.folders())
        matches = self._matches(training)
        self._matches(report)  # Fails now, and not after training.
        self.progress.setting(f"Preprocessing: {original.preprocessing}, from {original.origin}")
        self.progress.setting(f"Training data: {training}")
        count = budget.count(_PASSES_TO_CHOOSE, _FEWEST_TO_CHOOSE_ON, _MOST_TO_CHOOSE_ON)
        held_out = splits.choosing.sample(count, self.running.seed)
        judge = Judge(original, held_out, self._matches(splits.choosing), splits.is_unseen, options)

        # Settle what to train against, and how.
        self._aim_at_the_field(training)
        auditor = Auditor(report, self.threat, options)
        self._leave_out_label_changes(judge, original.class_titles(self.outputs, matches))
        labels = matches if original.task is CLASSIFICATION else {}
        recipes = Recipes.of(original, self.threat, options, budget, len(set(labels.values())) / max(1, self.outputs))
        self._announce(recipes, judge, len(training), len(held_out), len(report))
        before = self._begin(recipes, training, matches, auditor)
        judge.shift(self.threat)

        # Train, and choose.
        candidates, scores = self._train(recipes, training, labels, judge)
        winner, offers = choosing.choose(scores, options.hardening)
        model = candidates[scores.index(winner)].build()
        known = [] if original.training_images is None else [original.training_images]
        model.training_images = np.vstack([*known, *map(self.splitter.signatures, (training, held_out))])

        # Check.
        result = Hardened(model, winner.name, splits.note, [*self.remarks, *offers], scores)
        return self._checked_and_written(result, auditor, before)

    def take_the_shipped_shield(self, eval_data: Source | None) -> Hardened:
        _require_possible_without_data(self.given, self.options)
        model = copied(self.original)
        model.front_end = shipped_shield().to(model.device)
        result = Hardened(
            model, "the shipped shield", "Not audited: there was no data. Pass --eval-data to measure it."
        )
        if eval_data is None:
            return self._checked_and_written(result, None, None)
        images = self.splitter.screened(eval_data.images(None, FOR_EVALUATION))
        threat = replace(self.threat, named={CCPVariable.name: CCPVariable()})
        auditor = Auditor(images.sample(self.options.hardening.eval_limit, self.running.seed), threat, self.options)
        before = auditor.audit(self.original, self.first_audit, "Auditing the original")
        return self._checked_and_written(
            replace(result, note=f"Audited on {public_name(images.source)}."), auditor, before
        )

    def discard_checkpoints(self) -> None:
        if self.ranks.leads:
            RUN_FOLDER.remove(self.first_audit)
        self.trainer.checkpoints.discard()

    def _train(
        self, recipes: Recipes, images: ImageSet, labels: Mapping[str, int], judge: Judge
    ) -> tuple[list[Candidate], list[CandidateScore]]:
        """The network is tuned behind the best version of the front end."""
        preprocessing, hardening = self.original.preprocessing.of_one_size(), self.options.hardening
        candidates: list[Candidate] = []
        if recipes.shield or recipes.corrector:
            with self._cached(images, {}, fitting.thumbnails_for(preprocessing)) as thumbnails:
                candidates = self._front_ends(recipes, thumbnails)
        total = len(candidates) + (len(choosing.blends(self.original, self.original, None)) if recipes.network else 0)
        scores = self.ranks.from_leader(lambda: judge.scores(candidates, 0, total))
        best = choosing.best_of(scores, hardening.allowed_drop)
        if not recipes.network:
            return candidates, scores

        front = candidates[scores.index(best)] if best else None
        with self._cached(images, labels, preprocessing.geometry()) as cache:
            fronted = front.build() if front else self.original
            tuned = fitting.fine_tuned(self.trainer, self.original, fronted, cache, recipes, self.threat)
        blends = choosing.blends(self.original, tuned, front.name if front else None)
        return candidates + blends, scores + self.ranks.from_leader(
            lambda: judge.scores(blends, len(scores), total, are_tuned=True)
        )

    def _front_ends(self, recipes: Recipes, thumbnails: PixelCache) -> list[Candidate]:
        """They build on those that the model has."""
        model, trainer, trained = copied(self.original), self.trainer, []
        shield, corrector = FrontEnd.of(model.front_end)
        if recipes.shield:
            shield = shield or shipped_shield().to(trainer.device)
            fitting.fit_shield(trainer, shield, thumbnails, recipes.shield, self.threat.for_the_shield)
            trained.append("shield")
        if recipes.corrector and (light := self.threat.without_noise().light):
            with seeded_torch(trainer.seed, "corrector"):
                corrector = corrector if isinstance(corrector, Corrector) else Corrector().to(trainer.device)
            fitting.fit_corrector(trainer, corrector, shield, thumbnails, recipes.corrector, light)
            trained.append("corrector")
        model.front_end = FrontEnd(shield, corrector).module()
        return choosing.front_ends(model, trained)

    def _aim_at_the_field(self, images: ImageSet) -> None:
        if (field := self.options.hardening.field) is None:
            return
        layout = Layout(labeled=False, bit_depth=images.bit_depth)
        photos = field_photos(field, layout, self.options.selection, self.running, self.ranks)
        survey = self.ranks.from_leader(lambda: Survey.of(images, photos, self.original, self.running))
        if survey.match.shows_other_things:
            raise InputError(f"{photos.source} cannot be matched: {OTHER_THINGS}. Leave out --field.")
        if not survey.match.is_shifted:
            raise NoSafeModel(f"{field_lights(survey.lights)} Leave out --field to harden against cameras in general.")
        self.threat = replace(self.threat, named={**self.threat.named, FieldShift.name: FieldShift.of(survey.match)})
        self.remarks.append(field_lights(survey.lights))

    def _leave_out_label_changes(self, judge: Judge, titles: list[str]) -> None:
        strengths = self.threat.strengths
        changes = self.ranks.from_leader(lambda: list(judge.label_changes(strengths)))
        for strength, before, after in changes:
            turned = f"{title_of(before, titles)} pass for {title_of(after, titles)}"
            self.remarks.append(f"Left out {strength.name}: it makes {turned}, so there color is the label.")
        self.threat = replace(self.threat, left_out=[strength for strength, *_ in changes])
        if not self.threat.attacks:
            raise NoSafeModel(f"{self.remarks[-1]} Nothing is left to train against.")

    def _announce(self, recipes: Recipes, judge: Judge, training: int, held_out: int, reported: int) -> None:
        passes = _PASSES_TO_CHOOSE * held_out + _PASSES_TO_CHECK * min(reported, _MOST_TO_CHOOSE_ON)
        if tuning := recipes.network:
            passes += fitting.PASSES_IN_A_STEP * tuning.batch_size * tuning.steps(1 + training // tuning.batch_size)
        self.progress.note(f"This takes about {duration(_SECONDS_FOR_A_FRONT_END + passes * judge.seconds_per_image)}.")

    def _begin(self, recipes: Recipes, training: ImageSet, matches: Mapping[str, int], auditor: Auditor) -> Report:
        """Take up an interrupted job or start anew, and return the audit of the original, which such a job keeps."""
        checkpoints = self.trainer.checkpoints
        self.settings |= {
            "code": self.given.code_fingerprint(),
            "data": fingerprint_of(training, self.ranks).total,
            "labels": matches,
            "attacks": describe(self.threat.attacks),
            "left_out": [strength.name for strength in self.threat.left_out],
            "audit": [fingerprint_of(auditor.images, self.ranks).total, repr(self.options.shifts), self.threat.line],
            "targets": describe(list(self.threat.named.values())),
            **recipes.settings,
        }
        stored = checkpoints.stored_settings()
        is_this_job = all(stored.get(name) == self.settings[name] for name in ("method", "model", "seed"))
        is_outdated = is_this_job and "targets" not in stored and bool(differences(stored, as_stored(self.settings)))
        if is_outdated:
            self.progress.note("The interrupted job is from an earlier release, so it starts again.")
        checkpoints.begin(self.settings, self.running.overwrite or is_outdated)

        self.first_audit = self.out / FOLDER / "audit"
        if checkpoints.are_stored and self.ranks.from_leader((self.first_audit / REPORT).exists):
            return self.ranks.from_leader(lambda: load_report(self.first_audit))
        before = auditor.audit(self.original, self.first_audit, "Auditing the original")
        if self.options.hardening.method == "auto":
            try:
                _require_something_to_fix(before, self.threat)
            except InputError:
                self.discard_checkpoints()
                raise
        return before

    def _checked_and_written(self, result: Hardened, auditor: Auditor | None, before: Report | None) -> Hardened:
        """The images of the report can only stop the model from being written."""
        model, labeled = result.model, before is None or before.labeled
        model.name, model.sources, model.arguments = str(self.out), (self.out.resolve(),), ()
        model.is_hardened, model.improvement = True, None
        if auditor and before:
            auditor.audit(model, self.scratch / "after", "Auditing the result")
            comparison = self.ranks.from_leader(lambda: compare(self.first_audit, self.scratch / "after"))
            require_no_harm(result.choice, comparison, self.options.hardening.allowed_drop)
            result = replace(result, comparison=comparison, page=self.out / AUDITS / COMPARISON_PAGE)
            model.improvement = improvement(before, comparison)
        keywords = {"conditions": str(self.threat.conditions), **limit_keywords(self.threat.line, labeled)}
        result = replace(result, audit_keywords=keywords, remarks=[*result.remarks, *latency_in_words(model)])
        self.ranks.from_leader(lambda: self._write(result))
        return result

    def _write(self, result: Hardened) -> None:
        settings = {name: value for name, value in self.settings.items() if name not in ("audit", "targets")}
        made = {"choice": result.choice, "improvement": result.model.improvement, "versions": software_versions()}
        write_model(result.model, self.draft, {"command": "harden", **settings, **made})
        if result.comparison:
            before, after = self.draft / AUDITS / "before", self.draft / AUDITS / "after"
            publish_run(self.first_audit, before)
            publish_run(self.scratch / "after", after)
            page = comparison_page(compare(before, after), result.summary)
            (self.draft / AUDITS / COMPARISON_PAGE).write_text(page, "utf-8")
        shutil.rmtree(self.scratch)
        record_files(self.draft)

    def _matches(self, images: ImageSet) -> dict[str, int]:
        return class_matches(self.given, self.outputs, images, self.options.labels.within(images))

    @contextmanager
    def _cached(self, images: ImageSet, matches: Mapping[str, int], prepare: Prepare) -> Iterator[PixelCache]:
        mine = self.trainer.portion(images)
        pixels, labels = (
            stream_pixels(mine, prepare, self.running.workers),
            model_labels(mine, matches) if matches else None,
        )
        with cached_pixels(mine.ids, labels, pixels, self.scratch, self.progress) as cache:
            yield cache


def _require_something_to_fix(before: Report, threat: Threat) -> None:
    if serious := [finding for finding in before.findings if finding.serious]:
        raise InputError(f"Hardening cannot mend this. {serious[0].message} {serious[0].remedy}")
    # An embedding is harmed by moving, long before its nearest neighbor among a few images changes.
    if before.task != "embedding" and all(before.attacks[key].harm[0] <= 0 for key in threat.audited):
        raise NoSafeModel("No color shift that was tested hurts this model, so there is nothing to fix.")


def _require_possible_without_data(model: Classifier, options: HardenOptions) -> None:
    hardening = options.hardening
    if hardening.method in ("finetune", "both"):
        raise InputError(f"--method {hardening.method} needs training images. Give DATA.")
    if model.front_end is not None or not are_everyday_objects(model.classes, all_of_them=True):
        why = "has other classes than ImageNet's or CIFAR-10's" if model.front_end is None else "is hardened already"
        raise InputError(
            f"{model.name} {why}, and without data nothing shows that the shipped shield would do it no harm. "
            "Give some of your photos as DATA. They need no labels."
        )
    if options.training.augment or hardening.from_run or hardening.field is not None:
        raise InputError("--augment, --from and --field say what to train against, which needs images. Give DATA.")
