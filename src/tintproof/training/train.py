"""Training a classifier, with or without the paper's defense."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from tintproof.color.spaces import to_float
from tintproof.data.batches import PixelCache, cached_pixels, fingerprint_of, stream_pixels, without_unreadable
from tintproof.data.labels import LabelRules, match_names, model_labels
from tintproof.data.opening import Data, open_data
from tintproof.data.source import FOR_TRAINING
from tintproof.errors import InputError
from tintproof.models.architectures import QuickNet, build_network
from tintproof.models.classes import are_everyday_objects, spellings
from tintproof.models.classifier import Classifier
from tintproof.models.front_ends import shipped_shield
from tintproof.models.loading import PreprocessingChoice
from tintproof.models.preprocessing import Preprocessing
from tintproof.models.store import MODEL_FOLDER, write_model
from tintproof.models.timm_models import describe_timm, download_timm
from tintproof.options import RecipeOptions, Running, Selection, read_options, require_among
from tintproof.runtime.devices import pick_device
from tintproof.runtime.files import PathLike, require_apart, software_versions
from tintproof.runtime.randomness import seeded_torch
from tintproof.runtime.ranks import Ranks
from tintproof.training.augment import describe, training_attacks
from tintproof.training.checkpoint import Checkpoints
from tintproof.training.loop import Trainer
from tintproof.training.network import fit_network
from tintproof.training.recipe import Recipe, resolve_recipe

Defense = Literal["none", "ccp", "adversarial"]

_WHITENING_SAMPLE_PIXELS = 2_000_000


@dataclass(frozen=True)
class Training(RecipeOptions):
    def resolve(self, built_in: str, defaults: Mapping[str, Any] | None = None) -> Recipe:
        options = {"epochs": self.epochs, "batch_size": self.batch_size, "scale": self.scale, "bias": self.bias}
        return resolve_recipe(built_in, self.recipe, defaults, **options)


@dataclass(frozen=True)
class TrainOptions:
    training: Training
    selection: Selection
    labels: LabelRules
    running: Running


def train(
    architecture: str,
    data: Data,
    out: PathLike,
    *,
    defense: Defense = "ccp",
    preprocessing: PreprocessingChoice | None = None,
    **options: Any,
) -> Classifier:
    """Train a network from random or published weights, write it to the model folder `out`, and return it.

    If training is interrupted, the same call resumes it.

    Args:
        architecture: `cifar_quicknet`, `cifar_resnet56` or another of ours, or any timm name.
        defense: `"ccp"` recolors a share of the images with `ccp-variable`, at `scale` and `bias`.
            `"adversarial"` attacks that share with `fgsm`, or instead with `augment`, such as `"noise"`.
        options: Those of `tintproof train --help`. `label_map` merges or renames classes.
    """
    given = read_options(TrainOptions, "train", options)
    training, selection, running = given.training, given.selection, given.running
    require_among("defense", defense, Defense)
    out, device, ranks = Path(out), pick_device(running.device), Ranks.join(running.distributed)
    seed, progress = running.seed, running.progress

    images = open_data(data, progress=progress).images(selection.split, FOR_TRAINING)
    names = given.labels.own_classes(images)
    images = images.sample(selection.limit, seed)
    images = without_unreadable(images, running.workers, progress, ranks) if selection.skip_unreadable else images
    if len(classes := list(dict.fromkeys(names[name] for name in images.present_classes))) < 2 or images.annotations:
        raise InputError(f"{images.source} needs images of two classes or more, with one each. Use class folders.")
    require_apart(out, images.source, *images.folders())

    with ranks.writing(MODEL_FOLDER, out, running.overwrite) as draft:
        checkpoints = Checkpoints(out, ranks)
        begun = checkpoints.version_1_settings()
        defaults = {"flip": begun["recipe"]["flip"] if "recipe" in begun else are_everyday_objects(classes)}
        recipe = training.resolve("quicknet" if architecture == "cifar_quicknet" else "scratch", defaults)
        own = {"none": None, "ccp": "ccp-variable", "adversarial": None if training.augment else "fgsm"}[defense]
        attacks = [*training_attacks(own, recipe).values(), *training_attacks(training.augment, recipe).values()]
        if not attacks:
            # Copies and a shield are parts of a defense, so the same recipe without one gives the control.
            recipe = recipe.model_copy(update={"color_draws": "fresh", "shield_rate": 0.0})
        with seeded_torch(seed, "initial weights"):
            network = _starting_network(architecture, classes, recipe)
        carried = {**describe_timm(network).known_preprocessing, **recipe.preprocessing}
        prepared = Preprocessing.resolve(architecture, carried, preprocessing)
        shield = shipped_shield() if recipe.shield_rate else None
        model = Classifier(network, prepared, classes, front_end=shield, name=str(out), sources=[out.resolve()])
        model = model.working_copy(device)
        model.count_outputs()
        progress.note(
            f"Model: {architecture}, from {'published' if recipe.pretrained else 'random'} weights, on {device}"
        )
        progress.note(f"Preprocessing: {prepared}")
        progress.note(f"Data: {images}")
        settings = {
            "architecture": architecture,
            "preprocessing": prepared.model_dump(mode="json"),
            "data": fingerprint_of(images, ranks).total,
            "classes": classes,
            "attacks": describe(attacks),
            "recipe": recipe.model_dump(),
            "seed": seed,
        }
        checkpoints.begin(settings, running.overwrite)
        trainer = Trainer(seed, device, checkpoints, progress)
        mine = trainer.portion(images)
        labels = model_labels(mine, {name: classes.index(names[name]) for name in images.present_classes})
        pixels = stream_pixels(mine, prepared.geometry(), running.workers)
        with cached_pixels(mine.ids, labels, pixels, draft, progress) as cache:
            _fit_first_layer(model, cache)
            fit_network(trainer, model, cache, recipe, attacks)
            model.training_images = np.vstack(ranks.gather(cache.signatures()))
        if ranks.leads:
            write_model(model, draft, {"command": "train", **settings, "versions": software_versions()})
    checkpoints.discard()
    model = model.working_copy(torch.device("cpu"))
    return model.to(memory_format=torch.contiguous_format)


def _fit_first_layer(model: Classifier, cache: PixelCache) -> None:
    if isinstance(model.network, QuickNet):
        count = min(len(cache), 1 + _WHITENING_SAMPLE_PIXELS // int(np.prod(model.preprocessing.size)))
        sample = cache[np.linspace(0, len(cache) - 1, count, dtype=int)].pixels
        model.network.fit_whitening(model.network_input(to_float(sample.to(model.device))))


def _starting_network(architecture: str, classes: Sequence[str], recipe: Recipe) -> nn.Module:
    """Random weights, or timm's published ones under a head for the data's classes."""
    if not recipe.pretrained:
        mirroring = {"mirror": recipe.flip} if architecture == "cifar_quicknet" else {}
        return build_network(architecture, num_classes=len(classes), **mirroring)
    found = download_timm(architecture)
    network: Any = found.network
    published = network.get_classifier()
    network.reset_classifier(len(classes))
    with suppress(InputError):  # Unless the published head knows every class, a fresh one is right.
        rows = match_names({name: name for name in classes}, [spellings(name) for name in found.classes or ()])
        _copy_rows(published, network.get_classifier(), [rows[name] for name in classes])
    started: nn.Module = network
    return started


@torch.no_grad()
def _copy_rows(source: nn.Module, head: nn.Module, rows: Sequence[int]) -> None:
    if isinstance(source, nn.Module) and isinstance(head, nn.Module):  # A distilled network has a pair of heads.
        for old, new in zip(source.parameters(), head.parameters(), strict=True):
            new.copy_(old[list(rows)])
