"""Models that are plain Python functions."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn


class CallableNetwork(nn.Module):
    """Calls a function on normalized CPU tensors `(N, 3, H, W)`. It may return a NumPy array."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, images: Tensor) -> Any:
        result = self.function(images.cpu())
        if isinstance(result, np.ndarray):
            result = torch.tensor(result)
        return result.to(images) if isinstance(result, Tensor) else result

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy would duplicate whatever a bound method belongs to, such as a connection."""
        return type(self)(self.function)
