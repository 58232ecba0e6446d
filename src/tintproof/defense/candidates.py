"""Trains a front end and a fine-tune against a threat, and offers each at several degrees of caution."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from tintproof.color.pixels import to_float, to_uint8
from tintproof.data.batches import Prepare, stream_pixels
from tintproof.data.imageset import ImageSet
from tintproof.data.labels import model_labels
from tintproof.data.pixel_cache import PixelCache, cached_pixels
from tintproof.defense.budget import Budget
from tintproof.defense.choosing import Candidate, Chooser
from tintproof.defense.classification import fit_network
from tintproof.defense.correction import LabelChange, fit_corrector, label_changes
from tintproof.defense.loop import Trainer
from tintproof.defense.recipe import Recipe
from tintproof.defense.restoration import fit_shield, thumbnails_for
from tintproof.defense.threat import Threat
from tintproof.models.classifier import Classifier
from tintproof.models.copying import copied
from tintproof.models.corrector import Corrector
from tintproof.models.front_end import FrontEnd, shipped_shield
from tintproof.runtime.randomness import seeded_torch

# In logits of the gate. The first is the front end as it was trained.
_CAUTIONS = (0.0, 1.5, 3.0)
_SMALL_SIDE = 48
# A blend aims this far below the clean cost that is allowed, since the estimate of that is rough.
_HEADROOM = 0.8
_HALVINGS = 5


@dataclass
class CandidateTrainer:
    """`recipes` holds one for each stage that is to run."""

    original: Classifier
    trainer: Trainer
    recipes: Mapping[str, Recipe]
    threat: Threat
    budget: Budget
    chooser: Chooser
    left_out: list[LabelChange] = field(default_factory=list)

    def train(
        self, images: ImageSet, matches: Mapping[str, int], scratch: Path, workers: int | None
    ) -> list[Candidate]:
        mine, geometry = self.trainer.share(images), self.original.preprocessing.of_one_size().geometry()

        @contextmanager
        def cached(prepare: Prepare) -> Iterator[PixelCache]:
            pixels, labels = stream_pixels(mine, prepare, workers), model_labels(mine, matches) if matches else None
            with cached_pixels(mine.ids, labels, pixels, scratch, self.trainer.progress) as cache:
                yield cache

        model = self.original.working_copy(self.trainer.device)
        front, starting_points = FrontEnd.of(model.shield), []
        if "shield" in self.recipes:
            if front.shield is None:
                front = front._replace(shield=shipped_shield().to(self.trainer.device))
                starting_points.append(Candidate("the shipped shield", partial(copied, _with_front(model, front))))
            assert front.shield is not None
            with cached(thumbnails_for(model.preprocessing.of_one_size())) as cache:
                fit_shield(self.trainer, front.shield, cache, self.recipes["shield"], self.threat.for_the_shield)
        tuned, caution = None, 0.0
        if self.recipes.keys() - {"shield"}:
            with cached(geometry) as cache:
                if "corrector" in self.recipes:
                    with cached(lambda picture: _small(geometry, picture)) as small:
                        front = self._with_corrector(front, small, cache)
                if "network" in self.recipes:
                    # Behind the front end as it will be used, so that the network learns what that lets through.
                    tuned = self._cautious(_with_front(model, front), caution := self._affordable_caution(model, front))
                    attacks = self.threat.training_attacks
                    fit_network(self.trainer, tuned, cache, self.recipes["network"], attacks, self.original)
        return [*starting_points, *self._offers(_with_front(model, front), tuned, caution)]

    def _with_corrector(self, front: FrontEnd, small: PixelCache, full: PixelCache) -> FrontEnd:
        with seeded_torch(self.trainer.seed, "corrector"):
            front = front._replace(corrector=(front.corrector or Corrector()).to(self.trainer.device))
        fit_corrector(self.trainer, "corrector", front, small, self.recipes["corrector"], self.threat.camera)

        count = min(len(full), self.budget.images(2 * len(self.threat.camera), 60, 300))
        sample = full[np.linspace(0, len(full) - 1, count, dtype=int)]
        changes = label_changes(front, self.original, sample, self.threat.camera)
        self.left_out = self.trainer.ranks.from_leader(lambda: list(changes))
        if len(self.left_out) < len(self.threat.camera):
            self.threat = self.threat.without([change.condition for change in self.left_out])

        recipe = self.recipes["refinement"]
        images, model = (full, copied(self.original).requires_grad_(False)) if recipe.distillation else (small, None)
        fit_corrector(self.trainer, "refinement", front, images, recipe, self.threat.camera, model)
        return front

    def _offers(self, fronted: Classifier, tuned: Classifier | None, caution: float) -> Iterator[Candidate]:
        has_front = bool(self.recipes.keys() & {"shield", "corrector"})
        front_name = " and ".join(f"a {stage}" for stage in ("shield", "corrector") if stage in self.recipes)
        for each in self._cautions if has_front else ():
            yield Candidate(f"{front_name}{_in_words(each)}", partial(self._cautious, fronted, each))
        if tuned is None:
            return
        behind = f" behind {front_name}{_in_words(caution)}" if has_front else ""
        share = self._affordable_share(tuned)
        for each in dict.fromkeys((1.0, share, share / 2)):
            blended = f", blended with the original at {each:.0%}" if each < 1 else ""
            yield Candidate(f"a fine-tune{behind}{blended}", partial(self._blended, tuned, each), each)

    @property
    def _cautions(self) -> tuple[float, ...]:
        """Images held out of one set share its scenes, so they hide how often a corrector acts on new ones."""
        is_hard_to_judge = "corrector" in self.recipes and not self.chooser.is_unseen
        return _CAUTIONS[1:] if is_hard_to_judge else _CAUTIONS

    def _affordable_caution(self, model: Classifier, front: FrontEnd) -> float:
        """The boldest front end that leaves most of the allowance to the fine-tune."""
        for caution in self._cautions:
            cost = self.chooser.estimated_cost(self._cautious(_with_front(model, front), caution))
            if cost <= self.chooser.allowed_cost / 3:
                break
        return caution

    def _cautious(self, model: Classifier, caution: float) -> Classifier:
        model = copied(model).eval()
        shield, corrector = FrontEnd.of(model.shield)
        with torch.no_grad():
            if shield is not None and "shield" in self.recipes:
                shield.outputs.bias[-1] -= caution
            if corrector is not None and "corrector" in self.recipes:
                corrector.caution.fill_(caution)
        return model

    def _affordable_share(self, tuned: Classifier) -> float:
        def is_affordable(share: float) -> bool:
            return self.chooser.estimated_cost(self._blended(tuned, share)) <= _HEADROOM * self.chooser.allowed_cost

        if is_affordable(1):
            return 1.0
        low, high = 0.0, 1.0
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (middle, high) if is_affordable(middle) else (low, middle)
        return low or high

    def _blended(self, tuned: Classifier, share: float) -> Classifier:
        """Weights on the line from the original's to the fine-tuned ones (Wortsman et al., 2022)."""
        blend = copied(tuned)
        pairs = zip(blend.network.state_dict().values(), self.original.network.state_dict().values(), strict=True)
        for weights, before in pairs:
            if share < 1 and weights.is_floating_point():
                weights.copy_(before + share * (weights - before))
        return blend


def _with_front(model: Classifier, front: FrontEnd) -> Classifier:
    fronted, module = copied(model), front.module()
    fronted.shield = None if module is None else copied(module)
    return fronted.eval()


def _in_words(caution: float) -> str:
    return f" at caution {caution:g}" if caution else ""


def _small(geometry: Prepare, picture: Image.Image) -> Tensor:
    """A little larger than the thumbnail that a corrector sees, so that zooming in keeps its detail."""
    pixels = geometry(picture)
    if min(pixels.shape[-2:]) <= _SMALL_SIDE:
        return pixels
    return to_uint8(F.interpolate(to_float(pixels)[None], _SMALL_SIDE, mode="area")[0])
