"""Training a classifier from scratch, with or without the paper's defense."""

from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from tintproof.attacks import Attack, Search, resolve_attacks
from tintproof.attacks.catalog import AttackChoice
from tintproof.color.pixels import to_float
from tintproof.data.labels import model_labels
from tintproof.data.pixel_cache import PixelCache
from tintproof.data.sources import TRAINING_SPLITS, Data, load_data
from tintproof.defense.checkpoint import Checkpoints
from tintproof.defense.classification import fit_network
from tintproof.defense.loop import Trainer
from tintproof.defense.recipe import RecipeChoice, resolve_recipe
from tintproof.errors import InputError
from tintproof.models.architectures import build_network, timm_config
from tintproof.models.classifier import Classifier
from tintproof.models.folder import MODEL_FOLDER, write_model
from tintproof.models.loading import PreprocessingChoice, load_model
from tintproof.models.preprocessing import Preprocessing, carried_by_timm
from tintproof.models.quicknet import QuickNet
from tintproof.runtime.devices import pick_device
from tintproof.runtime.files import PathLike, require_apart
from tintproof.runtime.progress import SILENT, Progress
from tintproof.runtime.randomness import seeded_torch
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
    seed: int = 0,
    workers: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> Classifier:
    """Train a network from random weights, write it to the model folder `out`, and return it.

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
    out, target = Path(out), pick_device(device)
    own = {"none": (), "ccp": "ccp-variable", "adversarial": () if augment else "fgsm"}[defense]
    attacks = training_attacks(own, scale, bias) + training_attacks(augment, scale, bias)
    built_in = "quicknet" if architecture == "cifar_quicknet" else "scratch"
    plan = resolve_recipe(built_in, recipe, epochs=epochs, batch_size=batch_size)
    images = load_data(data, split, prefer=TRAINING_SPLITS).sample(limit, seed)
    if len(classes := images.present_classes) < 2:
        raise InputError(f"{images.source} needs labeled images of two classes or more. Use class folders.")
    require_apart(out, images.source)

    with MODEL_FOLDER.writing(out, overwrite) as draft:
        with seeded_torch(seed, "initial weights"):
            network = build_network(architecture, num_classes=len(classes))
        prepared = Preprocessing.resolve(architecture, carried_by_timm(timm_config(network)), preprocessing)
        model = Classifier(network, prepared, classes, name=architecture).working_copy(target)
        model.count_outputs()
        progress.note(f"Preprocessing: {prepared}")
        progress.note(f"Data: {images}")
        settings = {
            "architecture": architecture,
            "preprocessing": prepared.model_dump(mode="json"),
            "data": images.fingerprint,
            "attacks": describe(attacks),
            "recipe": plan.model_dump(),
            "seed": seed,
        }
        trainer = Trainer(seed, target, Checkpoints(out, settings, overwrite), progress)
        labels = model_labels(images, {name: output for output, name in enumerate(classes)})
        cache = PixelCache([images], labels, prepared.geometry(), draft, workers, progress)
        if isinstance(model.network, QuickNet):
            count = min(len(cache), 1 + _WHITENING_SAMPLE_PIXELS // int(np.prod(prepared.size)))
            sample = to_float(cache[np.linspace(0, len(cache) - 1, count, dtype=int)].pixels.to(target))
            model.network.fit_whitening((sample - model.mean) / model.std)
        fit_network(trainer, model, cache, plan, attacks)
        write_model(model, draft, {"command": "train", **settings, "versions": software_versions()})
    trainer.checkpoints.discard()
    return load_model(out)


def training_attacks(choice: AttackChoice, scale: float | None, bias: float | None) -> list[Attack]:
    attacks = list(resolve_attacks(choice, scale=scale, bias=bias).values()) if choice else []
    for attack in attacks:
        if isinstance(attack, Search) and attack.fit_size:
            raise InputError(f"{attack.name} is fitted to a finished model. Train on mix-search instead.")
    return attacks


def describe(attacks: list[Attack]) -> list[dict[str, Any]]:
    return [{"name": attack.name, **attack.settings} for attack in attacks]
