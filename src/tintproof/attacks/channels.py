"""Controls that tell losing color from getting the wrong color."""

from dataclasses import dataclass

from torch import Tensor

from tintproof.attacks.base import Attack


@dataclass(frozen=True)
class Identity(Attack):
    """No change: any flip comes from the model itself."""

    name = "identity"
    kind = "plausible"
    about_color = False

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return images


@dataclass(frozen=True)
class Grayscale(Attack):
    """No color: the mean of the three channels."""

    name = "grayscale"
    kind = "plausible"
    in_software = True

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return images.mean(-3, keepdim=True).expand_as(images)


@dataclass(frozen=True)
class BGR(Attack):
    """Red and blue swapped, as OpenCV loads them."""

    name = "bgr"
    kind = "plausible"
    in_software = True

    def apply(self, images: Tensor, parameters: Tensor) -> Tensor:
        return images.flip(-3)
