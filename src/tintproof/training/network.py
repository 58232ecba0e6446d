"""Training a model's network, from scratch or from its present weights."""

import fnmatch
from collections.abc import Sequence

import numpy as np
import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

from tintproof.attacks import Attack
from tintproof.attacks.base import TargetModel
from tintproof.color.spaces import to_float
from tintproof.data.batches import PixelCache
from tintproof.errors import InputError, is_out_of_memory, some
from tintproof.models.classifier import Classifier, copied
from tintproof.runtime.devices import has_native_bfloat16
from tintproof.runtime.randomness import seeded_torch
from tintproof.training.augment import move, recolor, shrink
from tintproof.training.loop import SHIELD, Objective, Step, Trainer
from tintproof.training.recipe import Recipe

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_REGULARIZERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout, DropPath, StochasticDepth)
_IMAGES_FOR_THE_PRECISION_CHECK = 16
# Rounding alone leaves a deep network's gradient roughly in place, and each weight's about as large.
_LEAST_COSINE, _MOST_GROWTH = 0.5, 10
# Beyond this, a divergence counts by its logarithm, so that images which a shift has ruined do not steer the training.
_LARGE_DIVERGENCE = 0.5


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
    task, distilled = model.task, recipe.distillation if teacher else 0.0
    trained = _trainable(model, recipe)
    _start_training(model.network, recipe, is_fresh=teacher is None)
    sample = images[np.arange(min(len(images), _IMAGES_FOR_THE_PRECISION_CHECK))].pixels.to(trainer.device)
    sizes = [to_float(sample), *([shrink(to_float(sample), 0, recipe)] if recipe.small_start else [])]
    bfloat16 = recipe.bfloat16 and all(trainer.ranks.gather(all(_trusts_bfloat16(model, each) for each in sizes)))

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
        own_task, targets = task.on_their_own(wanted) if labels is None and wanted is not None else (task, labels)
        recolored = recolor(clean, step, recipe, attacks, TargetModel(as_deployed, len(clean), task=own_task), targets)
        outputs = model.in_bfloat16(shrink(to_float(recolored), step.elapsed, recipe), bfloat16)
        loss: Tensor = outputs.new_zeros(())
        if labels is not None and distilled < 1:
            loss = loss + (1 - distilled) * task.loss(outputs, labels, recipe.label_smoothing).mean()
        if wanted is not None:
            loss = loss + distilled * (task.divergence(outputs, wanted) / _LARGE_DIVERGENCE).log1p().mean()
        return loss

    trainer.fit("network", Objective(trained, loss_at), images, recipe)


def _start_training(network: nn.Module, recipe: Recipe, is_fresh: bool) -> None:
    """A user's own modules stay in evaluation mode: in training they may return something else, and be misread."""
    network.train(is_fresh)
    for part in network.modules():
        if isinstance(part, _NORMS):
            part.training = not recipe.freeze_norm
        elif isinstance(part, _REGULARIZERS):
            part.training = recipe.dropout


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
    if model.front_end is not None:
        model.front_end.requires_grad_(bool(recipe.shield_rate))
    if model.front_end is None or not recipe.shield_rate:
        return model.network
    # Its weights alone, so that it stays in evaluation mode and keeps the statistics of all kinds of shifts.
    return nn.ModuleDict({"network": model.network, SHIELD: nn.ParameterList(model.front_end.parameters())})


def _trusts_bfloat16(model: Classifier, images: Tensor) -> bool:
    """bfloat16 goes wrong without an error. So compare its gradients with float32's, in the mode of the training."""
    if not has_native_bfloat16(images.device) or (images.is_cpu and _has_an_unsuited_convolution(model, images)):
        return False
    try:
        exact, rough = (_gradients(model, images, in_bfloat16) for in_bfloat16 in (False, True))
    except RuntimeError as error:  # Some operations have no bfloat16 form. Any other fault shows again in training.
        return is_out_of_memory(error)
    whole = [torch.cat(gradients) for gradients in (exact, rough)]
    floor = whole[0].norm() / len(exact)
    stays_in_scale = all(
        ours.norm() <= _MOST_GROWTH * (true.norm() + floor) for true, ours in zip(exact, rough, strict=True)
    )
    return stays_in_scale and bool(torch.cosine_similarity(whole[0], whole[1], 0) >= _LEAST_COSINE)


def _gradients(model: Classifier, images: Tensor, in_bfloat16: bool) -> list[Tensor]:
    duplicate = copied(model).requires_grad_(True)
    with seeded_torch(0, "precision"):
        outputs = duplicate.in_bfloat16(images, in_bfloat16)
    targets = torch.arange(len(images), device=images.device) % outputs.shape[1]
    model.task.loss(outputs, targets).mean().backward()
    return [weight.grad.flatten() for weight in duplicate.network.parameters() if weight.grad is not None]


@torch.no_grad()
def _has_an_unsuited_convolution(model: Classifier, images: Tensor) -> bool:
    """In bfloat16 on a CPU, the gradient of a grouped one takes several times as long as in float32.

    That of one which strides over a tiny map is wrong in some runs and not in others, so no comparison is safe.
    """
    duplicate, found = copied(model).eval(), []

    def look(convolution: nn.Conv2d, inputs: tuple[Tensor, ...]) -> None:
        found.append(convolution.groups > 1 or min(inputs[0].shape[-2:]) < max(convolution.stride))

    for part in duplicate.network.modules():
        if isinstance(part, nn.Conv2d):
            part.register_forward_pre_hook(look)
    duplicate(images[:2])
    return any(found)
