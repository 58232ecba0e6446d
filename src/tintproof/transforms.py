"""The paper's defense, for anyone's training loop."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from tintproof.attacks.ccp import CCPVariable
from tintproof.color.mixing import mix
from tintproof.errors import InputError


class RandomCCP(v2.Transform):  # type: ignore[misc]
    """Remix each image's color channels with probability `p`. Put it before `Normalize`.

    It takes PIL images, tensors, batches with a draw for each image, and `tv_tensors.Video` with a draw for
    each clip. Masks, boxes and labels pass through. Like torchvision's own transforms it draws from torch's
    generator, which a DataLoader seeds anew for each worker and epoch.
    """

    _transformed_types = (Image.Image, tv_tensors.Image, tv_tensors.Video, lambda item: type(item) is Tensor)

    def __init__(self, p: float = 0.5, scale: float = 2, bias: float = 0, low: float = 0, high: float = 1) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise InputError(f"p is a probability between 0 and 1, not {p}.")
        CCPVariable(scale, bias, low, high)  # Checks the settings.
        self.p, self.scale, self.bias, self.low, self.high = p, scale, bias, low, high

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        count = max(map(_batch_size, flat_inputs), default=1)
        weights = torch.empty(count, 3, 3).uniform_(self.low, self.high)
        return {"weights": weights, "chosen": torch.rand(count) < self.p}

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        weights, chosen = params["weights"], params["chosen"]
        if isinstance(inpt, Image.Image):
            # Gray images become RGB whether chosen or not, or a batch of them could not be stacked.
            picture = inpt if inpt.mode in ("RGB", "RGBA") else mix(inpt, torch.eye(3), scale=3)
            return mix(picture, weights[0], self.scale, self.bias) if chosen[0] else picture

        images = inpt.as_subclass(Tensor)
        if _batch_size(inpt) == 1:
            mixed = mix(images, weights[0], self.scale, self.bias) if chosen[0] else images
        else:
            rows = chosen[: len(images)].nonzero()[:, 0]
            mixed = images.clone()
            mixed[rows] = mix(images[rows], weights[rows], self.scale, self.bias)
        return tv_tensors.wrap(mixed, like=inpt) if isinstance(inpt, tv_tensors.TVTensor) else mixed


def _batch_size(item: Any) -> int:
    unbatched = 4 if isinstance(item, tv_tensors.Video) else 3
    return len(item) if isinstance(item, Tensor) and item.ndim > unbatched else 1
