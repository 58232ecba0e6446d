"""What each way of loading a model returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from tintproof.conditions import Conditions
from tintproof.duplicates import Signatures
from tintproof.models.classifier import Classifier
from tintproof.models.outputs import Outputs
from tintproof.models.preprocessing import Preprocessing
from tintproof.tasks import Task


@dataclass(frozen=True)
class Found:
    """A network, and as much as its source says about it."""

    network: nn.Module
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    classes: Sequence[str] | None = None
    outputs: Outputs | None = None
    shield: nn.Module | None = None
    output_name: str | None = None
    origin: str = "the model"  # Where the preprocessing comes from.
    code: Sequence[Path] = ()  # The user's own source files.
    is_hardened: bool = False
    improvement: str | None = None
    conditions: Conditions | None = None
    training_images: Signatures | None = None
    task: Task | None = None
    task_source: str = "its configuration"

    @classmethod
    def in_classifier(cls, model: Classifier) -> "Found":
        return cls(
            network=model.network,
            preprocessing=dict(model.preprocessing),
            classes=model.classes,
            outputs=model.outputs,
            shield=model.shield,
            output_name=model.output_name,
            origin=model.origin,
            is_hardened=model.is_hardened,
            improvement=model.improvement,
            conditions=model.conditions,
            training_images=model.training_images,
            task=model.task if model.task_source else None,
            task_source=model.task_source or cls.task_source,
        )

    def as_classifier(self, preprocessing: Preprocessing, name: str | None = None) -> Classifier:
        model = Classifier(
            self.network,
            preprocessing,
            self.classes,
            outputs=self.outputs or "logits",
            output_name=self.output_name,
            shield=self.shield,
            name=name,
        )
        model.origin, model.training_images = self.origin, self.training_images
        model.improvement, model.conditions = self.improvement, self.conditions
        if self.task:
            model.task, model.task_source = self.task, self.task_source
        model.is_hardened |= self.is_hardened
        return model
