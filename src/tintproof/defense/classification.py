"""Training a classifier's network, from scratch or from its present weights."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tintproof.attacks import Attack
from tintproof.attacks.oracle import Oracle
from tintproof.color.pixels import to_float
from tintproof.data.pixel_cache import PixelCache
from tintproof.defense.augment import Opponent, move, recolor, shrink
from tintproof.defense.loop import Step, Trainer
from tintproof.defense.recipe import Recipe
from tintproof.models.classifier import Classifier
from tintproof.runtime.devices import has_native_bfloat16

_TEMPERATURE = 2.0


def fit_network(
    trainer: Trainer,
    model: Classifier,
    images: PixelCache,
    recipe: Recipe,
    attacks: Sequence[Attack],
    teacher: Classifier | None = None,
) -> None:
    """Train on recolored images. A shield stays as it is, so the network learns to live with its errors.

    The teacher sees each image before recoloring: its answers are what the model should keep giving.
    """
    if model.shield is not None:
        model.shield.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.network.parameters()):
        model.network.requires_grad_(True)  # Frozen whole, for serving. A partly frozen network stays so.
    distilled = recipe.distillation if teacher else 0.0
    bfloat16 = recipe.bfloat16 and has_native_bfloat16(trainer.device)

    def as_deployed(images: Tensor) -> Tensor:
        """A search's queries must not move batch norm's statistics."""
        training = [part for part in model.modules() if part.training]
        logits = model.eval().in_bfloat16(images, bfloat16)
        for part in training:
            part.training = True
        return logits

    def loss_at(step: Step) -> Tensor:
        clean, labels = move(step, recipe), step.batch.labels
        with torch.no_grad():
            wanted = teacher.in_bfloat16(to_float(clean), bfloat16) if teacher and distilled else None
        targets = wanted.argmax(1) if labels is None and wanted is not None else labels
        opponent = None if targets is None else Opponent(Oracle(as_deployed, len(clean)), targets)
        shown = shrink(to_float(recolor(clean, step, recipe, attacks, opponent)), step, recipe)
        logits = model.in_bfloat16(shown, bfloat16)
        loss: Tensor = logits.new_zeros(())
        if labels is not None and distilled < 1:
            loss += (1 - distilled) * F.cross_entropy(logits, labels, label_smoothing=recipe.label_smoothing)
        if wanted is not None:
            loss += distilled * _divergence(logits, wanted)
        return loss

    trainer.fit("network", model.network, loss_at, images, recipe)


def _divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    """The distillation loss of Hinton, Vinyals and Dean (2015)."""
    student, teacher = ((each / _TEMPERATURE).log_softmax(1) for each in (logits, wanted))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True) * _TEMPERATURE**2
