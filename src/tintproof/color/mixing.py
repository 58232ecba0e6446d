"""Color Channel Perturbation: equations 1-3 of Kantipudi, Dubey and Chakraborty."""

from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from torch import Tensor

from tintproof.color.pixels import affine, to_float, to_uint8
from tintproof.errors import InputError

Images = TypeVar("Images", bound=Tensor | NDArray[Any] | Image.Image)

# Resampling overshoots 0..1 a little. Anything further out is in 0..255 or already normalized.
_OVERSHOOT = 0.5


def mix(images: Images, weights: Tensor | ArrayLike, scale: float = 2, bias: float = 0) -> Images:
    """Replace each pixel with `scale * (weights @ rgb) / 3 + bias`, clipped to the valid range.

    Args:
        images: A tensor `(..., 3, H, W)`, a NumPy array `(..., H, W, 3)` or a PIL image.
            uint8 is 0..255 and float is 0..1. Float tensors keep their gradients.
        weights: One `(3, 3)` matrix, or `(N, 3, 3)` with one for each item of the first dimension.
        scale: The paper uses 2 for CIFAR-10 and 1 for larger images.
        bias: In 0..255 levels, whatever the dtype. The paper uses 0 for CIFAR-10 and 30 for larger images.

    Returns:
        New images of the input's type and dtype. 8-bit values are rounded to the nearest level.
    """
    matrices = weights if isinstance(weights, Tensor) else torch.from_numpy(np.array(weights, dtype=float))
    if isinstance(images, Tensor):
        return cast(Images, _mix_tensor(images, matrices, scale, bias))
    if isinstance(images, np.ndarray):
        return cast(Images, _mix_array(images, matrices, scale, bias))
    if isinstance(images, Image.Image):
        return cast(Images, _mix_picture(images, matrices, scale, bias))
    raise InputError(f"mix takes a tensor, a NumPy array or a PIL image, not a {type(images).__name__}.")


def mix_floats(images: Tensor, weights: Tensor, scale: float, bias: float) -> Tensor:
    """The equations themselves, without checks."""
    return affine(images, weights.to(images) * (scale / 3), bias / 255).clamp(0, 1)


def _mix_tensor(images: Tensor, weights: Tensor, scale: float, bias: float) -> Tensor:
    if images.ndim < 3 or images.shape[-3] != 3:
        raise InputError(f"Image tensors must be (..., 3, H, W), not {tuple(images.shape)}.")
    weights = _aligned(weights, images)
    if images.dtype == torch.uint8:
        return to_uint8(mix_floats(to_float(images), weights, scale, bias))
    if not images.is_floating_point():
        raise InputError(f"Images must be uint8 in 0..255 or float in 0..1, not {images.dtype}.")
    _require_unit_range(images)
    precise = images.to(torch.promote_types(images.dtype, torch.float32))
    return mix_floats(precise, weights, scale, bias).to(images.dtype)


def _mix_array(images: NDArray[Any], weights: Tensor, scale: float, bias: float) -> NDArray[Any]:
    if images.ndim < 3 or images.shape[-1] != 3:
        raise InputError(f"Image arrays must be (..., H, W, 3), not {images.shape}.")
    planar = torch.from_numpy(np.moveaxis(images, -1, -3).copy())
    return _mix_tensor(planar, weights.detach(), scale, bias).movedim(-3, -1).contiguous().numpy()


def _mix_picture(picture: Image.Image, weights: Tensor, scale: float, bias: float) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        raise InputError(f"mix takes 8-bit PIL images, not mode {picture.mode}. Convert it to RGB first.")
    picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    pixels = np.array(picture)
    pixels[..., :3] = _mix_array(pixels[..., :3], weights, scale, bias)
    return Image.fromarray(pixels)


def _aligned(weights: Tensor, images: Tensor) -> Tensor:
    """Shape the weights to broadcast over the images' leading dimensions."""
    if weights.shape == (3, 3):
        return weights
    if images.ndim > 3 and weights.shape == (len(images), 3, 3):
        return weights.reshape(len(images), *[1] * (images.ndim - 4), 3, 3)
    each = f" or ({len(images)}, 3, 3)" if images.ndim > 3 else ""
    raise InputError(f"For these images, weights must be (3, 3){each}, not {tuple(weights.shape)}.")


def _require_unit_range(images: Tensor) -> None:
    if images.numel() == 0:
        return
    low, high = map(float, images.detach().aminmax())
    if low < -_OVERSHOOT or high > 1 + _OVERSHOOT:
        raise InputError(
            f"Float images must be in 0..1, and these span {low:.3g}..{high:.3g}. "
            "Mix before normalizing, and divide 0..255 floats by 255."
        )
