"""Training a classifier, with or without the paper's defense."""

from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch

from tintproof.attacks import Attack, Search, resolve_attacks
from tintproof.attacks.catalog import AttackChoice
from tintproof.auditing.provenance import shared_fingerprint
from tintproof.color.pixels import to_float
from tintproof.data.batches import without_unreadable
from tintproof.data.labels import model_labels
from tintproof.data.pixel_cache import PixelCache
from tintproof.data.source import TRAINING_SPLITS
from tintproof.data.sources import Data, open_data
from tintproof.defense.checkpoint import Checkpoints
from tintproof.defense.classification import fit_network
from tintproof.defense.loop import Trainer
from tintproof.defense.recipe import Recipe, RecipeChoice, resolve_recipe
from tintproof.defense.starting_point import starting_network
from tintproof.errors import InputError
from tintproof.models.classifier import Classifier
from tintproof.models.folder import MODEL_FOLDER, read_shield, write_model
from tintproof.models.loading import PreprocessingChoice
from tintproof.models.preprocessing import Preprocessing
from tintproof.models.quicknet import QuickNet
from tintproof.models.shield import SHIPPED_SHIELD
from tintproof.models.timm_models import describe_timm
from tintproof.runtime.devices import pick_device
from tintproof.runtime.files import PathLike, require_apart
from tintproof.runtime.progress import SILENT, Progress
from tintproof.runtime.randomness import seeded_torch
from tintproof.runtime.ranks import Ranks
from tintproof.runtime.versions import software_versions

Defense = Literal["none", "ccp", "adversarial"]

_WHITENING_SAMPLE_PIXELS = 2_000_000


def train(
    architecture: str,
    data: Data,
    out: PathLike,
    *,
    defense: Defense = "ccp",
    augment: AttackChoice = (),
    scale: float | None = None,
    bias: float | None = None,
    recipe: RecipeChoice | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    preprocessing: PreprocessingChoice | None = None,
    split: str | None = None,
    limit: int | None = None,
    skip_unreadable: bool = False,
    seed: int = 0,
    workers: int | None = None,
    device: str = "auto",
    distributed: bool | None = None,
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> Classifier:
    """Train a network from random or published weights, write it to the model folder `out`, and return it.

    If training is interrupted, the same call resumes it.

    Args:
        architecture: `cifar_quicknet`, `cifar_resnet56` or another of ours, or any timm name.
        defense: `"ccp"` recolors a share of the images with `ccp-variable`, at `scale` and `bias`.
            `"adversarial"` attacks that share with `fgsm`, or instead with `augment`, such as `"noise"`.
        augment: More attacks to recolor with.
        recipe: A TOML file, a mapping or a Recipe, laid over the built-in one.
    """
    if defense not in get_args(Defense):
        raise InputError(f"There is no defense '{defense}'. Choose from: {', '.join(get_args(Defense))}.")
    out, target, ranks = Path(out), pick_device(device), Ranks.join(distributed)
    built_in = "quicknet" if architecture == "cifar_quicknet" else "scratch"
    plan = resolve_recipe(built_in, recipe, epochs=epochs, batch_size=batch_size, scale=scale, bias=bias)
    own = {"none": (), "ccp": "ccp-variable", "adversarial": () if augment else "fgsm"}[defense]
    if not (attacks := training_attacks(own, plan) + training_attacks(augment, plan)):
        # Copies and a shield are parts of a defense, so the same recipe without one gives the control.
        plan = plan.model_copy(update={"color_draws": "fresh", "shield_rate": 0.0})
    images = open_data(data, progress=progress).images(split, TRAINING_SPLITS).sample(limit, seed)
    images = without_unreadable(images, workers, progress, ranks) if skip_unreadable else images
    if len(classes := images.present_classes) < 2:
        raise InputError(f"{images.source} needs labeled images of two classes or more. Use class folders.")
    require_apart(out, images.source)

    with ranks.writing(MODEL_FOLDER, out, overwrite) as draft:
        with seeded_torch(seed, "initial weights"):
            network = starting_network(architecture, images, plan.pretrained)
        carried = {**describe_timm(network).preprocessing, **plan.preprocessing}
        prepared = Preprocessing.resolve(architecture, carried, preprocessing)
        shield = read_shield(SHIPPED_SHIELD) if plan.shield_rate else None
        model = Classifier(network, prepared, classes, shield=shield, name=str(out), sources=[out.resolve()])
        model = model.working_copy(target)
        model.count_outputs()
        progress.note(
            f"Model: {architecture}, from {'published' if plan.pretrained else 'random'} weights, on {target}"
        )
        progress.note(f"Preprocessing: {prepared}")
        progress.note(f"Data: {images}")
        settings = {
            "architecture": architecture,
            "preprocessing": prepared.model_dump(mode="json"),
            "data": shared_fingerprint(images, ranks),
            "attacks": describe(attacks),
            "recipe": plan.model_dump(),
            "seed": seed,
        }
        trainer = Trainer(seed, target, Checkpoints(out, settings, overwrite, ranks), progress)
        mine = trainer.share(images)
        labels = model_labels(mine, {name: output for output, name in enumerate(classes)})
        cache = PixelCache([mine], labels, prepared.geometry(), draft, workers, progress)
        if isinstance(model.network, QuickNet):
            count = min(len(cache), 1 + _WHITENING_SAMPLE_PIXELS // int(np.prod(prepared.size)))
            sample = to_float(cache[np.linspace(0, len(cache) - 1, count, dtype=int)].pixels.to(target))
            model.network.fit_whitening(model.network_input(sample))
        fit_network(trainer, model, cache, plan, attacks)
        if ranks.leads:
            write_model(model, draft, {"command": "train", **settings, "versions": software_versions()})
    trainer.checkpoints.discard()
    return model.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload,no-any-return]


def training_attacks(choice: AttackChoice, recipe: Recipe) -> list[Attack]:
    attacks = list(resolve_attacks(choice, scale=recipe.scale, bias=recipe.bias).values()) if choice else []
    for attack in attacks:
        if isinstance(attack, Search) and attack.fit_size:
            raise InputError(f"{attack.name} is fitted to a finished model. Train on mix-search instead.")
    return attacks


def describe(attacks: list[Attack]) -> list[dict[str, Any]]:
    return [{"name": attack.name, **attack.settings} for attack in attacks]
