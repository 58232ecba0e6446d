"""The candidates, what each costs and gains on held-out images, and which one wins."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tintproof.attacks.base import TargetModel
from tintproof.auditing.audit import default_batch_size
from tintproof.auditing.spec import labeled_batches
from tintproof.color.matching import PhotoColors
from tintproof.color.spaces import to_float
from tintproof.data.imageset import ImageSet
from tintproof.data.labels import model_annotations
from tintproof.errors import NoSafeModel
from tintproof.hardening.fitting import SHARE_LEFT_UNCORRECTED
from tintproof.hardening.threat import AttackLevel, HardenOptions, Threat
from tintproof.models.classifier import Classifier, copied
from tintproof.models.engines import Engine
from tintproof.models.front_ends import Corrector, FrontEnd
from tintproof.options import Hardening
from tintproof.report.wording import points
from tintproof.runtime.randomness import Draws
from tintproof.stats.intervals import Design, difference
from tintproof.stats.limits import LEADING_SETTINGS
from tintproof.tasks import CLASSIFICATION
from tintproof.training.augment import attacked

_SHIFTS_OF_AN_IMAGE = 4
_LEAST_GAIN = 0.005
_A_TIE = 0.001
# A model stays right on images that it has memorized long after it fails on others, but its outputs move. Noise in
# the logits costs about 0.12 times its relative variance in accuracy. This allows for new scenes, and for chance.
_COST_OF_MOVING = 0.33
# The least mean change that a corrector makes, and how many logits a shield's gate is lowered by.
_THRESHOLDS = {"": (0.01, 0), "cautious ": (0.02, 1.5), "very cautious ": (0.04, 3)}
_SHARES_OF_A_FINE_TUNE = (1, 0.75, 0.5, 0.25, 0.1)


class Candidate(NamedTuple):
    name: str
    build: Callable[[], Classifier]  # Each is a copy of the model, so only one is made at a time.


class CandidateScore(NamedTuple):
    """A candidate, measured on the images that the choice is made on. Figures are shares of those images."""

    name: str
    cost: float  # On clean images.
    gain: float  # On shifted ones.


def front_ends(model: Classifier, trained: Sequence[str]) -> list[Candidate]:
    """The parts that were `trained`, each with several thresholds below which it leaves an image alone."""

    @torch.no_grad()
    def cautious(of_the_corrector: float, of_the_shield: float) -> Classifier:
        duplicate = copied(model).eval()
        shield, corrector = FrontEnd.of(duplicate.front_end)
        if shield and "shield" in trained:
            shield.outputs.bias[-1] -= of_the_shield
        if isinstance(corrector, Corrector) and "corrector" in trained:
            corrector.least_change.fill_(of_the_corrector)
        return duplicate

    parts = " and ".join(trained)
    return [Candidate(f"a {word}{parts}", partial(cautious, *each)) for word, each in _THRESHOLDS.items() if trained]


def blends(original: Classifier, tuned: Classifier, behind: str | None) -> list[Candidate]:
    """Weights on the line from the original's to the fine-tuned ones (Wortsman et al., 2022)."""

    def blended(share: float) -> Classifier:
        blend = copied(tuned)
        pairs = zip(blend.network.state_dict().values(), original.network.state_dict().values(), strict=True)
        for weights, before in pairs:
            if share < 1 and weights.is_floating_point():
                weights.copy_(before.lerp(weights, share))
        return blend

    name = f"a fine-tune behind {behind}" if behind else "a fine-tune"
    return [
        Candidate(f"{name}, blended with the original at {share:.0%}" if share < 1 else name, partial(blended, share))
        for share in _SHARES_OF_A_FINE_TUNE
    ]


class Judge:
    """Holds the images that the choice is made on, clean and shifted, and the original model's outputs for them."""

    def __init__(
        self,
        original: Classifier,
        images: ImageSet,
        matches: Mapping[str, int],
        is_unseen: bool,
        options: HardenOptions,
    ) -> None:
        """`is_unseen` says whether the original model cannot have trained on the images."""
        self._is_unseen, self._has_labels, self._running = is_unseen, bool(matches), options.running
        self._size = default_batch_size(original)
        batches = labeled_batches(images, matches, original, self._size, self._running.workers)
        self._batches = [batch.to(original.device) for batch in batches]
        self._clean = [batch.pixels for batch in self._batches]

        self._original = Engine(copied(original), self._size)
        started = time.perf_counter()
        self._wanted = _outputs(self._original, self._clean)
        self.seconds_per_image = (time.perf_counter() - started) / len(images)
        self._task, self._answers = original.task.on_their_own(self._wanted)

        self._labels: Tensor | None = None  # Where each is one class.
        self._truths: Any = model_annotations(images, matches, original.count_outputs())
        labels = [batch.labels.cpu() for batch in self._batches if batch.labels is not None]
        if images.masks:
            masks = torch.cat([self._task.reduced(each[:, None])[:, 0] for each in labels])
            self._answers = self._task.targets(self._wanted, masks, np.arange(len(images)))
            self._truths = self._predicted(self._wanted)
        elif labels and original.task is CLASSIFICATION:
            self._labels = torch.cat(labels)

    def label_changes(self, strengths: Sequence[AttackLevel]) -> Iterator[tuple[AttackLevel, int, int]]:
        """Those under which one class passes for an unshifted other, as a lemon turned green does for a lime.

        Under a lamp, the rest of the picture gives the shift away. Where nothing does, the new answer is right.
        """
        usual, before = PhotoColors.of(self._clean), self._predicted(self._wanted)
        for strength in strengths:
            if not strength.settings or not strength.settings.isdisjoint((*LEADING_SETTINGS, "gamma")):
                continue
            shifted = [
                strength.attack.render(batch.pixels, strength.draw(Draws.keyed(0, strength.key, 0, batch.ids)))
                for batch in self._batches
            ]
            mistakes = self._task.mistakes(self._predicted(_outputs(self._original, shifted)), before, None)
            colors = PhotoColors.of(shifted)
            # A class counts only where it is new to the image, which now has the colors of that class's images.
            is_like = (mistakes.expected[usual.nearest(colors)[1]] > 0).mean(1) > 0.5
            is_like[usual.finds_strange(colors)] = False
            is_like &= mistakes.expected == 0
            if turned := mistakes._replace(extra=mistakes.extra * is_like).turned_class():
                yield strength, *turned

    def shift(self, threat: Threat) -> None:
        """Make the shifted images that all candidates share. A search runs against the original model."""
        model, self._shifted = TargetModel(self._original.plain, self._size, task=self._task), []
        targets = (self._answers if self._labels is None else self._labels).split(list(map(len, self._clean)))
        for number in range(_SHIFTS_OF_AN_IMAGE):
            for batch, own in zip(self._batches, targets, strict=True):
                draws = Draws.keyed(self._running.seed, "choosing", number, batch.ids)
                self._shifted.append(attacked(batch.pixels, threat.attacks, draws, model, own.to(batch.pixels.device)))
        self._shifted_outputs = _outputs(self._original, self._shifted)

    def scores(
        self, candidates: Sequence[Candidate], done: int, total: int, are_tuned: bool = False
    ) -> list[CandidateScore]:
        scores = []
        for number, candidate in enumerate(candidates, done + 1):
            self._running.progress.start(f"Trying candidate {number} of {total}", 1)
            engine = Engine(candidate.build(), self._size)
            gain = self._score(_outputs(engine, self._shifted)) - self._score(self._shifted_outputs)
            cost = self._cost(_outputs(engine, self._clean))
            if are_tuned and FrontEnd.of(engine.model.front_end).corrector:
                gain += SHARE_LEFT_UNCORRECTED * self._gain_without_the_front_end(engine)
            scores.append(CandidateScore(candidate.name, cost, gain))
            self._running.progress.advance()
        return scores

    def _gain_without_the_front_end(self, engine: Engine) -> float:
        """A corrector knows these shifts well. Under light that it has not seen, the network is on its own."""
        engine.model.front_end, shifted = self._original.model.front_end, self._shifted[: len(self._clean)]
        return self._score(_outputs(engine, shifted)) - self._score(self._shifted_outputs[: len(self._wanted)])

    def _score(self, outputs: Tensor) -> float:
        """How near the outputs stay to the clean ones, in 0..1, which memorized images show long before an answer does.

        With labels, half of it is being right, and all of it where the original is wrong.
        """

        def each_image(part: Tensor) -> Tensor:
            nearness = (-self._task.divergence(part, self._wanted)).exp().nan_to_num()
            if self._labels is None:
                return nearness
            is_right = (self._task.predict(part) == self._labels).float()
            return torch.where(self._answers == self._labels, (nearness + is_right) / 2, is_right)

        return float(torch.cat([each_image(part) for part in outputs.split(len(self._wanted))]).mean())

    def _cost(self, outputs: Tensor) -> float:
        estimate = _COST_OF_MOVING * _movement(*map(self._task.as_vectors, (outputs, self._wanted))) ** 2
        before, after = self._predicted(self._wanted), self._predicted(outputs)
        if len(self._truths):
            return max(estimate, self._task.score(before, self._truths) - self._task.score(after, self._truths))
        if self._labels is None:
            return estimate if self._has_labels else max(estimate, float(self._task.change(after, before).mean()))
        labels = self._labels.numpy()
        loss = difference(before == labels, after == labels, Design(np.arange(len(labels))))
        if loss.high < 0:  # Memorizing can hide a loss, but cannot feign a gain.
            return 0.0
        return max(loss.value, min(estimate, loss.high) if self._is_unseen else estimate)

    def _predicted(self, outputs: Tensor) -> np.ndarray:
        return self._task.predict(outputs, self._answers).numpy()


def best_of(scores: Sequence[CandidateScore], allowed: float) -> CandidateScore | None:
    """Of those within the limit that gain most, or as good as that, the one that costs least."""
    affordable = [score for score in scores if round(score.cost - allowed, 6) <= 0]
    most = max((score.gain for score in affordable), default=0)
    return min(
        (score for score in affordable if score.gain >= most - _A_TIE), key=lambda score: score.cost, default=None
    )


def choose(scores: Sequence[CandidateScore], options: Hardening) -> tuple[CandidateScore, list[str]]:
    """The winner, and a remark on what a wider limit would allow. The original wins if no candidate gains."""
    allowed, best = options.allowed_drop, best_of(scores, options.allowed_drop)
    # A method that was asked for by name need only do no harm.
    if best and options.method == "auto" and best.gain < _LEAST_GAIN:
        best = None
    floor = best.gain - best.cost if best else 0
    dearer = [score for score in scores if score.cost > allowed and score.gain - score.cost > floor + _LEAST_GAIN]
    if not (offer := min(dearer, key=lambda score: score.cost, default=None)):
        if best:
            return best, []
        raise NoSafeModel("No candidate does better than the model as it is, so keep that one.")
    price = math.ceil(offer.cost * 100)
    if best:
        more = points(offer.gain - best.gain)
        return best, [f"--max-clean-drop {price}% would allow a model that gains about {more} points more."]
    raise NoSafeModel(
        f"No candidate keeps clean accuracy within {allowed * 100:g}%. Allow {price} points of clean accuracy to win "
        f"{offer.gain * 100:.0f} on shifted images.",
        {"--max-clean-drop": f"{price}%"},
    )


@torch.no_grad()
def _outputs(engine: Engine, batches: Sequence[Tensor]) -> Tensor:
    return torch.cat([engine.model.task.reduced(engine.plain(to_float(pixels))).cpu() for pixels in batches])


def _movement(outputs: Tensor, original: Tensor) -> float:
    """Against how far the outputs spread. Scaling all of them changes no answer."""
    ours, theirs = (each.nan_to_num().flatten().double() for each in (outputs, original))
    cosine = max(float(torch.cosine_similarity(ours, theirs, 0)), 1e-6)
    return 0.0 if torch.equal(outputs, original) else math.sqrt(max(0.0, 1 - cosine**2)) / cosine
