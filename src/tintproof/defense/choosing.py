"""Do no harm: what each candidate costs and gains against the original model, and which one wins."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from tintproof.defense.options import Hardening
from tintproof.defense.paired_audits import PairedAudits
from tintproof.errors import NoSafeModel
from tintproof.models.classifier import Classifier
from tintproof.report.comparison import Comparison
from tintproof.report.wording import points, span
from tintproof.stats.compare import Change
from tintproof.stats.limits import decide
from tintproof.tasks.embedding import MOVED

# Noise in the logits costs a classifier up to about 0.12 times its relative variance in accuracy, if its margins are
# roughly normal. Outputs move about a quarter further on new scenes than on held-out images.
_COST_OF_MOVING = 0.2
_LEAST_GAIN = 0.005
_ROUNDING = 1e-9
# Among a few images, the nearest one rarely changes. Among many it does, and the less, the less an embedding moves.
_WORTH_OF_STAYING_PUT = 0.05
# On images that the model has memorized, every candidate is nearly always right. A fine-tune gains more on new ones.
_HIDDEN_GAIN_OF_A_FINE_TUNE = 0.01


class Candidate(NamedTuple):
    name: str
    build: Callable[[], Classifier]  # Each is a copy of the model, so only one is made at a time.
    tuned_share: float = 0  # How much of a fine-tune its weights hold.


class Trial(NamedTuple):
    """A candidate, measured on the images that the choice is made on. Figures are shares of those images."""

    name: str
    cost: float  # On clean images.
    gain: float  # The mean over the targeted conditions.
    largest_gain: float
    largest_gain_under: str
    harms: list[str]
    merit: float  # What ranks those that do no harm.


@dataclass
class Chooser:
    """`is_unseen` says whether the original model cannot have trained on the audits' images."""

    audits: PairedAudits
    is_unseen: bool
    options: Hardening
    trials: list[Trial] = field(default_factory=list)

    @property
    def allowed_cost(self) -> float:
        return self.options.allowed_drop

    def estimated_cost(self, model: Classifier) -> float:
        """A model stays right on images that it has memorized long after it fails on others. Its outputs show it."""
        return _COST_OF_MOVING * self.audits.movement(model) ** 2

    def choose(self, candidates: Sequence[Candidate], targeted: Collection[str]) -> Candidate:
        """The original model is always a candidate, which costs and gains nothing. If it wins, there is no result."""
        for number, candidate in enumerate(candidates, 1):
            self.trials.append(self._trial(candidate, f"Trying candidate {number} of {len(candidates)}", targeted))
        if not (winner := self._winner()):
            raise self._refusal()
        return candidates[self.trials.index(winner)]

    def remarks(self) -> list[str]:
        chosen, dearer = self._winner(), self._cheapest_beyond_the_limit()
        if not chosen or not dearer or dearer.gain - chosen.gain <= dearer.cost - chosen.cost:
            return []
        more = points(dearer.gain - chosen.gain)
        return [f"--max-clean-drop {_price(dearer)}% would allow a model that gains about {more} points more."]

    def _trial(self, candidate: Candidate, title: str, targeted: Collection[str]) -> Trial:
        model = candidate.build()
        comparison = self.audits.compared(model, title)
        cost, better = self._clean_cost(model, comparison), 1 if comparison.clean else -1
        changes = (each for key in comparison.attacks for each in comparison.conditions_of(key).items())
        gains = {comparison.in_words[name]: better * change.change for name, change in changes if name in targeted}
        where = max(gains, key=gains.__getitem__)
        # What a candidate costs on clean images it costs under mild shifts too, which is no further harm.
        harms = _harms_besides_clean(comparison, max(self.allowed_cost, cost))
        gain = fmean(gains.values()) + _WORTH_OF_STAYING_PUT * self._movement_undone(comparison)
        hidden_gain = 0 if self.is_unseen else _HIDDEN_GAIN_OF_A_FINE_TUNE * candidate.tuned_share
        return Trial(candidate.name, cost, gain, gains[where], where, harms, gain + hidden_gain - cost / 2)

    def _movement_undone(self, comparison: Comparison) -> float:
        """The share of an embedding's movement under all attacks that the candidate takes away."""
        results = self.audits.before.attacks.values()
        moved = sum(fmean(result.at_each_strength(MOVED)) for result in results)
        return -sum(each.get(MOVED, 0) for each in comparison.further.values()) / moved if moved > 0 else 0.0

    def _clean_cost(self, model: Classifier, comparison: Comparison) -> float:
        estimate, clean = self.estimated_cost(model), comparison.clean
        if clean is None:
            return max(estimate, comparison.clean_answers_changed or 0)
        if clean.ci95[0] > 0:  # Memorizing can hide a loss, but cannot feign a gain.
            return 0.0
        return max(0.0, -clean.change, min(estimate, -clean.ci95[0]) if self.is_unseen else estimate)

    def _winner(self) -> Trial | None:
        safe = [trial for trial in self.trials if trial.cost <= self.allowed_cost + _ROUNDING and not trial.harms]
        best = max(safe, key=lambda trial: trial.merit, default=None)
        # A method that was asked for by name need only do no harm.
        return None if best and self.options.method == "auto" and best.gain < _LEAST_GAIN else best

    def _cheapest_beyond_the_limit(self) -> Trial | None:
        floor = winner.gain if (winner := self._winner()) else 0
        dearer = [
            trial
            for trial in self.trials
            if self.allowed_cost < trial.cost < trial.largest_gain
            and trial.gain > floor + _LEAST_GAIN
            and not trial.harms
        ]
        return min(dearer, key=lambda trial: trial.cost, default=None)

    def _refusal(self) -> NoSafeModel:
        if dearer := self._cheapest_beyond_the_limit():
            message = (
                f"No candidate keeps clean accuracy within {self.allowed_cost * 100:g}%. Allow {_price(dearer)} points "
                f"of clean accuracy to win {dearer.largest_gain * 100:.0f} {dearer.largest_gain_under}."
            )
            return NoSafeModel(message, {"--max-clean-drop": f"{_price(dearer)}%"})
        best = max(self.trials, key=lambda trial: trial.gain)
        if best.harms or best.cost > self.allowed_cost:
            harm = best.harms[0] if best.harms else f"costs about {points(best.cost)} points on clean images"
            return NoSafeModel(f"No candidate does better without harm. The best, {best.name}, {harm}.")
        return NoSafeModel("No candidate does better than the model as it is, so keep that one.")


def require_no_harm(choice: str, comparison: Comparison, allowed: float) -> None:
    """On clean images the measured loss counts, or the fewer images there were, the more would pass."""
    harms, cost = _harms_besides_clean(comparison, allowed), 0.0
    changed, interval = comparison.clean_answers_changed, comparison.clean_answers_changed_ci95
    if (clean := comparison.clean) and -clean.change > allowed + _ROUNDING:
        loss = f"{_loss('on clean images', clean)} ({span((-clean.ci95[1], -clean.ci95[0]))})"
        harms, cost = [loss, *harms], -clean.change
    elif not comparison.clean and changed and interval and decide(interval, allowed) == "failed":
        harms, cost = [f"changes {points(changed)}% ({span(interval)}) of the clean answers", *harms], changed
    if not harms:
        return
    message = f"On the images that were kept for the report, {choice} {', and '.join(harms[:2])}."
    if "fine-tune" in choice and len(harms) > bool(cost):
        raise NoSafeModel(f"{message} A front end alone changes less.", {"--method": "shield"})
    raise NoSafeModel(message, {"--max-clean-drop": f"{math.ceil(cost * 100)}%"} if cost else {})


def _harms_besides_clean(comparison: Comparison, allowed: float) -> list[str]:
    changes = {
        comparison.in_words[name]: _without_luck(change, comparison.clean)
        for name, change in comparison.conditions_that("bad").items()
    }
    changes |= {f"on the class {name}": change for name, change in comparison.costliest_classes.items()}
    return [_loss(where, change) for where, change in changes.items() if _is_harm(comparison, change, allowed)]


def _without_luck(change: Change, clean: Change | None) -> Change:
    """A shift may lift a biased model above its clean accuracy. Losing that luck by undoing it is no harm."""
    luck = min(-change.change, change.before - clean.before) if clean else 0
    if luck <= 0:
        return change
    low, high = change.joint_ci95
    return change.model_copy(update={"change": change.change + luck, "joint_ci95": (low + luck, high + luck)})


def _is_harm(comparison: Comparison, change: Change, allowed: float) -> bool:
    return comparison.tone_of(change) == "bad" and abs(change.change) > allowed


def _loss(where: str, change: Change) -> str:
    return f"loses {points(abs(change.change))} points {where}"


def _price(trial: Trial) -> int:
    """In whole percent, rounded up."""
    return math.ceil(trial.cost * 100)
