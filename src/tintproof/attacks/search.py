"""Attacks that look for the worst case, and the bookkeeping that they share."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from tintproof.attacks.base import Attack, Level, Proposal, require_within
from tintproof.attacks.target import TargetModel
from tintproof.color.pixels import to_float, to_uint8
from tintproof.errors import InputError
from tintproof.runtime.memory import MicroBatches
from tintproof.runtime.randomness import Draws

Objective = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Search(Attack):
    """Proposes candidates to a `SearchState`, on a sample of `images` images."""

    kind = "search"
    queries_model = True
    needs_gradients: ClassVar[bool] = False
    adaptive: ClassVar[bool] = True

    images: int = field(default=500, kw_only=True)

    def __post_init__(self) -> None:
        require_within(1, None, images=self.images)

    @property
    def sample_size(self) -> int:
        return self.images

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
