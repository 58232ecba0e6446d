"""Ways to get a model's float32 answers sooner, and the choice among them by measuring."""

import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor, nn

from tintproof.errors import InputError
from tintproof.models.classifier import Classifier, copied
from tintproof.runtime.devices import MicroBatches, full_precision, has_native_bfloat16
from tintproof.tasks import CLASSIFICATION, DETECTION

EngineName = Literal["plain", "fused", "bfloat16"]
EngineChoice = Literal["auto"] | EngineName
Logits = Callable[[Tensor], Tensor]

CALIBRATION_IMAGES = 256

_SECONDS_WORTH_TUNING = 6
_TUNING_SHARE = 0.015
_CALIBRATION_RANGE = 64, CALIBRATION_IMAGES
_LEAST_GAIN = 1.1
_TOLERANCE = 1e-4
# A call is close within this many deviations of bfloat16's error in the lead of the top class.
_DEVIATIONS = 5
_SAFETY = 2
_SPOT_CHECK_EVERY = 127
_CHUNKS_PER_BATCH, _CHUNKS_OF_CLOSE_CALLS = 3, 32

# A trace that is wrong is far off. Rounding alone moves one of DETR's boxes by up to about a tenth of this.
_DETECTOR_TOLERANCE = 1e-3

# Detectors that give these have outputs of one size. In the others, the steps depend on what is in the image.
_QUERY_OUTPUTS = ("logits", "pred_boxes")
_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "openvino", "tintproof")


class Tuning(NamedTuple):
    """What measuring decided. A resumed run and every rank use the same."""

    engine: EngineName
    seconds_per_image: float
    close_margin: float = 0.0


class Engine:
    """Runs a working copy of a model. It starts plain, and `use` switches it."""

    def __init__(self, model: Classifier, batch_size: int, only: Collection[int] | None = None) -> None:
        """With `only`, predictions range over those outputs alone."""
        self.model, self.counts = model.requires_grad_(False), Counter[str]()
        self.depends_on_batch = not model.preprocessing.keeps_shape and _depends_on_batch(model)
        self.batches = MicroBatches(1 if self.depends_on_batch else batch_size)
        self._batch_size = batch_size
        self._barred = None
        if only is not None:
            barred = [output not in only for output in range(model.count_outputs())]
            self._barred = torch.tensor(barred).to(model.device)
        self._built: dict[tuple[str, int], Logits] = {}
        self.use(Tuning("plain", 0))

    def use(self, tuning: Tuning) -> None:
        self.close_margin = tuning.close_margin
        self._exact: Logits = self.plain
        self._rough: Logits | None = None
        if tuning.engine == "plain":
            return
        if self._graph is not None and self.model.task is DETECTION:
            self._exact = self._compiled_detector
        elif self._graph is not None:
            # Close calls and a search's queries come a few at a time, and small chunks waste less on filling up.
            self._exact = self._compiled("f32", max(1, self._batch_size // _CHUNKS_OF_CLOSE_CALLS))
        if tuning.engine == "bfloat16":
            chunk = max(1, self._batch_size // _CHUNKS_PER_BATCH)
            self._rough = self._autocast() if self._graph is None else self._compiled("bf16", chunk)

    def plain(self, images: Tensor) -> Tensor:
        """The only way that gives gradients."""
        return self._in_batches(self.model, images)

    def exact(self, images: Tensor) -> Tensor:
        return self.plain(images) if images.requires_grad else self._exact(images)

    def screened(self, images: Tensor) -> Tensor:
        """Logits whose top class is float32's: close calls, and a few others as a check, are scored again."""
        if not self._rough or images.requires_grad:
            return self.exact(images)
        task, logits = self.model.task, self._rough(images)
        lead = self._lead(logits, logits)
        again, done = ~(lead >= self.close_margin) | _spot_checked(images), torch.zeros_like(lead, dtype=torch.bool)
        self.counts["screened"] += len(images)
        while again.any():
            rough, exact = logits[again], self.exact(images[again])
            overruled = lead[again][task.predict(exact) != task.predict(rough)].nan_to_num(posinf=0)
            self.counts.update(rescored=len(exact), overruled=len(overruled))
            logits[again], done = exact, done | again
            # A changed answer near the edge of the margin means that the next could lie beyond it.
            self.close_margin = max([self.close_margin, *(1.5 * overruled).tolist()])
            # And these very images may be harder on bfloat16 than the calibration's were.
            reach = _SAFETY * float(self._lead_errors(rough, exact).nan_to_num().abs().max())
            again = ~done & (lead < max(reach, self.close_margin))
        return logits

    @torch.no_grad()
    def tune(self, samples: Iterable[Tensor], passes: int, wanted: EngineChoice) -> Tuning:
        """Time each engine on batches of attacked images, if a job of this many `passes` is long enough to repay it."""
        if wanted not in ("auto", *get_args(EngineName)):
            raise InputError(f"There is no engine '{wanted}'. Choose from: auto, {', '.join(get_args(EngineName))}.")
        batches = iter(samples)
        first = next(batches)
        expected, seconds = _timed(self.plain, [first])
        best = Tuning("plain", seconds)
        if wanted == "plain" or (wanted == "auto" and seconds * passes < _SECONDS_WORTH_TUNING):
            return best
        if self.model.task is DETECTION:
            candidates = self._for_a_detector(first)
        else:
            # Only bfloat16 needs many images, and only a classifier can use it.
            count = np.clip(passes * _TUNING_SHARE, *_CALIBRATION_RANGE) if self.model.task is CLASSIFICATION else 1
            candidates = self._candidates([first, *islice(batches, int(count - 1) // len(first))], expected, wanted)
        for candidate in candidates:
            if candidate.engine == wanted:
                return candidate
            if wanted == "auto" and candidate.seconds_per_image * _LEAST_GAIN < best.seconds_per_image:
                best = candidate
        if wanted != "auto":
            raise InputError(f"{self.model.name} cannot run with --engine {wanted}. Leave that option out.")
        return best

    def _for_a_detector(self, images: Tensor) -> Iterator[Tuning]:
        """A compiled one checks itself."""
        if self._graph is not None and not self.depends_on_batch:
            with suppress(RuntimeError):
                yield Tuning("fused", _timed(self._compiled_detector, [images])[1])

    def _candidates(self, batches: list[Tensor], expected: Tensor, wanted: EngineChoice) -> Iterator[Tuning]:
        if self.depends_on_batch or not list(self.model.network.parameters()):
            return
        device = self.model.device
        with suppress(RuntimeError, TypeError):  # Some operations cannot be compiled, or have no bfloat16 form.
            self.use(Tuning("fused", 0))
            exact, exact_seconds = _timed(self._exact, batches)
            if not agree(exact[: len(expected)], expected, _TOLERANCE):
                return
            # A GPU's own kernels are left as they are.
            if self._graph is not None or (wanted == "fused" and device.type != "cpu"):
                yield Tuning("fused", exact_seconds)
            # Only a top class can be screened. Other scores depend on every output.
            if self.model.task is CLASSIFICATION and (wanted == "bfloat16" or has_native_bfloat16(device)):
                self.use(Tuning("bfloat16", 0))
                assert self._rough is not None
                rough, seconds = _timed(self._rough, batches)
                if (margin := _DEVIATIONS * self._lead_errors(rough, exact).square().mean().sqrt()).isfinite():
                    close = float((self._lead(rough, rough) < margin).float().mean()) + 1 / _SPOT_CHECK_EVERY
                    yield Tuning("bfloat16", seconds + close * exact_seconds, float(margin))

    @cached_property
    def _graph(self) -> Any | None:
        return traced(self.model)

    @cached_property
    def _compiled_detector(self) -> Logits:
        model, network = self.model, CompiledDetector(self._graph, self.model.network)
        return partial(self._in_batches, lambda images: model.detections(network, model.network_input(images)))

    def _compiled(self, precision: Literal["f32", "bf16"], chunk: int) -> Logits:
        if (precision, chunk) not in self._built:
            model = self.model
            network = CompiledNetwork(self._graph, precision, (chunk, 3, *model.preprocessing.size))

            def logits(images: Tensor) -> Tensor:
                corrected = images if model.front_end is None else self._in_full_precision(model.front_end, images)
                return self._restricted(model.task.as_logits(network(corrected), model.outputs))

            self._built[precision, chunk] = logits
        return self._built[precision, chunk]

    def _autocast(self) -> Logits:
        """The last linear layer stays in float32. Rounding the logits themselves would be the largest error."""
        model = copied(self.model)
        for name, module in reversed(list(model.network.named_modules())):
            if name and type(module) is nn.Linear:
                model.network.set_submodule(name, _Float32(module))
                break
        return lambda images: self._in_batches(model.in_bfloat16, images)

    def _in_batches(self, logits: Logits, images: Tensor) -> Tensor:
        return self._restricted(self._in_full_precision(logits, images))

    def _in_full_precision(self, work: Logits, images: Tensor) -> Tensor:
        with full_precision(images.device):
            return torch.cat(self.batches.map(lambda rows: work(images[rows]), len(images)))

    def _restricted(self, logits: Tensor) -> Tensor:
        return logits if self._barred is None else logits.masked_fill(self._barred, -torch.inf)

    def _lead(self, logits: Tensor, deciding: Tensor) -> Tensor:
        return self.model.task.margin(logits, self.model.task.predict(deciding))

    def _lead_errors(self, rough: Tensor, exact: Tensor) -> Tensor:
        return self._lead(rough, exact) - self._lead(exact, exact)


class _Float32(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, features: Tensor) -> Any:
        with torch.autocast(features.device.type, enabled=False):
            return self.layer(features.float())


@torch.no_grad()
def _depends_on_batch(model: Classifier) -> bool:
    """As under dynamic quantization, or batch norm without statistics. Such a model gets one image at a time."""
    images = model.sample_images(3) * model.mean.new_tensor([0.3, 1, 3]).view(3, 1, 1, 1)
    with full_precision(images.device):
        together = model(images[:2])
        return agree(model(images[:2]), together, 0) and not agree(model(images[::2])[:1], together[:1], _TOLERANCE)


def _timed(logits: Logits, batches: list[Tensor]) -> tuple[Tensor, float]:
    """All logits, and the best seconds per image, since a first call also prepares kernels."""
    results, seconds = [], []
    for batch in batches if len(batches) > 1 else batches * 2:
        started = time.perf_counter()
        results.append(logits(batch))
        float(results[-1].flatten()[0])  # Waits for a GPU.
        seconds.append((time.perf_counter() - started) / len(batch))
    return torch.cat(results[: len(batches)]), min(seconds)


def _spot_checked(images: Tensor) -> Tensor:
    """Chosen by the image's own pixels, so that batches and ranks do not matter."""
    levels = (images[:, :, images.shape[2] // 2] * 255).round().long()
    return levels.sum((1, 2)) % _SPOT_CHECK_EVERY == 1


class CompiledNetwork:
    """From images that have been through the front end to the network's scores. All cores work on chunks of a batch."""

    def __init__(self, graph: Any, precision: Literal["f32", "bf16"], shape: tuple[int, int, int, int]) -> None:
        fixed = graph.clone()
        fixed.reshape(list(shape))  # Any other shape would have to prepare its own kernels.
        self._shape = shape
        self._queue = _openvino().AsyncInferQueue(_compile(fixed, precision, "THROUGHPUT"))
        self._queue.set_callback(lambda request, scores: scores.append(request.get_output_tensor().data.copy()))

    def __call__(self, images: Tensor) -> Tensor:
        inputs, step = images.contiguous().numpy(), self._shape[0]
        chunks = [inputs[start : start + step] for start in range(0, len(inputs), step)]
        if len(chunks[-1]) < step:
            chunks[-1] = np.resize(chunks[-1], self._shape)  # Filled up with repeats, whose scores are dropped.
        scores: list[list[Any]] = [[] for _ in chunks]
        for chunk, slot in zip(chunks, scores, strict=True):
            self._queue.start_async(chunk, slot, share_inputs=True)
        self._queue.wait_all()
        return torch.from_numpy(np.concatenate([slot[0] for slot in scores])[: len(inputs)])


class CompiledDetector:
    """Stands in for a detector's network, at any image size.

    A trace may hold for some sizes only. So each new size is checked, and the network itself serves those that fail.
    """

    def __init__(self, graph: Any, network: nn.Module) -> None:
        self._compiled, self._network = _compile(graph, "f32", "LATENCY"), network
        self._holds_at: dict[torch.Size, bool] = {}

    def __call__(self, inputs: Tensor) -> Any:
        if inputs.shape in self._holds_at:
            return self._run(inputs) if self._holds_at[inputs.shape] else self._network(inputs)
        expected = self._network(inputs)
        self._holds_at[inputs.shape] = self._agrees(inputs, expected)
        return expected

    def _run(self, inputs: Tensor) -> Mapping[str, Tensor]:
        results = self._compiled(inputs.contiguous().numpy()).to_tuple()
        return dict(zip(_QUERY_OUTPUTS, map(torch.from_numpy, results), strict=True))

    def _agrees(self, inputs: Tensor, expected: Mapping[str, Tensor]) -> bool:
        try:
            ours = self._run(inputs)
        except RuntimeError:
            return False
        return all(agree(ours[name], expected[name], _DETECTOR_TOLERANCE) for name in _QUERY_OUTPUTS)


def agree(outputs: Tensor, expected: Tensor, tolerance: float) -> bool:
    """To within that share of the largest value."""
    scale = float(expected.nan_to_num(neginf=0, posinf=0).abs().max())
    return outputs.shape == expected.shape and torch.allclose(outputs, expected, 0, tolerance * scale, equal_nan=True)


def traced(model: Classifier) -> Any | None:
    """OpenVINO's graph for one of the classes above, or None if the model cannot be traced faithfully."""
    if model.device.type != "cpu" or model.masks_its_padding or not any(True for _ in model.network.parameters()):
        return None
    if model.preprocessing.keeps_shape and model.task is not DETECTION:
        return None
    part: nn.Module = _Scores(model)
    example, shape = model.sample_images(), [-1, 3, *model.preprocessing.size]
    if model.task is DETECTION:
        part, example, shape = _Queries(model.network), model.preprocessing.padded(example)[0], [-1, 3, -1, -1]
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            graph = _openvino().convert_model(part.eval(), example_input=example, input=shape)
    except Exception:  # Tracing runs the user's code, and it may raise anything.
        return None
    # These libraries branch on shapes alone. Other code may branch on the image, which a trace would miss.
    branches = (each for each in caught if issubclass(each.category, torch.jit.TracerWarning))  # type: ignore[attr-defined]
    folders = [Path(str(sys.modules[name].__file__)).parent for name in _LIBRARIES if name in sys.modules]
    return graph if all(any(map(Path(each.filename).is_relative_to, folders)) for each in branches) else None


class _Scores(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.network_scores(self.model.normalized(images))


class _Queries(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        result = self.network(inputs)
        return tuple(result[name] for name in _QUERY_OUTPUTS)


def _compile(graph: Any, precision: str, aim: Literal["THROUGHPUT", "LATENCY"]) -> Any:
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": aim,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # Ranks on one host would all take the same cores.
    }
    return _core().compile_model(graph, "CPU", settings)


@cache
def _core() -> Any:
    """One for good. Each swaps the stack for signals, and two freed out of order let the next signal crash Python."""
    return _openvino().Core()


@cache
def _openvino() -> Any:
    """OpenVINO reports its use over the network, from the moment of import, unless this package is missing."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino
    from openvino.tools.ovc import telemetry_stub

    # The user's own program may have imported it first.
    for name, module in list(sys.modules.items()):
        if name.startswith("openvino.tools.ovc.") and hasattr(module, "tm"):
            vars(module)["tm"] = telemetry_stub
    return openvino
