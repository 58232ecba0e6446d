"""A network compiled by OpenVINO, for inference on a CPU.

Tracing records one path through the user's code, so whoever uses the result must check it against the original.
"""

import sys
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from tintproof.models.classifier import Classifier
from tintproof.tasks import DETECTION

# A trace that is wrong is far off. Rounding alone moves one of DETR's boxes by up to about a tenth of this.
_DETECTOR_TOLERANCE = 1e-3

# Detectors that give these have outputs of one size. In the others, the steps depend on what is in the image.
_QUERY_OUTPUTS = ("logits", "pred_boxes")
_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "openvino", "tintproof")


class CompiledNetwork:
    """From images that have been through the shield to the network's scores. All cores work on chunks of a batch."""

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
    if not model.mean.is_cpu or model.masks_its_padding or not any(True for _ in model.network.parameters()):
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
            module.tm = telemetry_stub
    return openvino
