"""The shifts that hardening trains against, from the conditions, an earlier audit, field photos and `--augment`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tintproof.attacks import Attack
from tintproof.attacks.base import Level
from tintproof.attacks.camera import Combined, FieldShift
from tintproof.attacks.catalog import Shifts, camera_attacks, rebuilt_attack
from tintproof.color.camera import SHOT_PARAMETERS, Shot, draw_shots, photographed, softened, with_highlights_unclipped
from tintproof.conditions import EVERYDAY, NEUTRAL, SETTING_OF, SETTINGS, Conditions, read_conditions
from tintproof.errors import InputError
from tintproof.models.classifier import Classifier
from tintproof.options import Hardening
from tintproof.report.store import Report, load_report
from tintproof.runtime.files import PathLike
from tintproof.runtime.progress import Progress
from tintproof.runtime.randomness import Draws
from tintproof.stats.figures import DECISIVE, name_of
from tintproof.stats.limits import DEFAULT_LIMIT, UNSCOPED
from tintproof.training.augment import training_attacks
from tintproof.training.train import TrainOptions

# Real cameras go beyond the stated conditions: by this factor, and into so many more stops of darkness.
_MARGIN, _FURTHER_STOPS = 1.25, 4
_STAIN, _MOST_HAZE, _MOST_BLUR = 0.3, 0.75, 0.03
_LEAST_SHARE_OF_SETTINGS = 0.3
_NEAR_THE_FIELD, _BACKGROUND = 0.3, 0.3
_DRAWS_OF_EACH_SHIFT = 4096


@dataclass(frozen=True)
class HardenOptions(TrainOptions):
    hardening: Hardening
    shifts: Shifts


@dataclass(frozen=True)
class WideCamera(Attack):
    """Another camera altogether: a hazy and soft lens, and some of the settings at once, beyond the conditions."""

    name, kind, randomness = "wide-camera", "plausible", "per-image"

    conditions: Conditions

    def draw(self, draws: Draws) -> Tensor:
        """A packed shot, then the haze, the blur, and the four numbers of the highlights."""
        uniform = draws.uniform(SHOT_PARAMETERS)
        drawn, neutral = (Shot.unpacked(draw_shots(each, uniform)) for each in (self.conditions, NEUTRAL))
        drawn = drawn._replace(noise=drawn.noise * draws.fork("noise").uniform(1))
        haze, blur = draws.fork("lens").uniform(2, 1).unbind(1)
        others = _MOST_HAZE * haze**2, _MOST_BLUR * blur, draws.fork("highlights").uniform(4)
        settings = [*zip(drawn, neutral, strict=True), *((each, torch.zeros_like(each)) for each in others)]
        share = _LEAST_SHARE_OF_SETTINGS + (1 - _LEAST_SHARE_OF_SETTINGS) * draws.fork("share").uniform(1)
        are_changed = (draws.fork("which").uniform(len(settings)) < share).split(1, 1)
        return torch.cat([torch.where(each, *pair) for each, pair in zip(are_changed, settings, strict=True)], 1)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        shots, haze, blur, highlights = parameters.split([SHOT_PARAMETERS, 1, 1, 4], 1)
        return photographed(softened(with_highlights_unclipped(images, highlights), haze, blur), shots)


@dataclass(frozen=True)
class _NearTheField(WideCamera):
    """A slightly different camera, and then the field's light."""

    light: FieldShift

    def draw(self, draws: Draws) -> Tensor:
        return torch.cat([super().draw(draws), self.light.draw(draws.fork("light"))], 1)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return self.light.apply(super().apply(images, parameters[:, :-1]).clamp(0, 1), parameters[:, -1:])


class AttackLevel(NamedTuple):
    """An attack at one of its levels, if it has any."""

    key: str
    attack: Attack
    level: Level | None

    @property
    def name(self) -> str:
        return name_of(self.key, self.level.label if self.level else None)

    @property
    def settings(self) -> set[str]:
        return {SETTING_OF.get(name, name) for name in self.level.position} if self.level else set()

    def draw(self, draws: Draws) -> Tensor:
        return self.attack.at(self.level, draws) if self.level else self.attack.draw(draws)


@dataclass(frozen=True)
class _Mixture(Attack):
    """Each image gets one of the attacks, by their shares, at one of its strengths."""

    name, kind, randomness = "mixture", "plausible", "per-image"

    strengths: Sequence[Sequence[AttackLevel]]  # Those of each attack.
    shares: Sequence[float]

    @property
    def settings(self) -> dict[str, Any]:
        return {"shifts": [each.name for family in self.strengths for each in family]}

    def draw(self, draws: Draws) -> Tensor:
        """Which attack, and which of its stored draws."""
        ends = torch.tensor(self.shares).cumsum(0)
        which = torch.searchsorted(ends[:-1], ends[-1] * draws.fork("which").uniform())
        return torch.stack([which, draws.integers(_DRAWS_OF_EACH_SHIFT)], 1).float()

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        which, places = parameters.long().cpu().unbind(1)
        shifted = torch.empty_like(images)
        for number in which.unique().tolist():
            rows, stored = which == number, self._stored[number]
            own = stored[places[rows] % len(stored)].to(images.device)
            shifted[rows] = self.strengths[number][0].attack.apply(images[rows], own)
        return shifted

    @cached_property
    def _stored(self) -> list[Tensor]:
        """Drawn once, since drawing for a few images takes longer than shifting them."""

        def drawn(strength: AttackLevel, count: int) -> Tensor:
            return strength.draw(Draws.keyed(0, strength.key, 0, list(map(str, range(count)))))

        return [
            torch.cat([drawn(each, _DRAWS_OF_EACH_SHIFT // len(family)) for each in family])
            for family in self.strengths
        ]


@dataclass(frozen=True)
class Threat:
    """A corrector learns to undo the `light`, and a shield the bugs and stress tests. A fine-tune sees all."""

    conditions: Conditions  # The result is checked under these.
    line: Mapping[str, float]  # With this limit.
    covers_conditions: bool = True  # Otherwise only the `named` attacks are trained against.
    named: Mapping[str, Attack] = field(default_factory=dict)
    left_out: Sequence[AttackLevel] = ()

    @classmethod
    def asked_for(cls, model: Classifier, options: HardenOptions) -> Self:
        run, shifts, training = options.hardening.from_run, options.shifts, options.training
        earlier = _audit_of(model, run) if run else None
        settings = earlier and earlier.provenance.settings
        stated = shifts.conditions or (settings and settings.conditions)
        conditions = read_conditions(stated or model.conditions or EVERYDAY)
        limits = settings.line if settings else {}
        line = {UNSCOPED: limits.get("camera", limits.get(UNSCOPED, DEFAULT_LIMIT))}
        if training.augment:
            return cls(conditions, line, False, training_attacks(training.augment, training.resolve("finetune")))
        requested = shifts.resolve() if shifts.attacks else {}
        named = {key: each for key, each in requested.items() if shifts.is_named(key) and not each.queries_model}
        if earlier is None:
            return cls(conditions, line, True, named)
        targets = _targets_in(earlier, requested, options.running.progress)
        return cls(conditions, line, bool(stated) or not targets or FieldShift.name in targets, targets | named)

    @property
    def audited(self) -> dict[str, Attack]:
        return (camera_attacks(self.conditions) if self.covers_conditions else {}) | dict(self.named)

    @property
    def strengths(self) -> list[AttackLevel]:
        """Those of the light and the camera that an audit tries one by one."""
        cameras = {key: each for key, each in self.audited.items() if each.scope == "camera"}
        if self.covers_conditions:
            del cameras[Combined.name]  # The wide camera takes its place.
        every = [AttackLevel(key, each, level) for key, each in cameras.items() for level in _levels(each)]
        return [each for each in every if each not in self.left_out]

    @cached_property
    def light(self) -> Attack | None:
        """The audit's strengths, the wide camera and the field each get an equal share."""
        sweeps: dict[str, list[AttackLevel]] = {}
        for strength in self.strengths:
            sweeps.setdefault(strength.key, []).append(strength)
        measured = self.named.get(FieldShift.name)
        if not (sweeps or measured or self.covers_conditions):
            return None
        # Even where other shifts are the target, a corrector that never saw such light would answer it at random.
        wholes: list[tuple[Attack, float]] = [
            (WideCamera(self._widened()), 1 if self.covers_conditions else _BACKGROUND)
        ]
        if isinstance(measured, FieldShift):
            wholes.append((_NearTheField(self._kept_conditions().scaled(_NEAR_THE_FIELD), measured), 1))
        families = [*sweeps.values(), *([AttackLevel(each.name, each, None)] for each, _ in wholes)]
        return _Mixture(families, [*(1 / len(sweeps) for _ in sweeps), *(share for _, share in wholes)])

    @property
    def others(self) -> dict[str, Attack]:
        return {key: each for key, each in self.named.items() if each.scope not in DECISIVE}

    @property
    def for_the_shield(self) -> list[Attack]:
        return [attack for attack in self.others.values() if attack.scope in ("pipeline", "stress")]

    @property
    def attacks(self) -> list[Attack]:
        return [*([self.light] if self.light else []), *self.others.values()]

    def without_noise(self) -> "Threat":
        """For thumbnails, in which a sensor's noise is averaged away."""
        return replace(self, conditions=replace(self.conditions, noise=0))

    def _kept_conditions(self) -> Conditions:
        unsafe = {name for strength in self.left_out for name in strength.settings}
        return self.conditions.within({name: NEUTRAL.ranges[name] for name in unsafe & SETTINGS.keys()})

    def _widened(self) -> Conditions:
        """What the user keeps neutral stays so. Where hues vary, so may a stain."""
        conditions = self._kept_conditions().scaled(_MARGIN)
        darkest, brightest = conditions.stops
        if darkest < 0:
            darkest = max(darkest - _FURTHER_STOPS, SETTINGS["stops"].limits[0])
        stain = max(conditions.stain[1], _STAIN if "hue" in conditions.varied_ranges else 0)
        return replace(conditions, stops=(darkest, brightest), stain=(0, stain))


def _levels(attack: Attack) -> Sequence[Level | None]:
    levels = attack.levels()
    return levels if levels else (None,)


def _audit_of(model: Classifier, run: PathLike) -> Report:
    report = load_report(run)
    if report.provenance.model.fingerprint != model.fingerprint():
        raise InputError(
            f"{run} is an audit of {report.provenance.model.name}, whose weights, preprocessing or classes differ "
            "from this model's. Give the same model and options, or leave out --from."
        )
    return report


def _targets_in(report: Report, requested: Mapping[str, Attack], progress: Progress) -> dict[str, Attack]:
    """A bug in the pipeline is better fixed there, so it is a target only where the audit tested no camera."""
    own, has_conditions = {each.name: type(each) for each in requested.values()}, report.provenance.settings.conditions
    results = {key: each for key, each in report.within("camera").items() if each.named or not has_conditions}
    if not report.within("camera"):
        results = {
            key: each for key, each in report.within("pipeline", "stress").items() if each.harm[0] > DEFAULT_LIMIT
        }
    if report.field and report.field.is_matched:
        if "curves" not in report.attacks["field"].settings:
            progress.note("That audit's field is from an earlier release. Add --field PHOTOS to train for it too.")
        else:
            results |= report.within("field")
    return {key: rebuilt_attack(each.name, each.settings, own) for key, each in results.items()}
