"""The unit in which images travel."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, device


@dataclass(frozen=True)
class Batch:
    """Images at the model's input size.

    `pixels` is uint8 `(N, 3, H, W)`. `labels` index the model's outputs, and are None for unlabeled data.
    `ids` are the same in every run over the data, so random draws are keyed on them.
    """

    pixels: Tensor
    labels: Tensor | None
    ids: Sequence[str]

    def __len__(self) -> int:
        return len(self.ids)

    def to(self, device: device) -> "Batch":
        labels = None if self.labels is None else self.labels.to(device)
        return Batch(self.pixels.to(device), labels, self.ids)
