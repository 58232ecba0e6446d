"""What hardening trains: a shield, a corrector and a fine-tune, each by a recipe that suits the model's size."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from tintproof.attacks import Attack
from tintproof.attacks.ccp import CCPVariable
from tintproof.auditing.evaluator import probe_gradients
from tintproof.color.spaces import CLIPPED, OPPONENT, affine, to_float, to_uint8
from tintproof.data.batches import PixelCache, Prepare
from tintproof.errors import InputError, some
from tintproof.hardening.threat import HardenOptions, Threat
from tintproof.models.classes import are_everyday_objects
from tintproof.models.classifier import Classifier, copied
from tintproof.models.engines import Engine
from tintproof.models.front_ends import CORRECTOR_SIDE, Corrector, FrontEnd, Shield, corrected, thumbnail
from tintproof.models.preprocessing import Preprocessing
from tintproof.runtime.devices import MicroBatches
from tintproof.runtime.randomness import Draws
from tintproof.tasks import CLASSIFICATION
from tintproof.training.augment import move, recolor
from tintproof.training.loop import Objective, Step, Trainer
from tintproof.training.network import fit_network
from tintproof.training.recipe import Recipe, resolve_recipe

# What two cores do in about a quarter of a minute of forward passes, and how many times that a GPU gets.
_OPERATIONS, _ON_A_GPU = 2.5e12, 30
# Small networks are bound by memory, and others may hide their arithmetic. None counts as less than this per pixel.
_LEAST_OPERATIONS_PER_PIXEL, _UNKNOWN_OPERATIONS_PER_PIXEL = 10_000, 40_000
_FEWEST_PASSES_TO_TUNE = 300
PASSES_IN_A_STEP = 5  # The teacher's, and the network's forward and back.
_FEWEST_STEPS, _MOST_STEPS, _BATCH_SIZE = 60, 400, 32
_SHIELD_STEPS_IN_AUTO = 500
_DISTILLATION_FOR_A_SUBSET = 0.9

# Models mind a wrong hue far more than a wrong brightness.
_ERROR_WEIGHTS, _CHROMA_WEIGHT = torch.tensor([[1.0], [4.0], [4.0]]), 2
# Gray photos exist, and a shield that never saw one would tint them.
_GRAY_SHARE = 0.02
_SWAPS = torch.eye(3)[torch.tensor(list(itertools.permutations(range(3)))[1:])]
SHARE_LEFT_UNCORRECTED = 0.3
# The learning rate is the one at which a first step would move the outputs by their own size.
_TRIAL_RATE, _HIGHEST_RATE = 2e-5, 5e-3


@dataclass(frozen=True)
class WorkBudget:
    """How much work hardening spends, from the model's arithmetic and never from a clock, so that runs repeat."""

    passes: float  # The forward passes that one part of the job may take.

    @classmethod
    def of(cls, model: Classifier) -> Self:
        images, frozen = model.sample_images(), copied(model).requires_grad_(False)
        pixels, operations = images[0, 0].numel(), 0.0
        with suppress(RuntimeError), FlopCounterMode(display=False) as counter, torch.no_grad():
            frozen.network_outputs(frozen.normalized(images))
            operations = counter.get_total_flops() / len(images)
        if not operations and not list(model.network.parameters()):
            operations = pixels * _UNKNOWN_OPERATIONS_PER_PIXEL
        # Sample images are smaller than those of a model whose shapes vary.
        scale = min(model.preprocessing.size) ** 2 / pixels if model.preprocessing.keeps_shape else 1
        allowed = _OPERATIONS * (1 if images.is_cpu else _ON_A_GPU)
        return cls(allowed / scale / max(operations, pixels * _LEAST_OPERATIONS_PER_PIXEL))

    def count(self, passes_each: int, fewest: int, most: int) -> int:
        return int(max(fewest, min(most, self.passes / passes_each)))


@dataclass(frozen=True)
class Recipes:
    """A stage without a recipe is left out. The user's recipe is for the fine-tune or, without one, the front end."""

    shield: Recipe | None
    corrector: Recipe | None
    network: Recipe | None
    has_a_set_rate: bool  # Otherwise the fine-tune finds its own.

    @classmethod
    def of(cls, model: Classifier, threat: Threat, options: HardenOptions, budget: WorkBudget, known: float) -> Self:
        """`known` is the share of the model's classes that the labels have."""
        method, flip = options.hardening.method, {"flip": are_everyday_objects(model.classes)}
        finetunes = _finetunes(model, threat, method, budget)

        def users(name: str, defaults: Mapping[str, Any]) -> Recipe:
            recipe = options.training.resolve(name, flip | dict(defaults))
            if recipe.pretrained or recipe.preprocessing:
                raise InputError("harden keeps the model's weights and preprocessing. Take those out of the recipe.")
            if not finetunes and (recipe.freeze or recipe.shield_rate):
                raise InputError("freeze and shield_rate are for a fine-tune. Take them out, or use --method both.")
            if recipe.shield_rate and method == "finetune" and model.front_end is None:
                raise InputError(f"The recipe has a shield_rate, but {model.name} has no shield. Use --method both.")
            return recipe

        def front(name: str, is_needed: bool, defaults: Mapping[str, Any]) -> Recipe | None:
            if method == "finetune" or not is_needed:
                return None
            return resolve_recipe(name, None, flip | dict(defaults)) if finetunes else users(name, defaults)

        cap = {"max_steps": _SHIELD_STEPS_IN_AUTO} if method == "auto" else {}
        fronts = front("shield", bool(threat.for_the_shield), cap), front("corrector", bool(threat.light), {})
        if not finetunes:
            return cls(*fronts, None, True)
        steps = budget.count(4 * _BATCH_SIZE, _FEWEST_STEPS, _MOST_STEPS)
        short = {"min_steps": steps, "max_steps": steps, "bfloat16": model.task is CLASSIFICATION}
        name, defaults = ("finetune", {}) if is_the_papers(model, threat, method) else ("distill", short)
        recipe = users(name, defaults)
        # Labels say nothing of the classes that the data lacks. Only the original model can keep those alive.
        least = 0.0 if known == 1 else _DISTILLATION_FOR_A_SUBSET if known else 1.0
        is_rate_given = recipe.learning_rate == users(name, defaults | {"learning_rate": 1}).learning_rate
        recipe = recipe.model_copy(update={"distillation": max(least, recipe.distillation)})
        return cls(*fronts, recipe, is_rate_given or name == "finetune")

    @property
    def settings(self) -> dict[str, Any]:
        stages = {"shield": self.shield, "corrector": self.corrector, "network": self.network}
        return {stage: recipe.model_dump() for stage, recipe in stages.items() if recipe}


def is_the_papers(model: Classifier, threat: Threat, method: str) -> bool:
    """Asked for by name against remixed channels, a method trains on all of the data and its labels."""
    return method != "auto" and not threat.light and model.task is CLASSIFICATION


def _finetunes(model: Classifier, threat: Threat, method: str, budget: WorkBudget) -> bool:
    uncorrectable = [key for key, attack in threat.others.items() if attack not in threat.for_the_shield]
    is_too_slow = method == "auto" and budget.passes < _FEWEST_PASSES_TO_TUNE and not uncorrectable
    could = method != "shield" and not is_too_slow and bool(list(model.network.parameters()))
    if could and probe_gradients(Engine(copied(model), 2)).usable:
        return True
    if method in ("finetune", "both"):
        raise InputError(f"{model.name} has no weights with gradients to fine-tune in PyTorch. Use --method shield.")
    if uncorrectable:
        raise InputError(f"No color correction can undo {some(uncorrectable)}. Use --method finetune, or leave it out.")
    return False


@dataclass(frozen=True)
class AssortedShifts(Attack):
    """CCP at several scales and biases, white-balance casts and channel swaps."""

    name, kind, randomness = "assorted", "extreme", "per-image"

    def draw(self, draws: Draws) -> Tensor:
        """Return `[matrix | offset]`, `(N, 3, 4)`."""
        family, scale, bias = draws.fork("family").uniform(3, 1, 1).unbind(1)
        # The paper's two settings, then anything around them.
        scale = torch.where(family < 0.45, 2, torch.where(family < 0.55, 1, 0.8 + 1.7 * scale))
        bias = torch.where(family < 0.45, 0, torch.where(family < 0.55, 30, 45 * bias))
        remixed = draws.uniform(3, 3) * scale / 3
        cast = torch.diag_embed((0.9 * draws.fork("cast").uniform(3) - 0.5).exp())
        swapped = _SWAPS[draws.fork("swap").integers(len(_SWAPS))]
        matrix = torch.where(family < 0.78, remixed, torch.where(family < 0.88, cast, swapped))
        return torch.cat([matrix, torch.where(family < 0.78, bias / 255, 0).expand(-1, 3, 1)], 2)

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return affine(images, parameters[..., :3], parameters[..., 3])


def thumbnails_for(preprocessing: Preprocessing) -> Prepare:
    """A front end only ever looks at thumbnails, so fitting one costs the same at any image size."""
    geometry = preprocessing.geometry()

    def prepare(picture: Image.Image) -> Tensor:
        return to_uint8(thumbnail(to_float(geometry(picture))))

    return prepare


def fit_shield(
    trainer: Trainer, shield: Shield, thumbnails: PixelCache, recipe: Recipe, targets: Sequence[Attack] = ()
) -> None:
    """It learns `targets` beside the assorted shifts, so that it keeps those. It needs neither labels nor the model."""
    # The paper's own attack is the largest part of those already.
    attacks = [AssortedShifts(), *(attack for attack in targets if attack != CCPVariable())]
    weighted_basis = (_ERROR_WEIGHTS * OPPONENT).to(trainer.device)

    def loss_at(step: Step) -> Tensor:
        pixels = move(step, recipe)
        shifted = to_float(recolor(pixels, step, recipe, attacks))
        wanted = to_float(pixels)
        gray = (step.draws("gray").uniform(1, 1, 1) < _GRAY_SHARE).to(trainer.device)
        shifted, wanted = (torch.where(gray, wanted.mean(1, keepdim=True), each) for each in (shifted, wanted))
        matrix, offset = shield.correction(shifted)
        # Unclipped, so that an overshoot keeps its gradient.
        error = matrix @ shifted.flatten(2) + offset[..., None] - wanted.flatten(2)
        return torch.matmul(weighted_basis, error).abs().mean()

    shield.requires_grad_(True).to(trainer.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    trainer.fit("shield", Objective(shield.train(), loss_at), thumbnails, recipe)


def fit_corrector(
    trainer: Trainer, network: Corrector, shield: Shield | None, thumbnails: PixelCache, recipe: Recipe, light: Attack
) -> None:
    """It learns to give back the clean pixels, from what the shield makes of the shifted ones."""

    def small(images: Tensor) -> Tensor:
        return thumbnail(images, CORRECTOR_SIDE)

    def loss_at(step: Step) -> Tensor:
        with torch.no_grad():
            pixels = move(step, recipe)
            pixels = pixels if shield else to_uint8(small(to_float(pixels)))
            shifted = to_float(recolor(pixels, step, recipe, [light]))
            shifted = small(shield(shifted) if shield else shifted)
        wanted = small(to_float(pixels))
        error = corrected(shifted, *network.correction(shifted)) - wanted
        error = torch.where(wanted > CLIPPED, error.clamp(max=0), error)  # Beyond white is white.
        return error.abs().mean() + _CHROMA_WEIGHT * (error - error.mean(1, keepdim=True)).abs().mean()

    trainer.fit("corrector", Objective(network.requires_grad_(True), loss_at), thumbnails, recipe)


def fine_tuned(
    trainer: Trainer, original: Classifier, fronted: Classifier, images: PixelCache, recipes: Recipes, threat: Threat
) -> Classifier:
    """A copy of `fronted`, trained behind the front end that it will be delivered with."""
    model, recipe = copied(fronted), recipes.network
    assert recipe is not None
    if not recipes.has_a_set_rate:
        sample = to_float(
            images[np.linspace(0, len(images) - 1, min(len(images), _BATCH_SIZE), dtype=int)].pixels.to(trainer.device)
        )
        recipe = recipe.model_copy(update={"learning_rate": trainer.ranks.from_leader(lambda: _rate(original, sample))})
    front = model.front_end
    if front is not None and FrontEnd.of(front).corrector:
        model.front_end = _Fallible(front)
    fit_network(trainer, model, images, recipe, threat.attacks, original)
    model.front_end = front
    return model.eval()


class _Fallible(nn.Module):
    """A front end that corrects some images only a little, as it does under light unlike any that it has seen."""

    def __init__(self, front: nn.Module) -> None:
        super().__init__()
        self.front = front

    def forward(self, images: Tensor) -> Tensor:
        luck, part = torch.rand(2, len(images), 1, 1, 1).to(images.device)
        return images.lerp(self.front(images), torch.where(luck < SHARE_LEFT_UNCORRECTED, part / 2, 1))


def _rate(original: Classifier, images: Tensor) -> float:
    """Networks differ tenfold in how far the same step moves their outputs, so no one learning rate suits all."""
    model, task, batches = copied(original).requires_grad_(True), original.task, MicroBatches(len(images))

    @torch.no_grad()
    def outputs() -> Tensor:
        return torch.cat(batches.map(lambda rows: task.reduced(model(images[rows])), len(images)))

    def add_gradient(rows: slice) -> None:
        task.divergence(model(images[rows].flip(1) / 2), before[rows]).sum().backward()

    before = outputs()
    batches.map(add_gradient, len(images))
    for weights in model.network.parameters():
        if weights.grad is not None:
            weights.detach().sub_(_TRIAL_RATE * weights.grad.sign())  # Adam's first step.
    ours, theirs = task.as_vectors(outputs()), task.as_vectors(before)
    movement = float(((ours - theirs).norm() / theirs.norm()).nan_to_num())
    return min(_HIGHEST_RATE, _TRIAL_RATE / max(movement, 1e-9))
