"""TensorFlow Lite files, run by LiteRT."""

import hashlib
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tintproof.errors import InputError, reason, require_extra, some
from tintproof.models.classifier import Classifier

# A quantized input whose levels span one of these ranges takes the pixels as they are.
_USUAL_RANGES: dict[tuple[int, int], dict[str, Any]] = {
    (0, 1): {"mean": 0, "std": 1},
    (-1, 1): {"mean": 0.5, "std": 0.5},
    (0, 255): {"mean": 0, "std": 1, "input_range": 255},
}


class TfliteNetwork(nn.Module):
    """Takes normalized `(N, 3, H, W)`, and quantizes it if the file wants that. It has no gradients."""

    def __init__(self, model: bytes, name: object) -> None:
        from ai_edge_litert.interpreter import Interpreter

        super().__init__()
        self.interpreter = Interpreter(model_content=model, num_threads=torch.get_num_threads())
        self.interpreter.allocate_tensors()
        # In the state dict, so that the model's fingerprint follows the file.
        self.register_buffer("digest", torch.tensor(list(hashlib.sha256(model).digest())))
        inputs = self.interpreter.get_input_details()
        if len(inputs) != 1 or len(shape := inputs[0]["shape"].tolist()) != 4 or 3 not in shape[1::2]:
            found = some(f"{each['name']}: {each['shape'].tolist()}" for each in inputs)
            raise InputError(f"{name} must take one input, (N, H, W, 3) or (N, 3, H, W), not {found}.")
        self.input, self.channels_last = inputs[0], shape[3] == 3
        self.size = shape[1:3] if self.channels_last else shape[2:]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        inputs = (images.permute(0, 2, 3, 1) if self.channels_last else images).detach().cpu().numpy()
        if np.issubdtype(self.input["dtype"], np.integer):
            (scale, zero), limits = _quantization(self.input), np.iinfo(self.input["dtype"])
            inputs = (inputs / scale + zero).round().clip(limits.min, limits.max)
        each_image = [self._run(image) for image in inputs.astype(self.input["dtype"])]
        return {name: torch.stack([each[name] for each in each_image]).to(images) for name in each_image[0]}

    def _run(self, image: NDArray[Any]) -> dict[str, Tensor]:
        if image.shape != tuple(self.input["shape"][1:]):
            raise RuntimeError(f"it takes {self.size[0]}x{self.size[1]}")
        self.interpreter.set_tensor(self.input["index"], np.resize(image, self.input["shape"]))
        self.interpreter.invoke()
        results = {}
        for output in self.interpreter.get_output_details():
            scale, zero = _quantization(output)
            results[output["name"]] = (
                torch.tensor(self.interpreter.get_tensor(output["index"])[0]).float() - zero
            ) * scale
        return results

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """An interpreter cannot be copied, and has no state to protect."""
        return self


def read_tflite(path: Path) -> Classifier:
    require_extra("tflite", f"Reading {path}", "ai_edge_litert")
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        network = TfliteNetwork(path.read_bytes(), path)
    except InputError:
        raise
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{path} is not a usable TFLite model ({reason(error)}). Convert it again.") from error
    return Classifier(network, {"size": network.size, **_normalization(network.input)})


def _quantization(tensor: dict[str, Any]) -> tuple[float, int]:
    scale, zero = tensor["quantization"]
    return scale or 1.0, zero


def _normalization(tensor: dict[str, Any]) -> dict[str, Any]:
    if not np.issubdtype(tensor["dtype"], np.integer):
        return {}
    (scale, zero), limits = _quantization(tensor), np.iinfo(tensor["dtype"])
    ends = scale * (np.array([limits.min, limits.max]) - zero)
    return next((each for usual, each in _USUAL_RANGES.items() if np.allclose(ends, usual, atol=1.5 * scale)), {})
