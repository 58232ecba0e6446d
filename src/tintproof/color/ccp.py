"""Color Channel Perturbation: equations 1-3 of Kantipudi, Dubey and Chakraborty."""

import itertools
import math
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from torch import Tensor

from tintproof.color.spaces import affine, is_in_unit_range, to_float, to_uint8
from tintproof.errors import InputError

Images = TypeVar("Images", bound=Tensor | NDArray[Any] | Image.Image)

_VALUES_AT_ONCE, _PIXELS_TOGETHER = 3 * 2**15, 4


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
    require_rgb(images)
    weights = _aligned(weights, images)
    if images.dtype == torch.uint8:
        return _mix_levels(images, weights, scale, bias)
    precise = images.to(torch.promote_types(images.dtype, torch.float32))
    return mix_floats(precise, weights, scale, bias).to(images.dtype)


def _mix_levels(pixels: Tensor, weights: Tensor, scale: float, bias: float) -> Tensor:
    """On a CPU, by NumPy's matrix product, whose precision no setting of torch's can lower."""
    if not pixels.is_cpu:
        return _like(pixels).copy_(to_uint8(mix_floats(to_float(pixels), weights.detach(), scale, bias)))
    result = _like(pixels)
    if not result.numel():
        return result
    scaled = weights.detach().cpu().float().numpy() * np.float32(scale / 3)
    matrices = np.broadcast_to(scaled, (*pixels.shape[:-3], 3, 3)).reshape(-1, 3, 3)
    # A product over three interleaved values is slow. So a few pixels at a time count as one, with more channels.
    together = 1 if result.is_contiguous() else math.gcd(_PIXELS_TOGETHER, pixels.shape[-2] * pixels.shape[-1])
    if together > 1:
        matrices = np.kron(np.eye(together, dtype=np.float32), matrices)
    sources, targets = (_as_columns(each, together) for each in (pixels, result))

    # As much at a time as stays in the cache, in reused buffers that keep the order of the bytes.
    step, width = max(1, _VALUES_AT_ONCE // targets[0].size), _VALUES_AT_ONCE // targets.shape[1]
    buffers = [np.empty_like(targets[:step, :, :width], np.float32) for _ in range(2)]
    for first, start in itertools.product(range(0, len(targets), step), range(0, targets.shape[2], width)):
        part = np.s_[first : first + step, :, start : start + width]
        colors, mixed = (each[: len(targets) - first, :, : targets.shape[2] - start] for each in buffers)
        colors[...] = sources[part]
        np.matmul(matrices[first : first + step], colors, out=mixed)
        mixed += bias + 0.5  # Half a level more, so that the cast rounds.
        targets[part] = mixed.clip(0, 255, out=mixed)
    return result


def _as_columns(pixels: Tensor, together: int) -> NDArray[np.uint8]:
    """`(images, 3 * together, columns)`, as a view wherever the layout allows."""
    count = math.prod(pixels.shape[:-3])
    return np.moveaxis(pixels.numpy(), -3, -1).reshape(count, -1, 3 * together).swapaxes(1, 2)


def _like(pixels: Tensor) -> Tensor:
    """Interleaved if the input is, since reordering bytes costs more than mixing them."""
    interleaved = pixels.movedim(-3, -1)
    if interleaved.is_contiguous() and not pixels.is_contiguous():
        return pixels.new_empty(interleaved.shape).movedim(-1, -3)
    return pixels.new_empty(pixels.shape)


def _mix_array(images: NDArray[Any], weights: Tensor, scale: float, bias: float) -> NDArray[Any]:
    if images.ndim < 3 or images.shape[-1] != 3:
        raise InputError(f"Image arrays must be (..., H, W, 3), not {images.shape}.")
    planar = torch.from_numpy(np.require(images, requirements=["C", "W"])).movedim(-1, -3)
    return _mix_tensor(planar, weights.detach(), scale, bias).movedim(-3, -1).contiguous().numpy()


def _mix_picture(picture: Image.Image, weights: Tensor, scale: float, bias: float) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        raise InputError(f"mix takes 8-bit PIL images, not mode {picture.mode}. Convert it to RGB first.")
    if weights.shape != (3, 3):
        raise InputError(f"For one picture, weights must be (3, 3), not {tuple(weights.shape)}.")
    rows = [[*(weight * scale / 3 for weight in row), bias] for row in weights.tolist()]
    original = picture.convert("RGBA") if picture.has_transparency_data else picture
    colors = original if original.mode == "RGB" else original.convert("RGB")
    mixed = colors.convert("RGB", tuple(value for row in rows for value in row))
    if original.mode == "RGBA":
        mixed.putalpha(original.getchannel("A"))
    return mixed


def _aligned(weights: Tensor, images: Tensor) -> Tensor:
    """Shape the weights to broadcast over the images' leading dimensions."""
    if weights.shape == (3, 3):
        return weights
    if images.ndim > 3 and weights.shape == (len(images), 3, 3):
        return weights.reshape(len(images), *[1] * (images.ndim - 4), 3, 3)
    each = f" or ({len(images)}, 3, 3)" if images.ndim > 3 else ""
    raise InputError(f"For these images, weights must be (3, 3){each}, not {tuple(weights.shape)}.")


def require_rgb(images: Tensor) -> None:
    if images.ndim < 3 or images.shape[-3] != 3:
        raise InputError(f"Image tensors must be (..., 3, H, W), not {tuple(images.shape)}.")
    if images.dtype == torch.uint8:
        return
    if not images.is_floating_point():
        raise InputError(f"Images must be uint8 in 0..255 or float in 0..1, not {images.dtype}.")
    if not is_in_unit_range(images):
        low, high = map(float, images.detach().aminmax())
        raise InputError(
            f"Float images must be in 0..1, and these span {low:.3g}..{high:.3g}. "
            "Shift colors before normalizing or centering, and divide 0..255 floats by 255."
        )
