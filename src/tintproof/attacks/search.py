"""Attacks that ask the model, to find the color shift that hurts each image most."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from tintproof.attacks.base import Attack, Level, Proposal, SampledAttack, TargetModel, per_image, require_within
from tintproof.attacks.ccp import CCPVariable
from tintproof.batch import Batch
from tintproof.color.spaces import affine, from_hsv, to_float, to_hsv, to_uint8
from tintproof.errors import InputError
from tintproof.runtime.devices import MicroBatches
from tintproof.runtime.randomness import Draws

Objective = Callable[[Tensor, Tensor], Tensor]

_MOST_QUERIES = 100_000

# The steps of one descent, in units of eps. The worst matrices lie at or near the corners of the budget.
_DESCENT = (2.0, 1.0, 0.5)
# A climb starts at a corner and then tries each of the nine entries twice.
_CLIMB = 1 + 2 * 9


@dataclass(frozen=True)
class Search(SampledAttack):
    """Proposes candidates to a `SearchState`, on a sample of `images` images."""

    kind = "search"
    queries_model = True
    needs_gradients: ClassVar[bool] = False
    adaptive: ClassVar[bool] = True

    images: int = field(default=500, kw_only=True)

    @abstractmethod
    def budget(self, model: TargetModel) -> int:
        """The most queries that one image can take."""

    @abstractmethod
    def search(self, state: "SearchState", draws: Draws) -> None: ...

    def uses_gradients(self, model: TargetModel) -> bool:
        if self.needs_gradients and not model.has_gradients:
            raise InputError(f"{self.name} needs gradients, and this model gives none. Choose other attacks.")
        return self.needs_gradients

    def propose(
        self,
        pixels: Tensor,
        targets: Tensor | None,
        model: TargetModel | None,
        draws: Draws,
        level: Level | None = None,
    ) -> Proposal:
        if targets is None or model is None:
            raise InputError(f"{self.name} searches a model, and has none here. Choose another attack.")
        state = self.run(pixels, targets, model, draws)
        return Proposal(state.worst, state.queries)

    def run(self, pixels: Tensor, targets: Tensor, model: TargetModel, draws: Draws) -> "SearchState":
        state = SearchState(self, pixels, targets, model)
        self.search(state, draws)
        return state


class SearchState:
    """Tries a search's candidates on 8-bit images, keeps each image's worst, and stops spending once it breaks.

    Candidates are parameters `(N, ...)` for all images of the batch. Those of broken images are ignored.
    """

    def __init__(self, attack: Attack, pixels: Tensor, targets: Tensor, model: TargetModel) -> None:
        self.model, self.pixels = model, pixels
        self.worst = torch.empty(0)
        self.queries = np.zeros(len(pixels), np.int64)
        self.broken = np.zeros(len(pixels), bool)
        self._attack, self._images, self._targets = attack, to_float(pixels), targets.to(pixels.device)
        self._lowest = np.full(len(pixels), np.inf)

    @property
    def over(self) -> bool:
        return bool(self.broken.all())

    def ask(self, candidates: Tensor) -> Tensor:
        """The margin of each image under its candidate."""
        return self.ask_each(candidates[:, None])[:, 0]

    @torch.no_grad()
    def ask_each(self, candidates: Tensor) -> Tensor:
        """The margins `(N, K)` of K candidates for each image, tried in order."""
        margins = torch.full(candidates.shape[:2], -torch.inf)
        turns, rows = np.indices(margins.T.shape).reshape(2, -1)
        while (waiting := np.flatnonzero(~self.broken[rows])).size:
            now, later = np.split(waiting, [self.model.batch_size])
            chosen = candidates[rows[now], turns[now]]
            margins[rows[now], turns[now]] = self._keep_worst(rows[now], chosen, self._logits(rows[now], chosen))
            turns, rows = turns[later], rows[later]
        return margins

    @torch.enable_grad()
    def gradient(self, candidates: Tensor, objective: Objective | None = None) -> Tensor:
        """Try the candidates, and return the direction in which the objective, by default the margin, rises."""
        objective = objective or self.model.task.margin
        gradients = torch.zeros_like(candidates)
        alive = np.flatnonzero(~self.broken)

        def descend(part: slice) -> None:
            rows = alive[part]
            chosen = candidates[rows].requires_grad_()
            logits = self._logits(rows, chosen)
            (gradients[rows],) = torch.autograd.grad(objective(logits, self._targets[rows]).sum(), chosen)
            self._keep_worst(rows, chosen.detach(), logits.detach())

        (self.model.gradient_batches or MicroBatches(self.model.batch_size)).map(descend, len(alive))
        return gradients.nan_to_num()

    def _logits(self, rows: np.ndarray, candidates: Tensor) -> Tensor:
        shifted = self._attack.apply(self._images[rows], candidates.to(self._images.device))
        rounded = to_float(to_uint8(shifted.detach()))
        if not shifted.requires_grad:
            return self.model(rounded)
        # The gradient passes as if nothing were rounded. Unlike clamp's, it also reaches pure black and white.
        return self.model(rounded + (shifted - shifted.detach()) * ((shifted >= 0) & (shifted <= 1)))

    def _keep_worst(self, rows: np.ndarray, candidates: Tensor, logits: Tensor) -> Tensor:
        task, targets = self.model.task, self._targets[rows]
        margins = task.margin(logits, targets).cpu()
        wrong = (~task.keeps(task.predict(logits, targets).cpu().numpy(), targets.cpu().numpy())).tolist()
        if not self.worst.numel():
            self.worst = candidates.new_zeros(len(self.broken), *candidates.shape[1:])
        # One by one, so that an image's first breaking candidate wins however candidates were batched.
        for position, (row, value) in enumerate(zip(rows.tolist(), margins.tolist(), strict=True)):
            if not self.broken[row]:
                self.queries[row] += 1
                self.broken[row] = wrong[position]
                if wrong[position] or value <= self._lowest[row]:
                    self._lowest[row], self.worst[row] = value, candidates[position]
        return margins


@dataclass(frozen=True)
class CCPWorst(Search):
    """The worst of many CCP draws for each image."""

    name, adaptive = "ccp-worst", False

    draws: int = 50
    scale: float = 2.0
    bias: float = 0.0
    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(1, _MOST_QUERIES, draws=self.draws)
        self._ccp()

    def budget(self, model: TargetModel) -> int:
        return self.draws

    def search(self, state: SearchState, draws: Draws) -> None:
        state.ask_each(self.low + (self.high - self.low) * draws.uniform(self.draws, 3, 3))

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return self._ccp().apply(images, parameters)

    def _ccp(self) -> CCPVariable:
        return CCPVariable(self.scale, self.bias, self.low, self.high)


@dataclass(frozen=True)
class _NearIdentity(Search):
    """Matrices whose entries lie within `eps` of the identity's. A position in -1..1 is in units of `eps`."""

    eps: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(0, 1, eps=self.eps)

    def matrices(self, positions: Tensor) -> Tensor:
        return torch.eye(3) + self.eps * positions

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return affine(images, parameters.reshape(-1, 3, 3))


@dataclass(frozen=True)
class MixSearch(_NearIdentity):
    """The worst small remix for each image."""

    name = "mix-search"

    steps: int = 24
    queries: int = 300

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(0, _MOST_QUERIES, steps=self.steps)
        require_within(1, _MOST_QUERIES, queries=self.queries)

    def uses_gradients(self, model: TargetModel) -> bool:
        return model.has_gradients and self.steps > 0

    def budget(self, model: TargetModel) -> int:
        return self.steps + 1 if self.uses_gradients(model) else self.queries

    def search(self, state: SearchState, draws: Draws) -> None:
        if not self.uses_gradients(state.model):
            climb(lambda corners: state.ask(self.matrices(corners)), draws, self.queries)
            return
        positions = torch.zeros(len(draws), 3, 3)
        for step in range(self.steps):
            descent, stage = divmod(step, len(_DESCENT) + 1)
            if stage < len(_DESCENT):
                uphill = state.gradient(self.matrices(positions)).sign()
                positions = (positions - _DESCENT[stage] * uphill).clamp(-1, 1)
            else:
                state.ask(self.matrices(positions))
                positions = random_corners(draws.fork(str(descent)))
        state.ask(self.matrices(positions))


@dataclass(frozen=True)
class UniversalMix(_NearIdentity):
    """One small remix that hurts most, found on other images."""

    name = "universal-mix"

    fit_images: int = 200
    tries: int = 57

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(1, _MOST_QUERIES, tries=self.tries)
        require_within(1, 10_000, fit_images=self.fit_images)

    @property
    def fit_size(self) -> int:
        return self.fit_images

    def budget(self, model: TargetModel) -> int:
        return 1

    @torch.no_grad()
    def fitted(self, batches: Sequence[Batch], model: TargetModel, draws: Draws) -> Search:
        targets = [
            model.task.predict(model(to_float(each.pixels))) if each.labels is None else each.labels for each in batches
        ]

        def confidence(corner: Tensor) -> Tensor:
            # Smoother than accuracy, so that a few hundred images can tell neighboring corners apart.
            shifted = (to_float(self.render(each.pixels, self.matrices(corner))) for each in batches)
            shares = ((-model.task.loss(model(images), to)).exp() for images, to in zip(shifted, targets, strict=True))
            return torch.cat(list(shares)).mean(0, keepdim=True).cpu()

        return _OneMatrix(self.eps, tuple(climb(confidence, draws, self.tries).flatten().tolist()))

    def search(self, state: SearchState, draws: Draws) -> None:
        raise TypeError("universal-mix must be fitted first")


@dataclass(frozen=True)
class _OneMatrix(_NearIdentity):
    position: tuple[float, ...] = ()

    def budget(self, model: TargetModel) -> int:
        return 1

    def search(self, state: SearchState, draws: Draws) -> None:
        state.ask(self.matrices(torch.tensor(self.position).view(3, 3)).expand(len(draws), 3, 3))


@dataclass(frozen=True)
class HSVSearch(Search):
    """Random hue turns with growing changes of saturation.

    After Hosseini and Poovendran (arXiv 1804.00499), who add to the saturation. Other tools multiply it.
    """

    name, adaptive = "hsv-search", False

    draws: int = 100
    degrees: float = 180
    saturation: float = 1
    mode: Literal["add", "multiply"] = "add"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(1, _MOST_QUERIES, draws=self.draws)
        require_within(0, 180, degrees=self.degrees)
        require_within(0, 1, saturation=self.saturation)

    def budget(self, model: TargetModel) -> int:
        return self.draws

    def search(self, state: SearchState, draws: Draws) -> None:
        turn, change = (2 * draws.uniform(self.draws, 2) - 1).unbind(2)
        state.ask_each(torch.stack([turn * self.degrees, change * torch.linspace(0, self.saturation, self.draws)], 2))

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        hue, saturation, value = to_hsv(images)
        turn, change = per_image(parameters).split(1, 1)
        saturation = saturation + change if self.mode == "add" else saturation * (1 + change)
        return from_hsv(hue + turn / 360, saturation.clamp(0, 1), value)


def random_corners(draws: Draws) -> Tensor:
    return 2.0 * draws.integers(2, 3, 3) - 1


def climb(score: Callable[[Tensor], Tensor], draws: Draws, queries: int) -> Tensor:
    """Find corners `(N, 3, 3)` with low scores, by flipping one sign at a time from random starts."""
    best = current = torch.zeros(len(draws), 3, 3)
    lowest = current_score = torch.full((len(draws),), torch.inf)
    for query in range(queries):
        start, stage = divmod(query, _CLIMB)
        flip = 1 - 2 * torch.eye(9)[stage % 9].view(3, 3)
        proposal = current * flip if stage else random_corners(draws.fork(str(start)))
        scores = score(proposal)
        moves = (scores < current_score) | (stage == 0)
        current, current_score = (
            torch.where(moves.view(-1, 1, 1), proposal, current),
            scores.where(moves, current_score),
        )
        best, lowest = torch.where((scores < lowest).view(-1, 1, 1), proposal, best), scores.minimum(lowest)
    return best
