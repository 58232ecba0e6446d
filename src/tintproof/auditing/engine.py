"""Ways to get a model's float32 answers sooner, and the choice among them by measuring."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor, nn

from tintproof.errors import InputError
from tintproof.models.classifier import Classifier
from tintproof.models.fusion import fused, with_float32_head
from tintproof.runtime.devices import full_precision, has_native_bfloat16
from tintproof.runtime.memory import Portions

EngineName = Literal["plain", "fused", "bfloat16"]
EngineChoice = Literal["auto"] | EngineName
Logits = Callable[[Tensor], Tensor]

CALIBRATION_IMAGES = 256

_SECONDS_WORTH_TUNING = 15
_TUNING_SHARE = 0.015
_CALIBRATION_RANGE = 64, CALIBRATION_IMAGES
_LEAST_GAIN = 1.1
_FUSION_TOLERANCE = 1e-4
# A call is close within this many deviations of bfloat16's error in the lead of the top class.
_DEVIATIONS = 5
_SAFETY = 2
_SPOT_CHECK_EVERY = 127


class Tuning(NamedTuple):
    """What measuring decided. A resumed run and every rank use the same."""

    engine: EngineName
    seconds_per_image: float
    close_margin: float = 0.0


class Engine:
    def __init__(
        self,
        model: Classifier,
        restrict: Logits,
        portions: Portions,
        name: EngineName = "plain",
        close_margin: float = 0,
    ) -> None:
        """`restrict` rules out the classes that may not be predicted."""
        self.close_margin, self.counts = close_margin, Counter[str]()
        self._restrict, self._portions, self._exact, self._rough = restrict, portions, model, None
        if name != "plain" and (network := _checked_fusion(model)):
            self._exact = _around(model, network)
        self.is_fused = self._exact is not model
        if name == "bfloat16":
            rough = fused(model.network, _example(model), torch.bfloat16) if self.is_fused else model.network
            self._rough = _around(model, with_float32_head(rough, in_place=self.is_fused))

    def exact(self, images: Tensor) -> Tensor:
        return self._run(self._exact, images)

    def rough(self, images: Tensor) -> Tensor:
        return self._run(self._rough.in_bfloat16 if self._rough else self._exact, images)

    def screened(self, images: Tensor) -> Tensor:
        """Logits whose top class is float32's: close calls, and a few others as a check, are scored again."""
        if not self._rough:
            return self.exact(images)
        logits = self.rough(images)
        lead = _lead(logits)
        again, done = ~(lead >= self.close_margin) | _spot_checked(images), torch.zeros_like(lead, dtype=torch.bool)
        self.counts["screened"] += len(images)
        while again.any():
            rough, exact = logits[again], self.exact(images[again])
            overruled = lead[again][exact.argmax(1) != rough.argmax(1)].nan_to_num(posinf=0)
            self.counts.update(rescored=len(exact), overruled=len(overruled))
            logits[again], done = exact, done | again
            # A changed answer near the edge of the margin means that the next could lie beyond it.
            self.close_margin = max([self.close_margin, *(1.5 * overruled).tolist()])
            # And these very images may be harder on bfloat16 than the calibration's were.
            reach = _SAFETY * float(_lead_errors(rough, exact).nan_to_num().abs().max())
            again = ~done & (lead < max(reach, self.close_margin))
        return logits

    def _run(self, model: Logits, images: Tensor) -> Tensor:
        with full_precision(images.device):
            return self._restrict(torch.cat(self._portions.map(lambda rows: model(images[rows]), len(images))))


Build = Callable[[EngineName], Engine]


@torch.no_grad()
def tune(model: Classifier, build: Build, samples: Iterable[Tensor], passes: int, wanted: EngineChoice) -> Tuning:
    """Time each engine on batches of attacked images, if a job of this many `passes` is long enough to repay it."""
    if wanted not in ("auto", *get_args(EngineName)):
        raise InputError(f"There is no engine '{wanted}'. Choose from: auto, {', '.join(get_args(EngineName))}.")
    batches = iter(samples)
    first = next(batches)
    best = Tuning("plain", _timed(build("plain").exact, [first])[1])
    if wanted == "plain" or (wanted == "auto" and best.seconds_per_image * passes < _SECONDS_WORTH_TUNING):
        return best
    count = np.clip(passes * _TUNING_SHARE, *_CALIBRATION_RANGE)
    calibration = [first, *islice(batches, int(count - 1) // len(first))]
    for candidate in _candidates(model, build, calibration, wanted):
        if candidate.engine == wanted:
            return candidate
        if wanted == "auto" and candidate.seconds_per_image * _LEAST_GAIN < best.seconds_per_image:
            best = candidate
    if wanted != "auto":
        raise InputError(f"{model.name} cannot run with --engine {wanted}. Leave that option out.")
    return best


def _candidates(model: Classifier, build: Build, batches: list[Tensor], wanted: EngineChoice) -> Iterator[Tuning]:
    engine = build("fused")
    exact, exact_seconds = _timed(engine.exact, batches)
    # Tracing drops hooks and whatever depends on the data, so the user's own images must confirm it too.
    if engine.is_fused and not _agree(exact[: len(batches[0])], build("plain").exact(batches[0])):
        return
    if engine.is_fused:
        yield Tuning("fused", exact_seconds)
    if not list(model.network.parameters()) or not (wanted == "bfloat16" or has_native_bfloat16(exact.device)):
        return
    with suppress(RuntimeError, TypeError):  # Some operations have no bfloat16 form.
        rough, seconds = _timed(build("bfloat16").rough, batches)
        if (margin := _DEVIATIONS * _lead_errors(rough, exact).square().mean().sqrt()).isfinite():
            close = float((_lead(rough) < margin).float().mean()) + 1 / _SPOT_CHECK_EVERY
            yield Tuning("bfloat16", seconds + close * exact_seconds, float(margin))


def _timed(logits: Logits, batches: list[Tensor]) -> tuple[Tensor, float]:
    """All logits, and the best seconds per image, since a first call also prepares kernels."""
    results, seconds = [], []
    for batch in [batches[0], *batches]:
        started = time.perf_counter()
        results.append(logits(batch))
        float(results[-1][0, 0])  # Waits for a GPU.
        seconds.append((time.perf_counter() - started) / len(batch))
    return torch.cat(results[1:]), min(seconds)


@torch.no_grad()
def _checked_fusion(model: Classifier) -> nn.Module | None:
    if not any(isinstance(module, nn.Conv2d) for module in model.network.modules()):
        return None
    try:
        example = _example(model)
        network = fused(model.network, example, torch.float32)
        with full_precision(example.device):
            agrees = _agree(_around(model, network).network_logits(example), model.network_logits(example))
    except Exception:  # Tracing runs the user's code on stand-ins, and it may raise anything.
        return None
    return network if agrees else None


def _example(model: Classifier) -> Tensor:
    noise = torch.rand(4, 3, *model.preprocessing.size, generator=torch.Generator().manual_seed(0))
    return model.network_input(noise.to(model.mean))


def _around(model: Classifier, network: nn.Module) -> Classifier:
    return Classifier(network, model.preprocessing, outputs=model.outputs, shield=model.shield).to(model.mean.device)


def _agree(logits: Tensor, expected: Tensor) -> bool:
    scale = float(expected.nan_to_num(neginf=0, posinf=0).abs().max())
    return torch.allclose(logits, expected, 0, _FUSION_TOLERANCE * scale, equal_nan=True)


def _lead(logits: Tensor) -> Tensor:
    return -logits.topk(2).values.diff()[:, 0]


def _lead_errors(rough: Tensor, exact: Tensor) -> Tensor:
    return (rough - exact).gather(1, exact.topk(2).indices).diff()


def _spot_checked(images: Tensor) -> Tensor:
    """Chosen by the image's own pixels, so that batches and ranks do not matter."""
    levels = (images[:, :, images.shape[2] // 2] * 255).round().long()
    return levels.sum((1, 2)) % _SPOT_CHECK_EVERY == 1
