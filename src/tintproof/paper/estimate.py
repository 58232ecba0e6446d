"""How long a job will take on this hardware. It needs neither data nor downloads."""

import math
import timeit
from collections.abc import Callable
from functools import cache

import torch

from tintproof.attacks import resolve_attacks
from tintproof.attacks.target import TargetModel
from tintproof.auditing.spec import Plan, full_sample
from tintproof.models.architectures import build_network
from tintproof.models.classifier import Classifier
from tintproof.models.preprocessing import Preprocessing
from tintproof.models.timm_models import describe_timm
from tintproof.paper.study import Job
from tintproof.runtime.devices import has_native_bfloat16
from tintproof.runtime.randomness import seeded_torch

_MOST_PIXELS_TIMED = {"cpu": 2**18, "other": 2**21}


def estimate_seconds(job: Job, training_images: int, test_images: int, device: torch.device) -> float:
    """Searches are counted at their full budget, and the optimizer's own time is left out."""
    size = job.recipe.preprocessing.get("size")
    stepping, answering = _seconds_per_image(job.architecture, size, job.recipe.batch_size, device)
    copies = 1 if job.defense == "none" else 2
    seconds = job.recipe.epochs * training_images * copies * stepping
    model = TargetModel(torch.clone, 1)
    for attack in resolve_attacks(job.budget.attacks).values():
        plan = Plan.of(
            attack, full_sample(attack, min(test_images, job.budget.limit or test_images)), job.budget.trials
        )
        passes = plan.passes * max(1, attack.budget(model))
        seconds += plan.looks[-1] * passes * (stepping if attack.uses_gradients(model) else answering)
    return seconds


@cache
def _seconds_per_image(architecture: str, size: int | None, batch: int, device: torch.device) -> tuple[float, float]:
    """For a training step, and for an answer."""
    with seeded_torch(0, "estimate"):
        network = build_network(architecture)
        preprocessing = Preprocessing.resolve(
            architecture, describe_timm(network).preprocessing, {"size": size} if size else {}
        )
        model, bfloat16 = Classifier(network, preprocessing).working_copy(device), has_native_bfloat16(device)
        most = _MOST_PIXELS_TIMED["cpu" if device.type == "cpu" else "other"] // math.prod(preprocessing.size)
        count = max(4, min(batch, most))
        images = torch.rand(count, 3, *preprocessing.size, device=device)

        def step() -> float:
            (loss := model.train().in_bfloat16(images, bfloat16).mean()).backward()
            return float(loss.detach())  # Waits for a GPU.

        @torch.no_grad()
        def answer() -> float:
            return float(model.eval().in_bfloat16(images, bfloat16).mean())

        return _fastest_call(step) / count, _fastest_call(answer) / count


def _fastest_call(work: Callable[[], float]) -> float:
    """The first calls also pay for choosing kernels and for fresh memory."""
    return min(timeit.repeat(work, number=1, repeat=3))
