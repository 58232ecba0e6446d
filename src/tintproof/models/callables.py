"""Models that are plain Python functions."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn


class CallableNetwork(nn.Module):
    """Calls a function on normalized CPU tensors `(N, 3, H, W)`. It may return NumPy arrays."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, images: Tensor) -> Any:
        return _beside(self.function(images.cpu()), images)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy would duplicate whatever a bound method belongs to, such as a connection."""
        return type(self)(self.function)


def _beside(result: Any, images: Tensor) -> Any:
    """Every array in the result as a tensor on the images' device."""
    if isinstance(result, Mapping):
        return {key: _beside(value, images) for key, value in result.items()}
    if isinstance(result, tuple | list):
        return [_beside(value, images) for value in result]
    if isinstance(result, np.ndarray) and result.dtype.kind in "biuf":
        result = torch.tensor(result)
    return result.to(images.dtype).to(images.device) if isinstance(result, Tensor) else result
