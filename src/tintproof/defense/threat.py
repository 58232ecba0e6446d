"""The shifts that hardening trains against: those that an audit found to hurt, or those that the user names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tintproof.attacks import Attack
from tintproof.attacks.base import Level
from tintproof.attacks.catalog import Shifts
from tintproof.attacks.combined import Corners
from tintproof.report.result import Report
from tintproof.runtime.randomness import Draws
from tintproof.stats.figures import MEAN, name_of
from tintproof.stats.limits import DEFAULT_LIMIT
from tintproof.tasks.embedding import MOVED

# A strength that did no harm is still seen now and then, so that it does none afterward either.
_LEAST_WEIGHT = 0.03
# So is whatever else cameras do, or a corrector would answer it at random.
_BACKGROUND_WEIGHT = 0.005
# Beyond this, more harm earns no more of the training.
_MOST_WEIGHT = 0.15
_HARM_OF_MOVING = 2
# A shift that was measured gets over half of the training.
_WEIGHT_OF_THE_FIELD = 2.0
# Real light is rarely one shift at one of a sweep's strengths. So shifts are mixed, and applied in part or beyond.
_WEIGHT_OF_THE_MIX = 2.0
_WEAKEST, _STRONGEST = 0.6, 1.1
# Chained shifts reach beyond the conditions, as another lab or camera does.
_CHANCE_OF_EACH_FURTHER_SHIFT = 0.12


class Condition(NamedTuple):
    """An attack at one of its strengths, with its share of the training."""

    key: str
    attack: Attack
    level: Level | None
    weight: float = _MOST_WEIGHT

    @property
    def name(self) -> str:
        return name_of(self.key, self.level.label if self.level else None)

    def parameters(self, draws: Draws) -> Tensor:
        return self.attack.at(self.level, draws) if self.level else self.attack.draw(draws)


@dataclass(frozen=True)
class CameraChain(Attack):
    """One of the conditions, sometimes with others on top."""

    name, kind, randomness = "camera-chain", "plausible", "per-image"

    conditions: tuple[Condition, ...]

    @property
    def settings(self) -> dict[str, Any]:
        return {"weights": {condition.name: round(condition.weight, 3) for condition in self.conditions}}

    def draw(self, draws: Draws) -> Tensor:
        """A seed in two parts, each small enough for float32 to hold."""
        return draws.integers(2**24, 2).float()

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        draws = Draws.keyed(0, self.name, 0, [f"{first:.0f}/{second:.0f}" for first, second in parameters.tolist()])
        keys = list(dict.fromkeys(condition.key for condition in self.conditions))
        families = [[each for each in self.conditions if each.key == key] for key in keys]
        # By the root, so that a sweep of many strengths does not crowd out the others.
        leading = _weighted_choice([sum(each.weight for each in family) ** 0.5 for family in families], draws)
        images = images.clone()
        for number, family in enumerate(families):
            own = draws.fork(str(number))
            if (rows := (leading == number) | (own.uniform() < _CHANCE_OF_EACH_FURTHER_SHIFT)).any():
                images[rows] = _shifted(images[rows], family, own[rows.numpy()])
        return images


@dataclass(frozen=True)
class Threat:
    """A corrector learns to undo the `camera` conditions, and a shield the `others`. A fine-tune sees both."""

    camera: tuple[Condition, ...] = ()
    others: Mapping[str, Attack] = field(default_factory=dict)

    @classmethod
    def named(cls, attacks: Mapping[str, Attack]) -> "Threat":
        others = {key: attack for key, attack in attacks.items() if attack.scope not in ("field", "camera")}
        camera = [each for key, attack in attacks.items() if key not in others for each in _conditions(key, attack)]
        return cls(_with_background(camera), others)

    @classmethod
    def found_by(cls, report: Report, attacks: Mapping[str, Attack], insisted: Collection[str]) -> "Threat":
        """A bug in the pipeline is better fixed there. It is a target only if `insisted` on, or if nothing else is."""
        results = report.attacks
        camera = []
        for key, attack in attacks.items():
            if attack.scope == "field" or attack.name == MEAN:
                camera += _conditions(key, attack)
            elif attack.scope == "camera":
                # An embedding is harmed by moving, long before its nearest neighbor among a few images changes.
                measures = zip(results[key].parts, results[key].at_each_strength(MOVED), strict=True)
                for condition, (part, moved) in zip(_conditions(key, attack), measures, strict=True):
                    harm = max(part.harm[0], _HARM_OF_MOVING * moved)
                    camera.append(condition._replace(weight=min(_MOST_WEIGHT, _LEAST_WEIGHT + max(0, harm))))
        others = {
            key: attack
            for key, attack in attacks.items()
            if attack.scope in ("pipeline", "stress")
            and results[key].harm[0] > DEFAULT_LIMIT
            and (key in insisted or not camera)
        }
        return cls(_with_background(camera), others)

    def __bool__(self) -> bool:
        return bool(self.camera or self.others)

    @property
    def audited_attacks(self) -> dict[str, Attack]:
        return {**{condition.key: condition.attack for condition in self._targeted}, **self.others}

    @property
    def condition_names(self) -> set[str]:
        others = (condition for key, attack in self.others.items() for condition in _conditions(key, attack))
        return {condition.name for condition in (*self._targeted, *others)}

    @property
    def training_attacks(self) -> list[Attack]:
        return [*([CameraChain(self.camera)] if self.camera else []), *self.others.values()]

    @property
    def for_the_shield(self) -> list[Attack]:
        return [attack for attack in self.others.values() if attack.scope in ("pipeline", "stress")]

    @property
    def _targeted(self) -> list[Condition]:
        return [condition for condition in self.camera if condition.weight > _BACKGROUND_WEIGHT] or list(self.camera)

    def without(self, names: Collection[str]) -> "Threat":
        return replace(self, camera=tuple(condition for condition in self.camera if condition.name not in names))


def _conditions(key: str, attack: Attack) -> list[Condition]:
    if attack.scope == "field":
        return [Condition(key, attack, None, _WEIGHT_OF_THE_FIELD)]
    if attack.name == MEAN:
        return [Condition(key, attack, None, _WEIGHT_OF_THE_MIX)]
    return [Condition(key, attack, level) for level in attack.levels()] or [Condition(key, attack, None)]


def _with_background(targets: list[Condition]) -> tuple[Condition, ...]:
    keys = {condition.key for condition in targets}
    others = [
        each
        for key, attack in Shifts(suite="camera").resolve().items()
        if key not in keys and key not in (MEAN, Corners.name)
        for each in _conditions(key, attack)
    ]
    return (*targets, *(condition._replace(weight=_BACKGROUND_WEIGHT) for condition in others)) if targets else ()


def _shifted(images: Tensor, family: list[Condition], draws: Draws) -> Tensor:
    picks = _weighted_choice([condition.weight for condition in family], draws.fork("strength"))
    parameters = torch.stack([condition.parameters(draws) for condition in family])[picks, torch.arange(len(draws))]
    shifted = family[0].attack.apply(images, parameters.to(images.device)).clamp(0, 1)
    is_exact, share = draws.fork("share").uniform(2, 1, 1, 1).to(images.device).unbind(1)
    share = torch.where(is_exact < 0.5, 1, _WEAKEST + (_STRONGEST - _WEAKEST) * share)
    return (images + share * (shifted - images)).clamp(0, 1)


def _weighted_choice(weights: list[float], draws: Draws) -> Tensor:
    edges = torch.tensor(weights).cumsum(0)
    return torch.searchsorted(edges / edges[-1], draws.uniform()).clamp(max=len(weights) - 1)
