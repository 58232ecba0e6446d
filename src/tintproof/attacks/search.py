"""Attacks that look for the worst case, and the bookkeeping that they share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from tintproof.attacks.base import Attack, require_within
from tintproof.attacks.oracle import Objective, Oracle, margin
from tintproof.batch import Batch
from tintproof.color.pixels import to_float, to_uint8
from tintproof.errors import InputError
from tintproof.runtime.memory import Portions
from tintproof.runtime.randomness import Draws


@dataclass(frozen=True)
class Search(Attack):
    """Proposes candidates to a `Hunt`, on a sample of `images` images."""

    kind = "search"
    needs_gradients: ClassVar[bool] = False
    # Whether its candidates depend on the margins of earlier ones. If not, only the answers need be exact.
    adaptive: ClassVar[bool] = True

    images: int = field(default=500, kw_only=True)

    def __post_init__(self) -> None:
        require_within(1, None, images=self.images)

    @property
    def sample_size(self) -> int:
        return self.images

    @abstractmethod
    def budget(self, oracle: Oracle) -> int:
        """The most queries that one image can take."""

    @abstractmethod
    def search(self, hunt: "Hunt", draws: Draws) -> None: ...

    @property
    def fit_size(self) -> int:
        """How many other images the search learns from before it starts."""
        return 0

    def fitted(self, batches: Sequence[Batch], oracle: Oracle, draws: Draws) -> "Search":
        return self

    def require_usable(self, oracle: Oracle) -> None:
        if self.needs_gradients and not oracle.has_gradients:
            raise InputError(f"{self.name} needs gradients, and this model gives none. Choose other attacks.")

    def run(self, pixels: Tensor, targets: Tensor, oracle: Oracle, draws: Draws) -> "Hunt":
        hunt = Hunt(self, pixels, targets, oracle)
        self.search(hunt, draws)
        return hunt


class Hunt:
    """Judges a search's candidates on 8-bit images, keeps each image's worst, and stops spending once it breaks.

    Candidates are parameters `(N, ...)` for all images of the batch. Those of broken images are ignored.
    """

    def __init__(self, attack: Attack, pixels: Tensor, targets: Tensor, oracle: Oracle) -> None:
        self.oracle, self.pixels = oracle, pixels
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
            now, later = np.split(waiting, [self.oracle.batch_size])
            chosen = candidates[rows[now], turns[now]]
            margins[rows[now], turns[now]] = self._judge(rows[now], chosen, self._logits(rows[now], chosen))
            turns, rows = turns[later], rows[later]
        return margins

    @torch.enable_grad()
    def gradient(self, candidates: Tensor, objective: Objective = margin) -> Tensor:
        """Judge the candidates, and return the direction in which the objective rises."""
        gradients = torch.zeros_like(candidates)
        alive = np.flatnonzero(~self.broken)

        def descend(part: slice) -> None:
            rows = alive[part]
            chosen = candidates[rows].requires_grad_()
            logits = self._logits(rows, chosen)
            (gradients[rows],) = torch.autograd.grad(objective(logits, self._targets[rows]).sum(), chosen)
            self._judge(rows, chosen.detach(), logits.detach())

        (self.oracle.gradient_portions or Portions(self.oracle.batch_size)).map(descend, len(alive))
        return gradients.nan_to_num()

    def _logits(self, rows: np.ndarray, candidates: Tensor) -> Tensor:
        shifted = self._attack.apply(self._images[rows], candidates.to(self._images.device))
        rounded = to_float(to_uint8(shifted.detach()))
        if not shifted.requires_grad:
            return self.oracle(rounded)
        # The gradient passes as if nothing were rounded. Unlike clamp's, it also reaches pure black and white.
        return self.oracle(rounded + (shifted - shifted.detach()) * ((shifted >= 0) & (shifted <= 1)))

    def _judge(self, rows: np.ndarray, candidates: Tensor, logits: Tensor) -> Tensor:
        margins = margin(logits, self._targets[rows]).cpu()
        wrong = ((logits.argmax(1) != self._targets[rows]) | logits.isnan().any(1)).tolist()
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
