"""Training a classifier's network, from scratch or from its present weights."""

import fnmatch
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tintproof.attacks import Attack
from tintproof.attacks.oracle import Oracle
from tintproof.color.pixels import to_float
from tintproof.data.pixel_cache import PixelCache
from tintproof.defense.augment import Opponent, move, recolor, shrink
from tintproof.defense.loop import Step, Trainer
from tintproof.defense.optimizers import SHIELD
from tintproof.defense.recipe import Recipe
from tintproof.errors import InputError, some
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
    """Train on recolored images. Without a `shield_rate`, a shield stays as it is and the network learns its errors.

    The teacher sees each image before recoloring: its answers are what the model should keep giving.
    """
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

    trainer.fit("network", _trainable(model, recipe), loss_at, images, recipe)


def _trainable(model: Classifier, recipe: Recipe) -> nn.Module:
    weights = dict(model.network.named_parameters())
    if not any(weight.requires_grad for weight in weights.values()):
        model.network.requires_grad_(True)  # Frozen whole, for serving. A partly frozen network stays so.
    for pattern in recipe.freeze:
        if not (names := fnmatch.filter(weights, pattern)):
            raise InputError(f"freeze has '{pattern}', which fits no weights. Their names are like {some(weights)}.")
        for name in names:
            weights[name].requires_grad_(False)
    if not any(weight.requires_grad for weight in weights.values()):
        raise InputError("freeze leaves no weights to train. Narrow its patterns.")
    if model.shield is not None:
        model.shield.requires_grad_(bool(recipe.shield_rate))
    if model.shield is None or not recipe.shield_rate:
        return model.network
    # Its weights alone, so that it stays in evaluation mode and keeps the statistics of all kinds of shifts.
    return nn.ModuleDict({"network": model.network, SHIELD: nn.ParameterList(model.shield.parameters())})


def _divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    """The distillation loss of Hinton, Vinyals and Dean (2015)."""
    student, teacher = ((each / _TEMPERATURE).log_softmax(1) for each in (logits, wanted))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True) * _TEMPERATURE**2
