"""Fitting a corrector, and finding the shifts that it must not undo because they change what an image shows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tintproof.batch import Batch
from tintproof.color.pixels import to_float
from tintproof.data.pixel_cache import PixelCache
from tintproof.defense.augment import move, recolor
from tintproof.defense.loop import Objective, Step, Trainer
from tintproof.defense.recipe import Recipe
from tintproof.defense.threat import CameraChain, Condition
from tintproof.models.classifier import Classifier
from tintproof.models.corrector import Corrector
from tintproof.models.front_end import FrontEnd
from tintproof.models.shield import thumbnail
from tintproof.runtime.randomness import Draws
from tintproof.stats.figures import MEAN
from tintproof.stats.ranges import LEADING_SETTINGS
from tintproof.tasks import CLASSIFICATION

_PIXEL_WEIGHT, _CHROMA_WEIGHT, _GATE_WEIGHT, _ANSWER_WEIGHT = 3, 6, 0.1, 0.2
# An image counts as wholly shifted once its values have moved this far on average.
_CLEARLY_SHIFTED = 0.04
# A shift changes the label if it turns this share of a class into another, and at least so many images.
_TURNED_SHARE, _FEWEST_TURNED = 0.4, 4
_IMAGES_AT_ONCE = 32


class LabelChange(NamedTuple):
    condition: str
    before: int
    after: int

    def in_words(self, titles: Sequence[str]) -> str:
        turned = f"{titles[self.before]} pass for {titles[self.after]}"
        return f"Left out {self.condition}: it makes {turned}, so there color is the label."


def fit_corrector(
    trainer: Trainer,
    stage: str,
    front: FrontEnd,
    images: PixelCache,
    recipe: Recipe,
    conditions: Sequence[Condition],
    model: Classifier | None = None,
) -> None:
    """It learns to give back the clean pixels and, through a `model` that has gradients, the clean answers."""
    corrector, chain = _corrector_of(front), [CameraChain(tuple(conditions))]

    def loss_at(step: Step) -> Tensor:
        pixels = move(step, recipe)
        with torch.no_grad():
            clean, shifted = to_float(pixels), to_float(recolor(pixels, step, recipe, chain))
            if model is None:
                clean, shifted = thumbnail(clean), thumbnail(shifted)
            is_shifted = ((shifted - clean).abs().mean((1, 2, 3)) / _CLEARLY_SHIFTED).clamp(max=1)
            shifted = _behind(front.shield, shifted)
        corrected, evidence = corrector.propose(shifted)
        error = corrected - clean
        loss = _PIXEL_WEIGHT * error.abs().mean() + _CHROMA_WEIGHT * (error - error.mean(1, keepdim=True)).abs().mean()
        loss = loss + _GATE_WEIGHT * F.binary_cross_entropy_with_logits(evidence, is_shifted)
        if model is None:
            return loss
        with torch.no_grad():
            wanted = model.network_logits(model.normalized(clean))
        outputs = model.network_logits(model.normalized(corrected.clamp(0, 1)))
        return loss + _ANSWER_WEIGHT * model.task.divergence(outputs, wanted).mean()

    trainer.fit(stage, Objective(corrector.requires_grad_(True), loss_at), images, recipe)
    corrector.requires_grad_(False)


@torch.no_grad()
def label_changes(
    front: FrontEnd, model: Classifier, sample: Batch, conditions: Sequence[Condition]
) -> Iterator[LabelChange]:
    """The conditions under which one class passes for an unshifted other, as a lemon turned green does for a lime.

    Under a lamp, the rest of the picture gives the shift away. Where nothing does, the new answer is the right one.
    """
    if model.task is not CLASSIFICATION:
        return
    corrector = _corrector_of(front)

    def answers_and_evidence(pixels: Tensor) -> tuple[np.ndarray, np.ndarray]:
        answers, evidence = [], []
        for part in pixels.split(_IMAGES_AT_ONCE):
            images = _behind(front.shield, to_float(part.to(model.mean.device)))
            answers.append(model.task.predict(model.network_logits(model.normalized(images))).cpu())
            evidence.append(corrector.propose(images)[1].cpu())
        return torch.cat(answers).numpy(), torch.cat(evidence).numpy()

    classes, usual_evidence = answers_and_evidence(sample.pixels)
    sizes = Counter(classes.tolist())
    if sum(size >= _FEWEST_TURNED for size in sizes.values()) < 2:
        return
    for condition in filter(_could_change_a_label, conditions):
        parameters = condition.parameters(Draws.keyed(0, condition.key, 0, sample.ids))
        answers, evidence = answers_and_evidence(condition.attack.render(sample.pixels, parameters))
        # As unremarkable as nine in ten of the images that really are of the class.
        ordinary = {label: np.quantile(usual_evidence[classes == label], 0.9) for label in sizes}
        passes = [
            before != after and each <= ordinary.get(after, -np.inf)
            for before, after, each in zip(classes, answers, evidence, strict=True)
        ]
        turned = Counter(zip(classes[passes].tolist(), answers[passes].tolist(), strict=True))
        for (before, after), count in turned.most_common():
            if count >= max(_FEWEST_TURNED, _TURNED_SHARE * sizes[before]):
                yield LabelChange(condition.name, before, after)
                break


def _could_change_a_label(condition: Condition) -> bool:
    """Under another light, or a real camera, a thing stays what it is, however the model takes it."""
    is_light = condition.level is not None and not condition.level.position.keys().isdisjoint(LEADING_SETTINGS)
    return not (is_light or condition.attack.scope == "field" or condition.attack.name == MEAN)


def _corrector_of(front: FrontEnd) -> Corrector:
    assert front.corrector is not None
    return front.corrector


def _behind(shield: nn.Module | None, images: Tensor) -> Tensor:
    return images if shield is None else shield(images)
