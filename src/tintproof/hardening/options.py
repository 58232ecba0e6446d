"""The options of `harden`. Each field of a group is one of its keywords."""

from dataclasses import dataclass
from typing import Literal, get_args

from tintproof.attacks.catalog import Shifts
from tintproof.data.opening import Data
from tintproof.errors import InputError, require_at_least
from tintproof.runtime.files import PathLike
from tintproof.stats.limits import Share, read_share
from tintproof.training.train import TrainOptions

Method = Literal["auto", "shield", "finetune", "both"]


@dataclass(frozen=True)
class Hardening:
    """The options that only `harden` has.

    Attributes:
        method: `"auto"` tries a front end and a fine-tune. `"shield"` and `"finetune"` try one, and `"both"` both.
        from_run: An audit of this model, whose conditions, limit, field and named attacks are taken over.
        task: What the model's answers are, where neither it nor the labels say. See `load_model`.
        field: Photos from where the model will run. Their light is trained on beside the conditions.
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
class HardenOptions(TrainOptions):
    hardening: Hardening
    shifts: Shifts
