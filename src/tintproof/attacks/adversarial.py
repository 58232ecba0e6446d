"""The attacks that the paper compares itself with, and random controls of the same size. None is about color."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from tintproof.attacks.base import Attack, TargetModel, require_within
from tintproof.attacks.search import Search, SearchState
from tintproof.runtime.randomness import Draws

_MUTATION = 0.5


@dataclass(frozen=True)
class FGSM(Search):
    """One gradient step of eps levels on every pixel."""

    name, about_color, needs_gradients = "fgsm", False, True

    eps: float = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(0, 255, eps=self.eps)

    def budget(self, model: TargetModel) -> int:
        return 2

    def search(self, state: SearchState, draws: Draws) -> None:
        state.ask(self.eps * state.gradient(torch.zeros(state.pixels.shape), state.model.task.loss).sign())

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        # Added in whole levels. A sum that rounded to just above 1 would be clipped, and lose its gradient.
        return ((images * 255).round() + parameters.reshape(images.shape)) / 255


@dataclass(frozen=True)
class PGD(FGSM):
    """Many gradient steps, within eps levels of every pixel."""

    name = "pgd"

    steps: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(1, 10_000, steps=self.steps)

    def budget(self, model: TargetModel) -> int:
        return self.steps + 1

    def search(self, state: SearchState, draws: Draws) -> None:
        # Madry et al.'s step size: enough to cross the whole budget and move along its far side.
        stride, change = 2.5 * self.eps / self.steps, torch.zeros(state.pixels.shape)
        # A pixel that has reached black or white must not bank further steps.
        levels = state.pixels.cpu().float()
        lowest, highest = (-levels).clamp(min=-self.eps), (255 - levels).clamp(max=self.eps)
        for _ in range(self.steps):
            change = (change + stride * state.gradient(change, state.model.task.loss).sign()).clamp(lowest, highest)
        state.ask(change)


@dataclass(frozen=True)
class Noise(Attack):
    """Gaussian noise of sigma levels, with no search."""

    name, kind, randomness, about_color = "noise", "extreme", "per-image", False

    sigma: float = 8

    def __post_init__(self) -> None:
        require_within(0, 255, sigma=self.sigma)

    def draw(self, draws: Draws) -> Tensor:
        """A seed in two parts, each small enough for float32 to hold."""
        return draws.integers(2**24, 2).float()

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        seeds = [f"{first:.0f}/{second:.0f}" for first, second in parameters.tolist()]
        uniform = Draws.keyed(0, self.name, 0, seeds).uniform(*images.shape[1:]).clamp(min=2**-25)
        return images + torch.erfinv(2 * uniform - 1).to(images) * (2**0.5 * self.sigma / 255)


@dataclass(frozen=True)
class RandomPixel(Attack):
    """One pixel repainted at random, with no search."""

    name, kind, randomness, about_color = "random-pixel", "extreme", "per-image", False

    def draw(self, draws: Draws) -> Tensor:
        return draws.uniform(5)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return _repaint(images, parameters)


@dataclass(frozen=True)
class OnePixel(Search):
    """The worst single pixel, by differential evolution.

    After Su, Vargas and Sakurai (arXiv 1710.08864), at their settings.
    """

    name, about_color = "one-pixel", False

    images: int = field(default=40, kw_only=True)
    population: int = 400
    generations: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(4, 10_000, population=self.population)
        require_within(0, 10_000, generations=self.generations)

    def budget(self, model: TargetModel) -> int:
        return self.population * (self.generations + 1)

    def search(self, state: SearchState, draws: Draws) -> None:
        parents = draws.uniform(self.population, 5)
        # Colors start as N(128, 127), which after clipping favors the extremes.
        parents[..., 2:] = (0.5 + torch.erfinv(2 * parents[..., 2:] - 1) * 2**0.5 / 2).clamp(0, 1)
        margins, rows = state.ask_each(parents), torch.arange(len(draws))[:, None]
        for generation in range(self.generations):
            if state.over:
                return
            picks = draws.fork(str(generation)).integers(self.population, 3, self.population).unbind(1)
            base, one, other = (parents[rows, pick] for pick in picks)
            children = (base + _MUTATION * (one - other)).clamp(0, 1)
            tried = state.ask_each(children)
            parents, margins = torch.where((tried < margins)[..., None], children, parents), tried.minimum(margins)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return _repaint(images, parameters)


def _repaint(images: Tensor, parameters: Tensor) -> Tensor:
    """Parameters are (x, y, red, green, blue), all in 0..1."""
    height, width = images.shape[-2:]
    across, down = ((parameters[:, at] * side).long().clamp(max=side - 1) for at, side in enumerate((width, height)))
    painted = images.clone()
    painted[torch.arange(len(images), device=images.device), :, down, across] = parameters[:, 2:]
    return painted
