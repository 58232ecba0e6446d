"""Searches for the color shift that hurts most."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tintproof.attacks.base import require_within
from tintproof.attacks.ccp import CCPVariable
from tintproof.attacks.search import Search, SearchState
from tintproof.attacks.sweep import per_image
from tintproof.attacks.target import TargetModel
from tintproof.batch import Batch
from tintproof.color.pixels import affine, to_float
from tintproof.color.spaces import from_hsv, to_hsv
from tintproof.runtime.randomness import Draws

MOST_QUERIES = 100_000

# The steps of one descent, in units of eps. The worst matrices lie at or near the corners of the budget.
_DESCENT = (2.0, 1.0, 0.5)
# A climb starts at a corner and then tries each of the nine entries twice.
_CLIMB = 1 + 2 * 9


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
        require_within(1, MOST_QUERIES, draws=self.draws)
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
        require_within(0, MOST_QUERIES, steps=self.steps)
        require_within(1, MOST_QUERIES, queries=self.queries)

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
        require_within(1, MOST_QUERIES, tries=self.tries)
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
        require_within(1, MOST_QUERIES, draws=self.draws)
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
