"""The study: its data sets, models and budgets, the jobs that they make, its folder, and the published figures."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from pydantic import BaseModel, TypeAdapter

from tintproof.errors import InputError, differences, some
from tintproof.models.store import MANIFEST, read_manifest
from tintproof.report.store import REPORT
from tintproof.runtime.files import atomic_file, read_json, read_toml, require_known_format
from tintproof.runtime.output_folders import finish_interrupted_write
from tintproof.training.recipe import Recipe, resolve_recipe
from tintproof.training.train import Defense

RECIPES = Path(__file__).parent / "recipes"
DEFENSES: tuple[Defense, ...] = get_args(Defense)
# The paper calls its adversarial attack designed noise, and gives no code or strength. This is our stand-in.
ADVERSARY = "noise"

FORMAT_VERSION = 1
SETTINGS = "study.json"

SCHEMES = ("ccp-fixed", "ccp-variable")


class Budget(BaseModel):
    trials: int
    limit: int | None = None
    attacks: list[str]
    recipe: dict[str, Any] | None = None
    remarks: list[str] = []


class StudyModel(BaseModel):
    title: str
    architecture: str
    published_as: str | None = None
    quick: dict[str, Any]
    from_scratch: dict[str, Any] = {}  # Laid over `quick`, where the ImageNet weights cannot be had.


class StudyData(BaseModel):
    title: str
    classes: int
    class_names: str | None = None  # A pattern that tells a part of this set from another set.
    images: tuple[int, int]  # To train on and to score on.
    remarks: list[str] = []
    models: dict[str, StudyModel]


class Study(BaseModel):
    budgets: dict[str, Budget]
    datasets: dict[str, StudyData]


@dataclass(frozen=True)
class Job:
    """One network to train and audit."""

    model: str
    defense: Defense
    architecture: str
    recipe: Recipe
    budget: Budget

    @property
    def name(self) -> str:
        return f"{self.model}-{self.defense}"


@cache
def study() -> Study:
    return Study.model_validate(read_toml(Path(__file__).with_name("study.toml")))


def plan_jobs(
    dataset: str,
    budget: str,
    models: Sequence[str] = (),
    defenses: Sequence[str] = (),
    from_scratch: Collection[str] = (),
) -> list[Job]:
    """Every model with every defense, or those that are named. Those in `from_scratch` forgo ImageNet's weights."""
    _require_among("data set", [dataset], study().datasets)
    _require_among("budget", [budget], study().budgets)
    known, spending = study().datasets[dataset].models, study().budgets[budget]
    _require_among(f"{dataset} model", models, known)
    _require_among("defense", defenses, DEFENSES)
    chosen = {name: model for name, model in known.items() if name in models or not models}
    return [
        Job(name, defense, model.architecture, recipe, spending)
        for name, model in chosen.items()
        for defense in DEFENSES
        if defense in defenses or not defenses
        for recipe in [_recipe(f"{dataset}-{name}", model, defense, spending, name in from_scratch)]
    ]


def _recipe(name: str, model: StudyModel, defense: Defense, budget: Budget, from_scratch: bool) -> Recipe:
    fields = read_toml(RECIPES / f"{name}.toml")
    if budget.recipe is not None:
        preprocessing = fields.get("preprocessing", {}) | model.quick.get("preprocessing", {})
        fields |= budget.recipe | model.quick | {"preprocessing": preprocessing}
        fields |= model.from_scratch if from_scratch else {}
        # A defense's copies double an epoch. In so short a run, the extra steps would hide what the defense costs.
        fields["epochs"] *= 2 if defense == "none" else 1
    return resolve_recipe("scratch", fields | ({"pretrained": False} if from_scratch else {}))


def _require_among(kind: str, names: Sequence[str], known: Collection[str]) -> None:
    if strays := [name for name in names if name not in known]:
        raise InputError(f"The study has no {kind} {some(strays)}. Choose from: {', '.join(known)}.")


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    def model(self, job: Job) -> Path:
        return self.path / "models" / job.name

    def run(self, job: Job) -> Path:
        return self.path / "runs" / job.name

    def has_model(self, job: Job) -> bool:
        finish_interrupted_write(self.model(job))
        return (self.model(job) / MANIFEST).exists()

    def has_run(self, job: Job) -> bool:
        finish_interrupted_write(self.run(job))
        return (self.run(job) / REPORT).exists()

    def started_from_scratch(self, jobs: Iterable[Job]) -> set[str]:
        """The models that were planned with ImageNet's weights, and trained without."""
        manifests = ((job, read_manifest(self.model(job))) for job in jobs if job.recipe.pretrained)
        return {job.model for job, stored in manifests if stored and not stored.provenance["recipe"]["pretrained"]}

    def claim(self, settings: Mapping[str, object]) -> None:
        """Finished jobs are skipped, so a folder must never mix two studies."""
        if (file := self.path / SETTINGS).exists():
            stored = read_json(file)
            require_known_format(self.path, stored.get("format_version"), FORMAT_VERSION)
            if changes := differences(stored.get("settings", {}), settings):
                raise InputError(f"{self.path} holds a study with other settings ({changes}). Choose another --out.")
        elif any(self.path.glob("[!.]*")):
            raise InputError(f"{self.path} holds other files and no study. Choose a new folder with --out.")
        else:
            with atomic_file(file) as draft:
                draft.write_text(json.dumps({"format_version": FORMAT_VERSION, "settings": settings}), "utf-8")

    def require_same_recipes(self, jobs: Iterable[Job]) -> None:
        """Jobs are compared with each other, so none may join those that another release trained differently."""
        for job in jobs:
            if (manifest := read_manifest(self.model(job))) is None:
                continue
            trained = manifest.provenance["recipe"]
            del trained["color_draws"]  # Training resets it where there is no defense.
            if changes := differences(trained, job.recipe.model_dump(mode="json")):
                raise InputError(f"{self.model(job)} was trained by another recipe ({changes}). Choose another --out.")


class PublishedAttack(BaseModel):
    mean: float
    deviation: float
    trials: list[float] = []


class PublishedRun(BaseModel):
    clean: float
    attacks: dict[str, PublishedAttack]


# By data set, then model, then defense.
Published = dict[str, dict[str, dict[str, PublishedRun]]]


@cache
def published() -> Published:
    return TypeAdapter(Published).validate_python(read_toml(Path(__file__).with_name("published.toml")))


def relative_change(before: float, after: float) -> float | None:
    return (after - before) / before * 100 if before else None


def headline() -> tuple[float, float]:
    """The abstract's drop under CCP and gain from the defense: relative, over nine models and both schemes."""
    models = [runs for by_model in published().values() for runs in by_model.values()]
    triples = [
        (runs["none"].clean, runs["none"].attacks[scheme].mean, runs["ccp"].attacks[scheme].mean)
        for runs in models
        for scheme in SCHEMES
    ]
    drop = fmean(1 - attacked / clean for clean, attacked, _ in triples)
    gain = fmean(defended / attacked - 1 for _, attacked, defended in triples)
    return drop * 100, gain * 100
