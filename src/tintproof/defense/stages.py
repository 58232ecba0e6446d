"""Which stages a method trains against a threat, and by which recipes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tintproof.auditing.probes import probe_gradients
from tintproof.defense.budget import Budget
from tintproof.defense.options import HardenOptions
from tintproof.defense.recipe import Recipe, resolve_recipe
from tintproof.defense.threat import Threat
from tintproof.errors import InputError, some
from tintproof.models.classes import are_everyday_objects
from tintproof.models.classifier import Classifier
from tintproof.models.copying import copied
from tintproof.models.engines import Engine
from tintproof.tasks import CLASSIFICATION

_DISTILLATION_FOR_A_SUBSET = 0.9
_SHIELD_STEPS_IN_AUTO = 500
_BATCH_SIZE = 32
_FEWEST_STEPS, _MOST_REFINING_STEPS, _MOST_TUNING_STEPS = 60, 300, 1200


@dataclass(frozen=True)
class Stages:
    """The user's recipe is for the fine-tune or, where there is none, for the front end."""

    model: Classifier
    options: HardenOptions
    budget: Budget

    def recipes(self, threat: Threat, share_of_classes: float) -> dict[str, Recipe]:
        recipes = {} if self._method == "finetune" else self._front_end_recipes(threat)
        if self._finetunes:
            recipes["network"] = _with_enough_distillation(self._network_recipe(threat), share_of_classes)
            if recipes["network"].shield_rate and self._method == "finetune" and self.model.shield is None:
                raise InputError(
                    f"The recipe has a shield_rate, but {self.model.name} has no shield. Use --method both."
                )
        elif self._method != "shield" and self._method != "auto":
            raise InputError(f"{self.model.name} gives no gradients, so it cannot be fine-tuned. Use --method shield.")
        elif unlearned := [key for key, attack in threat.others.items() if attack not in threat.for_the_shield]:
            raise InputError(f"No color correction can undo {some(unlearned)}. Use --method finetune, or leave it out.")
        return recipes

    def is_long(self, threat: Threat) -> bool:
        """Asked for by name against remixed channels, a method trains on all of the data, as in the paper."""
        return self._method != "auto" and not threat.camera

    @property
    def _method(self) -> str:
        return self.options.hardening.method

    @cached_property
    def _has_gradients(self) -> bool:
        return probe_gradients(Engine(copied(self.model), 2)).usable

    @property
    def _finetunes(self) -> bool:
        if self.model.task is not CLASSIFICATION:
            return False
        return self._method != "shield" and self._has_gradients and bool(list(self.model.network.parameters()))

    def _front_end_recipes(self, threat: Threat) -> dict[str, Recipe]:
        recipes = {}
        if threat.for_the_shield:
            cap = {"max_steps": _SHIELD_STEPS_IN_AUTO} if self._method == "auto" else {}
            recipes["shield"] = self._front_end_recipe("shield", cap)
        if threat.camera:
            recipes["corrector"] = recipes["refinement"] = first = self._front_end_recipe("corrector", {})
            if self._has_gradients:
                steps = self.budget.steps(_BATCH_SIZE, _FEWEST_STEPS, _MOST_REFINING_STEPS)
                batch_size = self.budget.images(_FEWEST_STEPS // 4, 4, _BATCH_SIZE)  # Smaller for a large model.
                length = _exactly(min(steps, first.max_steps)) | {"batch_size": batch_size} if first.max_steps else {}
                through_the_model = {"distillation": 1.0, "learning_rate": first.learning_rate / 3}
                recipes["refinement"] = first.model_copy(update=length | through_the_model)
        return recipes

    def _front_end_recipe(self, name: str, defaults: Mapping[str, Any]) -> Recipe:
        if self._finetunes:
            return resolve_recipe(name, None, self._defaults(defaults))
        recipe = self._users_recipe(name, defaults)
        if recipe.freeze or recipe.shield_rate:
            raise InputError("freeze and shield_rate are for a fine-tune. Take them out, or use --method both.")
        return recipe

    def _network_recipe(self, threat: Threat) -> Recipe:
        if self.is_long(threat):
            return self._users_recipe("finetune", {})
        return self._users_recipe(
            "distill", _exactly(self.budget.steps(_BATCH_SIZE, _FEWEST_STEPS, _MOST_TUNING_STEPS))
        )

    def _users_recipe(self, name: str, defaults: Mapping[str, Any]) -> Recipe:
        recipe = self.options.training.resolve(name, self._defaults(defaults))
        if recipe.pretrained or recipe.preprocessing:
            raise InputError("harden keeps the model's weights and preprocessing. Take those out of the recipe.")
        return recipe

    def _defaults(self, own: Mapping[str, Any]) -> dict[str, Any]:
        return {"flip": are_everyday_objects(self.model.classes), **own}


def _exactly(steps: int) -> dict[str, Any]:
    return {"min_steps": steps, "max_steps": steps}


def _with_enough_distillation(recipe: Recipe, share_of_classes: float) -> Recipe:
    """Labels say nothing of the classes that the data lacks. Only the original model can keep those alive."""
    if share_of_classes == 1:
        return recipe
    least = _DISTILLATION_FOR_A_SUBSET if share_of_classes else 1.0
    return recipe.model_copy(update={"distillation": max(least, recipe.distillation)})
