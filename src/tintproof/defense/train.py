"""Training a classifier, with or without the paper's defense."""

from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch

from tintproof.attacks.catalog import AttackChoice
from tintproof.color.pixels import to_float
from tintproof.data.batches import fingerprint_of, stream_pixels, without_unreadable
from tintproof.data.labels import model_labels
from tintproof.data.pixel_cache import PixelCache, cached_pixels
from tintproof.data.sources import Data, open_data
from tintproof.data.splits import FOR_TRAINING
from tintproof.defense.augment import describe, training_attacks
from tintproof.defense.checkpoint import Checkpoints
from tintproof.defense.classification import fit_network
from tintproof.defense.loop import Trainer
from tintproof.defense.options import TrainOptions
from tintproof.defense.starting_point import starting_network
from tintproof.errors import InputError
from tintproof.models.classes import are_everyday_objects
from tintproof.models.classifier import Classifier
from tintproof.models.front_end import shipped_shield
from tintproof.models.loading import PreprocessingChoice
from tintproof.models.manifest import MODEL_FOLDER
from tintproof.models.preprocessing import Preprocessing
from tintproof.models.quicknet import QuickNet
from tintproof.models.storing import write_model
from tintproof.models.timm_models import describe_timm
from tintproof.options import read_options
from tintproof.runtime.devices import pick_device
from tintproof.runtime.files import PathLike, require_apart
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
    preprocessing: PreprocessingChoice | None = None,
    **options: Any,
) -> Classifier:
    """Train a network from random or published weights, write it to the model folder `out`, and return it.

    If training is interrupted, the same call resumes it.

    Args:
        architecture: `cifar_quicknet`, `cifar_resnet56` or another of ours, or any timm name.
        defense: `"ccp"` recolors a share of the images with `ccp-variable`, at `scale` and `bias`.
            `"adversarial"` attacks that share with `fgsm`, or instead with `augment`, such as `"noise"`.
        options: The fields of the groups in `TrainOptions`. `label_map` merges or renames classes.
    """
    given = read_options(TrainOptions, "train", options)
    training, selection, running = given.training, given.selection, given.running
    if defense not in get_args(Defense):
        raise InputError(f"There is no defense '{defense}'. Choose from: {', '.join(get_args(Defense))}.")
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
        own: AttackChoice = {"none": (), "ccp": "ccp-variable", "adversarial": () if training.augment else "fgsm"}[
            defense
        ]
        if not (
            attacks := [*training_attacks(own, recipe).values(), *training_attacks(training.augment, recipe).values()]
        ):
            # Copies and a shield are parts of a defense, so the same recipe without one gives the control.
            recipe = recipe.model_copy(update={"color_draws": "fresh", "shield_rate": 0.0})
        with seeded_torch(seed, "initial weights"):
            network = starting_network(architecture, classes, recipe)
        carried = {**describe_timm(network).preprocessing, **recipe.preprocessing}
        prepared = Preprocessing.resolve(architecture, carried, preprocessing)
        shield = shipped_shield() if recipe.shield_rate else None
        model = Classifier(network, prepared, classes, shield=shield, name=str(out), sources=[out.resolve()])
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
        mine = trainer.share(images)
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
        model.network.fit_whitening(model.network_input(to_float(sample.to(model.mean.device))))
