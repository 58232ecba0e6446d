"""Fixing a trained model, and measuring whether it worked."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from tintproof.attacks.catalog import AttackChoice, resolve_attacks
from tintproof.auditing.audit import audit
from tintproof.auditing.provenance import shared_fingerprint
from tintproof.data.batches import without_unreadable
from tintproof.data.imageset import ImageSet
from tintproof.data.labels import LabelOrder, LabelRules, model_labels
from tintproof.data.pixel_cache import PixelCache
from tintproof.data.sources import Data, open_data
from tintproof.defense.checkpoint import Checkpoints
from tintproof.defense.classification import fit_network
from tintproof.defense.evaluation import divide
from tintproof.defense.loop import Trainer
from tintproof.defense.recipe import Recipe, RecipeChoice, resolve_recipe
from tintproof.defense.restoration import fit_shield, thumbnails_for
from tintproof.defense.train import describe, training_attacks
from tintproof.errors import InputError, require_at_least
from tintproof.models.classifier import Classifier
from tintproof.models.folder import AUDITS, MODEL_FOLDER, read_shield, write_model
from tintproof.models.loading import Model, load_model
from tintproof.models.shield import SHIPPED_SHIELD
from tintproof.report.changes import Comparison
from tintproof.report.comparison import compare
from tintproof.report.page import comparison_page
from tintproof.report.run_folder import COMPARISON_PAGE
from tintproof.runtime.devices import pick_device
from tintproof.runtime.files import PathLike, require_apart
from tintproof.runtime.progress import SILENT, Progress
from tintproof.runtime.ranks import Ranks
from tintproof.runtime.versions import software_versions

Method = Literal["shield", "finetune", "both"]

_DISTILLATION_FOR_A_SUBSET = 0.9


@dataclass(frozen=True)
class Hardened:
    """`comparison` and its `page` are None if there were no images to audit on. `note` says which were used."""

    model: Classifier
    comparison: Comparison | None
    page: Path | None
    note: str


def harden(
    model: Model,
    data: Data | None = None,
    *,
    out: PathLike,
    method: Method = "shield",
    augment: AttackChoice | None = None,
    scale: float | None = None,
    bias: float | None = None,
    recipe: RecipeChoice | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    split: str | None = None,
    limit: int | None = None,
    labeled: bool = True,
    label_map: Mapping[str, str] | None = None,
    label_order: LabelOrder | None = None,
    skip_unreadable: bool = False,
    eval_data: Data | None = None,
    eval_limit: int | None = None,
    attacks: AttackChoice | None = None,
    suite: str | None = None,
    trials: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    device: str = "auto",
    distributed: bool | None = None,
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> Hardened:
    """Write a model that withstands color shifts to the folder `out`, and audit it before and after.

    The given model is left as it was. If training is interrupted, the same call resumes it.

    Args:
        data: Training images, with or without labels. Without any, `"shield"` uses the shipped shield.
        method: A `"shield"` in front of the untouched network, a `"finetune"` of the network, or `"both"`.
        augment: The attacks that a fine-tune recolors with, at `scale` and `bias`. The default is CCP.
        recipe: Changes to the fine-tune or, for `"shield"`, to the shield's fit. So are `epochs` and `batch_size`.
        eval_data: Images to audit on. The default is the validation or test split, or else held-out images.
        attacks: What to audit with, on at most `eval_limit` images. The default `suite` here is `"quick"`.
    """
    original, out, target, ranks = load_model(model), Path(out), pick_device(device), Ranks.join(distributed)
    _require_possible(method, original, data)
    require_at_least(1, trials=trials, eval_limit=eval_limit)
    suite = suite or (None if attacks else "quick")
    resolve_attacks(attacks, suite, scale, bias)  # Fail now and not after training.
    recipes = _recipes(method, recipe, epochs=epochs, batch_size=batch_size, scale=scale, bias=bias)
    if method == "finetune" and recipes["network"].shield_rate and original.shield is None:
        raise InputError(f"The recipe has a shield_rate, but {original.name} has no shield. Use --method both.")
    recolorings = training_attacks(augment or "ccp-variable", recipes.get("network") or recipes["shield"])
    rules = LabelRules(label_map or {}, label_order)

    def screen(images: ImageSet) -> ImageSet:
        return without_unreadable(images, workers, progress, ranks) if skip_unreadable else images

    own, other = (
        None if each is None else open_data(each, labeled=labeled, progress=progress) for each in (data, eval_data)
    )
    training, evaluation, note = divide(own, split, other, seed, screen)
    require_apart(out, *original.sources, *(images.source for images in (training, evaluation) if images))

    with ranks.writing(MODEL_FOLDER, out, overwrite) as draft:
        hardened = original.working_copy(target)
        hardened.name, outputs = str(out), hardened.count_outputs()
        if evaluation:
            rules.within(evaluation).match(evaluation, original.class_spellings(), outputs)
        if "shield" in recipes:
            hardened.shield = read_shield(SHIPPED_SHIELD).to(target)

        settings: dict[str, Any] = {"method": method, "model": original.fingerprint(), "seed": seed}
        matches = {}
        if training:
            if "network" in recipes:
                matches = rules.within(training).match(training, original.class_spellings(), outputs)
                recipes["network"] = _with_enough_distillation(recipes["network"], matches, outputs)
            training = training.sample(limit, seed)
            progress.note(f"Training data: {training}")
            settings |= {
                "data": shared_fingerprint(training, ranks),
                "labels": matches,
                "attacks": describe(recolorings),
            }
            settings |= {stage: each.model_dump() for stage, each in recipes.items()}
        trainer = Trainer(seed, target, Checkpoints(out, settings, overwrite, ranks), progress)

        mine = training and trainer.share(training)
        if mine and hardened.shield and "shield" in recipes:
            cache = PixelCache([mine], None, thumbnails_for(original.preprocessing), draft, workers, progress)
            fit_shield(trainer, hardened.shield, cache, recipes["shield"])
        if mine and "network" in recipes:
            prepare, labels = original.preprocessing.geometry(), model_labels(mine, matches)
            cache = PixelCache([mine], labels, prepare, draft, workers, progress)
            fit_network(trainer, hardened, cache, recipes["network"], recolorings, original.working_copy(target))
        if ranks.leads:
            write_model(hardened, draft, {"command": "harden", **settings, "versions": software_versions()})

        comparison = None
        if evaluation:
            options: dict[str, Any] = {"attacks": attacks, "suite": suite, "trials": trials, "scale": scale}
            options |= {"bias": bias, "label_map": rules.within(evaluation).renames, "label_order": label_order}
            options |= {"limit": eval_limit, "seed": seed, "workers": workers, "device": device}
            for name, each in (("before", original), ("after", hardened)):
                audit(each, evaluation, draft / AUDITS / name, distributed=distributed, progress=progress, **options)
            comparison = ranks.from_leader(lambda: _compared(draft / AUDITS, note))
    trainer.checkpoints.discard()
    page = out / AUDITS / COMPARISON_PAGE if comparison else None
    return Hardened(hardened.to(original.mean.device), comparison, page, note)


def _compared(audits: Path, note: str) -> Comparison:
    comparison = compare(audits / "before", audits / "after")
    (audits / COMPARISON_PAGE).write_text(comparison_page(comparison, note), "utf-8")
    return comparison


def _require_possible(method: Method, model: Classifier, data: Data | None) -> None:
    if method not in get_args(Method):
        raise InputError(f"There is no method '{method}'. Choose from: {', '.join(get_args(Method))}.")
    if method != "shield" and data is None:
        raise InputError(f"--method {method} needs training images. Give DATA, or use --method shield.")
    if method != "shield" and not list(model.network.parameters()):
        raise InputError(f"{model.name} has no weights to fine-tune in PyTorch. Use --method shield.")


def _with_enough_distillation(recipe: Recipe, matches: Mapping[str, int], outputs: int) -> Recipe:
    """Labels say nothing of the classes that the data lacks. Only the original model can keep those alive."""
    if len(set(matches.values())) == outputs:
        return recipe
    least = _DISTILLATION_FOR_A_SUBSET if matches else 1.0
    return recipe.model_copy(update={"distillation": max(least, recipe.distillation)})


def _recipes(method: Method, given: RecipeChoice | None, **options: float | None) -> dict[str, Recipe]:
    """The stages that a method trains, each with its recipe."""
    own = resolve_recipe("shield" if method == "shield" else "finetune", given, **options)
    if own.pretrained or own.preprocessing:
        raise InputError("harden keeps the model's weights and preprocessing. Take those out of the recipe.")
    if method == "shield" and (own.freeze or own.shield_rate):
        raise InputError("freeze and shield_rate are for a fine-tune. Take them out, or use --method both.")
    if method == "shield":
        return {"shield": own}
    return {"shield": resolve_recipe("shield"), "network": own} if method == "both" else {"network": own}
