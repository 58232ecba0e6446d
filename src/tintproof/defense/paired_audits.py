"""Audits the original model and its candidates alike, on one set of images, and compares them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from tintproof.attacks import Attack
from tintproof.attacks.catalog import Shifts
from tintproof.auditing.audit import AuditOptions, Measuring, default_batch_size, run_audit
from tintproof.color.pixels import to_float
from tintproof.data.batches import stream_batches
from tintproof.data.imageset import ImageSet
from tintproof.defense.options import HardenOptions
from tintproof.models.classifier import Classifier
from tintproof.options import Selection
from tintproof.report.comparison import Comparison, compare
from tintproof.report.result import Report
from tintproof.runtime.devices import full_precision
from tintproof.runtime.progress import Titled
from tintproof.runtime.ranks import Ranks
from tintproof.stats.limits import Limits


@dataclass(frozen=True)
class PairedAudits:
    """The runs are kept in `folder`, as `before` and `after`. Every rank takes part, and gets the same results."""

    original: Classifier
    images: ImageSet
    shifts: Shifts
    limits: Limits
    options: HardenOptions
    ranks: Ranks
    folder: Path

    @cached_property
    def before(self) -> Report:
        return self._audit(self.original, "before", "Auditing the original")

    def compared(self, model: Classifier, title: str) -> Comparison:
        _ = self.before
        self._audit(model, "after", title)
        return self.ranks.from_leader(lambda: compare(self.folder / "before", self.folder / "after"))

    def movement(self, model: Classifier) -> float:
        """How far the model's outputs on the clean images lie from the original's."""
        return self.ranks.from_leader(lambda: _relative_movement(self._outputs(model), self._original_outputs))

    def _audit(self, model: Classifier, name: str, title: str) -> Report:
        running = replace(
            self.options.running,
            batch_size=None,
            overwrite=True,
            progress=Titled(self.options.running.progress, title),
        )
        options = AuditOptions(
            self.shifts, Selection(), self.options.labels.within(self.images), self.limits, Measuring(), running
        )
        return run_audit(model, self.images, self.folder / name, options, is_inner=True)

    @cached_property
    def _pixels(self) -> list[Tensor]:
        prepare, size = self.original.preprocessing.geometry(), default_batch_size(self.original)
        return [
            batch.pixels for batch in stream_batches(self.images, None, prepare, size, self.options.running.workers)
        ]

    @cached_property
    def _original_outputs(self) -> Tensor:
        return self._outputs(self.original)

    @torch.no_grad()
    def _outputs(self, model: Classifier) -> Tensor:
        with full_precision(device := model.mean.device):
            return torch.cat(
                [model.task.as_vectors(model(to_float(pixels.to(device)))).cpu() for pixels in self._pixels]
            )


def _relative_movement(outputs: Tensor, original: Tensor) -> float:
    """Against how far the outputs spread. Scaling all of them changes no answer."""
    ours, theirs = (each.nan_to_num().flatten().double() for each in (outputs, original))
    cosine = max(float(torch.cosine_similarity(ours, theirs, 0)), 1e-6)
    return 0.0 if torch.equal(outputs, original) else math.sqrt(max(0.0, 1 - cosine**2)) / cosine


def on_samples(attacks: Mapping[str, Attack], images: int) -> dict[str, Attack]:
    """Sweeps and searches, on at most this many images each."""

    def limited(attack: Attack) -> Attack:
        has_sample = attack.sample_size and any(field.name == "images" for field in fields(attack))
        return replace(attack, images=min(images, attack.sample_size or images)) if has_sample else attack  # type: ignore[call-arg]

    return {key: limited(attack) for key, attack in attacks.items()}
