"""The study's data sets, models and budgets, and the jobs that they make."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel

from tintproof.errors import InputError, some
from tintproof.runtime.reading import read_toml
from tintproof.training.recipe import Recipe, resolve_recipe
from tintproof.training.train import Defense

RECIPES = Path(__file__).parent / "recipes"
DEFENSES: tuple[Defense, ...] = get_args(Defense)
# The paper calls its adversarial attack designed noise, and gives no code or strength. This is our stand-in.
ADVERSARY = "noise"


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
