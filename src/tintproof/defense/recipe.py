"""Everything that shapes a training run, as data."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tintproof.errors import InputError, reason
from tintproof.runtime.files import PathLike

RECIPES = Path(__file__).parent / "recipes"


class Recipe(BaseModel):
    """docs/training.md describes each field. Rates rise over the warm-up, then fall linearly to zero."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    epochs: int = Field(ge=1)
    max_steps: int | None = Field(None, ge=1)
    batch_size: int = Field(ge=2)

    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: float = Field(gt=0)
    filter_rate: float = Field(0, ge=0)
    momentum: float = Field(0.9, gt=0, lt=1)
    weight_decay: float = Field(0, ge=0)
    warmup: float = Field(0, ge=0, lt=1)
    freeze_norm: bool = False

    label_smoothing: float = Field(0, ge=0, lt=1)
    distillation: float = Field(0, ge=0, le=1)

    flip: bool = True
    shift: float = Field(0, ge=0, lt=0.5)
    small_start: float = Field(0, ge=0, lt=1)
    color_share: float = Field(0.5, ge=0, le=1)
    color_draws: Literal["fresh", "fixed-copy"] = "fresh"

    def rate_factor(self, step: int, steps: int) -> float:
        return min((step + 1) / max(1, self.warmup * steps), 1 - step / steps)


RecipeChoice = PathLike | Mapping[str, Any] | Recipe


def resolve_recipe(default: str, given: RecipeChoice | None = None, **options: int | None) -> Recipe:
    """Start from a built-in recipe, then apply the user's file or fields, then the options that were set."""
    if isinstance(given, Recipe | Mapping) or given is None:
        source, changes = "The recipe", dict(given or {})
    else:
        source, changes = f"The recipe {given}", _read(Path(given))
    changes |= {name: value for name, value in options.items() if value is not None}
    if "epochs" in changes:
        changes.setdefault("max_steps", None)  # A built-in cap must not cut short what the user asked for.
    try:
        return Recipe.model_validate(_read(RECIPES / f"{default}.toml") | changes)
    except ValidationError as error:
        raise InputError(f"{source} is not valid: {reason(error)}.") from error


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"The recipe {path} cannot be read ({reason(error)}). Give a TOML file.") from error
