"""Everything that shapes a training run, as data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tintproof.errors import InputError, reason
from tintproof.options import MOST_IN_A_BATCH
from tintproof.runtime.files import PathLike, read_toml

RECIPES = Path(__file__).parent / "recipes"
_MOST_EPOCHS = 100_000


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Phase(_Settings):
    """A stretch of training at `factor` times the learning rate, or cycling from there to `peak` times that."""

    epochs: int = Field(ge=1)
    factor: float = Field(gt=0)
    peak: float = Field(1, ge=1)
    half_cycle: int = Field(1, ge=1)

    def rate_factor(self, step: int) -> float:
        """Smith's triangular2 (arXiv 1506.01186): each cycle rises half as far as the last."""
        cycle, within = divmod(step, 2 * self.half_cycle)
        return self.factor * (1 + (self.peak - 1) * (1 - abs(within / self.half_cycle - 1)) * 0.5**cycle)


class Distortion(_Settings):
    """The most of each. Angles are in degrees, `blur` is a sigma in pixels, and the rest are shares."""

    flip_vertical: bool = False
    rotation: float = Field(0, ge=0, le=180)
    shear: float = Field(0, ge=0, le=60)
    zoom: float = Field(0, ge=0, lt=1)
    blur: float = Field(0, ge=0, le=0.6)
    brightness: float = Field(0, ge=0, lt=1)
    contrast: float = Field(0, ge=0, lt=1)
    erase: float = Field(0, ge=0, lt=1)


class Recipe(_Settings):
    """docs/training.md describes each field."""

    pretrained: bool = False
    preprocessing: dict[str, Any] = {}

    epochs: int = Field(ge=1, le=_MOST_EPOCHS)
    min_steps: int | None = Field(None, ge=1)
    max_steps: int | None = Field(None, ge=1)
    batch_size: int = Field(ge=2, le=MOST_IN_A_BATCH)

    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    learning_rate: float = Field(gt=0)
    filter_rate: float = Field(0, ge=0)
    shield_rate: float = Field(0, ge=0)
    momentum: float = Field(0.9, gt=0, lt=1)
    weight_decay: float = Field(0, ge=0)
    clip_norm: float = Field(0, ge=0)
    warmup: float = Field(0, ge=0, lt=1)
    phases: tuple[Phase, ...] = ()
    freeze: tuple[str, ...] = ()
    freeze_norm: bool = False
    dropout: bool = True
    bfloat16: bool = True

    label_smoothing: float = Field(0, ge=0, lt=1)
    distillation: float = Field(0, ge=0, le=1)

    flip: bool = False
    shift: float = Field(0, ge=0, lt=0.5)
    distortion: Distortion = Distortion()
    small_start: float = Field(0, ge=0, lt=1)
    color_share: float = Field(0.5, ge=0, le=1)
    color_draws: Literal["fresh", "fixed-copy"] = "fresh"
    scale: float | None = None
    bias: float | None = None

    def steps(self, per_epoch: int) -> int:
        steps = max(self.epochs * per_epoch, self.min_steps or 0)
        return min(steps, self.max_steps or steps)

    def rate_factor(self, step: int, steps: int) -> float:
        """Rates rise over the warm-up. They then follow the phases, stretched to fit, or fall linearly to zero."""
        warming, start = (step + 1) / max(1, self.warmup * steps), 0.0
        for phase in self.phases:
            end = start + steps * phase.epochs / sum(each.epochs for each in self.phases)
            if step < round(end):
                return min(1, warming) * phase.rate_factor(step - round(start))
            start = end
        return min(warming, 1 - step / steps)


RecipeChoice = PathLike | Mapping[str, Any] | Recipe


def resolve_recipe(
    default: str, given: RecipeChoice | None = None, defaults: Mapping[str, Any] | None = None, **options: float | None
) -> Recipe:
    """Start from a built-in recipe and `defaults`, then apply the user's file or fields, then the options."""
    if isinstance(given, Recipe | Mapping) or given is None:
        source, changes = "The recipe", dict(given or {})
    else:
        source, changes = f"The recipe {given}", read_toml(Path(given))
    changes |= {name: value for name, value in options.items() if value is not None}
    if "epochs" in changes:
        changes = {"min_steps": None, "max_steps": None} | changes  # Built-in bounds must not overrule the user.
    try:
        return Recipe.model_validate(read_toml(RECIPES / f"{default}.toml") | dict(defaults or {}) | changes)
    except ValidationError as error:
        raise InputError(f"{source} is not valid: {reason(error)}.") from error
