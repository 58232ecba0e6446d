"""Whether a network can be trained in bfloat16. Where that goes wrong, it does so without an error."""

import torch
from torch import Tensor, nn

from tintproof.models.classifier import Classifier
from tintproof.models.copying import copied
from tintproof.runtime.devices import has_native_bfloat16
from tintproof.runtime.memory import is_out_of_memory
from tintproof.runtime.randomness import seeded_torch

# Rounding alone leaves a deep network's gradient roughly in place, and each weight's about as large.
_LEAST_COSINE, _MOST_GROWTH = 0.5, 10


def trusts_bfloat16(model: Classifier, images: Tensor) -> bool:
    """Compare the gradients with float32's on real images, with the model in the mode that it will train in."""
    if not has_native_bfloat16(images.device) or (images.is_cpu and _strides_over_a_tiny_map(model, images)):
        return False
    try:
        exact, rough = (_gradients(model, images, in_bfloat16) for in_bfloat16 in (False, True))
    except RuntimeError as error:  # Some operations have no bfloat16 form. Any other fault shows again in training.
        return is_out_of_memory(error)
    whole = [torch.cat(gradients) for gradients in (exact, rough)]
    floor = whole[0].norm() / len(exact)
    stays_in_scale = all(
        ours.norm() <= _MOST_GROWTH * (true.norm() + floor) for true, ours in zip(exact, rough, strict=True)
    )
    return stays_in_scale and bool(torch.cosine_similarity(whole[0], whole[1], 0) >= _LEAST_COSINE)


def _gradients(model: Classifier, images: Tensor, in_bfloat16: bool) -> list[Tensor]:
    duplicate = copied(model).requires_grad_(True)
    with seeded_torch(0, "precision"):
        outputs = duplicate.in_bfloat16(images, in_bfloat16)
    targets = torch.arange(len(images), device=images.device) % outputs.shape[1]
    model.task.loss(outputs, targets).mean().backward()
    return [weight.grad.flatten() for weight in duplicate.network.parameters() if weight.grad is not None]


@torch.no_grad()
def _strides_over_a_tiny_map(model: Classifier, images: Tensor) -> bool:
    """On a CPU, torch's gradient for such a convolution is wrong in some runs and not in others, so no test is safe."""
    duplicate, found = copied(model).eval(), []

    def look(convolution: nn.Conv2d, inputs: tuple[Tensor, ...]) -> None:
        found.append(min(inputs[0].shape[-2:]) < max(convolution.stride))

    for part in duplicate.network.modules():
        if isinstance(part, nn.Conv2d):
            part.register_forward_pre_hook(look)
    duplicate(images[:2])
    return any(found)
