"""The options of `train` and `harden`. Each field of a group is a keyword of those functions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from tintproof.attacks.catalog import AttackChoice, Shifts
from tintproof.data.labels import LabelRules
from tintproof.data.sources import Data
from tintproof.defense.recipe import Recipe, RecipeChoice, resolve_recipe
from tintproof.errors import InputError, require_at_least
from tintproof.options import Running, Selection
from tintproof.runtime.files import PathLike
from tintproof.stats.limits import Share, read_share

Method = Literal["auto", "shield", "finetune", "both"]


@dataclass(frozen=True)
class Training:
    """How to train.

    Attributes:
        augment: Attacks to train against, at `scale` and `bias`.
        recipe: A TOML file, a mapping or a Recipe, laid over the built-in one. The other options are laid over that.
    """

    augment: AttackChoice = ()
    recipe: RecipeChoice | None = None
    epochs: int | None = None
    batch_size: int | None = None
    scale: float | None = None
    bias: float | None = None

    def resolve(self, built_in: str, defaults: Mapping[str, Any] | None = None) -> Recipe:
        options = {"epochs": self.epochs, "batch_size": self.batch_size, "scale": self.scale, "bias": self.bias}
        return resolve_recipe(built_in, self.recipe, defaults, **options)


@dataclass(frozen=True)
class Hardening:
    """The options that only `harden` has.

    Attributes:
        method: `"auto"` tries a front end and a fine-tune. `"shield"` and `"finetune"` try one, and `"both"` both.
        from_run: An audit of this model, whose findings are the targets. The default is to make one.
        task: What the model's answers are, where neither it nor the labels say. See `load_model`.
        field: Unlabeled photos from where the model will run. Their shift in color is then the target.
        max_clean_drop: The clean accuracy that the result may cost.
        eval_data: Images to report on, at most `eval_limit`. The default is the test split, or else held-out images.
    """

    method: Method = "auto"
    from_run: PathLike | None = None
    task: str | None = None
    field: Data | None = None
    max_clean_drop: Share = "1%"
    eval_data: Data | None = None
    eval_limit: int | None = None
    labeled: bool = True

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise InputError(f"There is no method '{self.method}'. Choose from: {', '.join(get_args(Method))}.")
        require_at_least(1, eval_limit=self.eval_limit)
        read_share("--max-clean-drop", self.max_clean_drop, ceiling=True)

    @property
    def allowed_drop(self) -> float:
        return read_share("--max-clean-drop", self.max_clean_drop, ceiling=True)


@dataclass(frozen=True)
class TrainOptions:
    training: Training
    selection: Selection
    labels: LabelRules
    running: Running


@dataclass(frozen=True)
class HardenOptions(TrainOptions):
    hardening: Hardening
    shifts: Shifts
