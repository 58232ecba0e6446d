"""A network compiled by OpenVINO, for inference on a CPU.

Tracing records one path through the user's code, so whoever uses the result must check it against the original.
"""

import sys
import sysconfig
import warnings
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from tintproof.models.classifier import Classifier


class CompiledNetwork:
    """From images that have been through the shield to the network's scores. All cores work on chunks of a batch."""

    def __init__(self, graph: Any, precision: Literal["f32", "bf16"], shape: tuple[int, int, int, int]) -> None:
        openvino = _openvino()
        fixed = graph.clone()
        fixed.reshape(list(shape))  # Any other shape would have to prepare its own kernels.
        settings = {
            "INFERENCE_PRECISION_HINT": precision,
            "PERFORMANCE_HINT": "THROUGHPUT",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # Ranks on one host would all take the same cores.
        }
        self._shape = shape
        self._queue = openvino.AsyncInferQueue(_core().compile_model(fixed, "CPU", settings))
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


def traced(model: Classifier) -> Any | None:
    """OpenVINO's graph of the normalization and the network, or None if they cannot be traced faithfully."""
    if not model.mean.is_cpu or not any(True for _ in model.network.parameters()):
        return None
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            shape = [-1, 3, *model.preprocessing.size]
            graph = _openvino().convert_model(_Scores(model).eval(), example_input=model.sample_images(), input=shape)
    except Exception:  # Tracing runs the user's code, and it may raise anything.
        return None
    # Libraries branch on shapes alone. The user's own code may branch on the image, which a trace would miss.
    branches = (each for each in caught if issubclass(each.category, torch.jit.TracerWarning))  # type: ignore[attr-defined]
    libraries = sysconfig.get_path("purelib"), __file__.removesuffix("compiled.py")
    return graph if all(each.filename.startswith(libraries) for each in branches) else None


class _Scores(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.network_scores(self.model.normalized(images))


@cache
def _core() -> Any:
    """One for good. Each swaps the stack for signals, and two freed out of order let the next signal crash Python."""
    return _openvino().Core()


@cache
def _openvino() -> Any:
    """OpenVINO reports its use over the network, from the moment of import, unless this package is missing."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino
