"""What to harden against, and what to check afterward."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tintproof.attacks import Attack
from tintproof.attacks.catalog import AttackChoice, Shifts, camera_attacks, rebuilt_attack
from tintproof.attacks.field import FieldShift
from tintproof.auditing.field import Survey
from tintproof.conditions import EVERYDAY, Conditions, read_conditions
from tintproof.defense.augment import training_attacks
from tintproof.defense.options import HardenOptions
from tintproof.defense.paired_audits import PairedAudits
from tintproof.defense.threat import Threat
from tintproof.errors import InputError, NoSafeModel
from tintproof.models.classifier import Classifier
from tintproof.report.result import Report
from tintproof.report.store import load_report
from tintproof.stats.limits import DEFAULT_LIMIT, UNSCOPED
from tintproof.tasks import EMBEDDING


@dataclass(frozen=True)
class Targeting:
    model: Classifier
    options: HardenOptions

    @cached_property
    def requested(self) -> dict[str, Attack]:
        """What --attack and --suite ask to have audited."""
        shifts = self.options.shifts
        return shifts.resolve(self.conditions) if shifts.attacks or shifts.suite else {}

    @property
    def conditions(self) -> Conditions:
        earlier = self._earlier_audit and self._earlier_audit.provenance.settings.conditions
        return read_conditions(self.options.shifts.conditions or earlier or self.model.conditions or EVERYDAY)

    @property
    def line(self) -> dict[str, float]:
        """The earlier audit's limit on the camera."""
        line = self._earlier_audit.provenance.settings.line if self._earlier_audit else {}
        return {UNSCOPED: line.get("camera", line.get(UNSCOPED, DEFAULT_LIMIT))}

    def named(self) -> Threat | None:
        augment = self.options.training.augment
        return self._threat_of(augment) if augment else None

    def with_the_field(self, named: Threat | None, survey: Survey) -> Threat:
        if survey.info.shift is None:
            raise NoSafeModel(
                f"No shift found in the {survey.info.photos} field photos, so there is nothing to aim at. "
                "Leave out --field to harden against cameras in general."
            )
        others = named if self.options.training.augment else self._earlier_threat
        return Threat.named({**(others.audited_attacks if others else {}), survey.shift.name: survey.shift})

    def the_papers(self) -> Threat:
        return self._threat_of("ccp-variable")

    def found_by(self, audits: PairedAudits) -> Threat:
        """By the user's own audit or, without one, by that of the images that the choice is made on."""
        report, named = audits.before, self.options.shifts.attacks
        if self._earlier_threat is None:
            threat = Threat.found_by(report, self.to_choose_by({}), Shifts(named).resolve() if named else ())
        else:  # That audit says what to aim at. Its images may be the report's, so they set no weights.
            targets = self._earlier_threat.audited_attacks
            threat = Threat.found_by(report, targets, targets)
        if self.options.hardening.method != "auto" and threat:
            return threat
        if serious := [finding for finding in report.findings if finding.serious]:
            raise InputError(f"Hardening cannot mend this. {serious[0].message} {serious[0].remedy}")
        if not any(report.attacks[key].harm[0] > 0 or report.task == EMBEDDING.name for key in threat.audited_attacks):
            raise NoSafeModel("No color shift that was tested hurts this model, so there is nothing to fix.")
        return threat

    def to_check(self, targets: Mapping[str, Attack]) -> dict[str, Attack]:
        """The targets and whatever was requested, and always the camera, where no harm may be done."""
        # Both models get the same shift, so the error in its estimate cancels.
        exact = {key: each.taken_as_exact() for key, each in targets.items() if isinstance(each, FieldShift)}
        return camera_attacks(self.conditions) | self.requested | dict(targets) | exact

    def to_choose_by(self, targets: Mapping[str, Attack]) -> dict[str, Attack]:
        """Searches are too slow to run on every candidate, unless they are the target."""
        targets = targets or (self._earlier_threat.audited_attacks if self._earlier_threat else {})
        return {key: each for key, each in self.to_check(targets).items() if key in targets or not each.queries_model}

    def _threat_of(self, choice: AttackChoice) -> Threat:
        return Threat.named(training_attacks(choice, self.options.training.resolve("finetune")))

    @cached_property
    def _earlier_audit(self) -> Report | None:
        if not (run := self.options.hardening.from_run):
            return None
        report = load_report(run)
        if report.provenance.model.fingerprint != self.model.fingerprint():
            raise InputError(
                f"{run} is an audit of {report.provenance.model.name}, whose weights, preprocessing or classes differ "
                "from this model's. Give the same model and options, or leave out --from."
            )
        return report

    @cached_property
    def _earlier_threat(self) -> Threat | None:
        if not (report := self._earlier_audit):
            return None
        own = {attack.name: type(attack) for attack in self.requested.values()}
        attacks = {key: rebuilt_attack(each.name, each.settings, own) for key, each in report.attacks.items()}
        if not (report.field and report.field.shift):
            attacks.pop(FieldShift.name, None)
        threat = Threat.found_by(report, attacks, ())
        if self.options.shifts.conditions is None:
            return threat
        others = {key: attack for key, attack in threat.audited_attacks.items() if attack.scope != "camera"}
        return Threat.named(camera_attacks(self.conditions) | others)
