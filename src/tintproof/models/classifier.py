"""A model, with everything that is needed to use it right."""

import copy
import hashlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune

from tintproof.color.pictures import upright_rgb
from tintproof.color.spaces import to_float
from tintproof.conditions import Conditions
from tintproof.duplicates import Signatures
from tintproof.errors import InputError, is_out_of_memory, reason
from tintproof.models.architectures import timm_config
from tintproof.models.classes import display_names, spellings, with_wordnet_ids
from tintproof.models.detections import detections_in
from tintproof.models.preprocessing import Preprocessing
from tintproof.runtime.devices import full_precision
from tintproof.runtime.randomness import Draws
from tintproof.tasks import CLASSIFICATION, DETECTION, MultiLabel, Task
from tintproof.tasks.base import Outputs

_MOST_UNNAMED_CLASSES = 2000

Module = TypeVar("Module", bound=nn.Module)


class Classifier(nn.Module):
    """Maps RGB images `(N, 3, H, W)` in 0..1 to its task's outputs: front end, if any, normalization, network.

    Those are logits, an embedding, a detector's rows of box, score and class, or a map of logits.
    Each reader of models fills in as much as its source says, and `load_model` settles the rest.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing | Mapping[str, Any] | None = None,
        classes: Sequence[str] | None = None,
        outputs: Outputs | None = None,
        *,
        output_name: str | None = None,
        front_end: nn.Module | None = None,
        task: Task | None = None,
        task_source: str = "its configuration",
        origin: str = "the model",
        name: str | None = None,
        sources: Sequence[Path] = (),
    ) -> None:
        super().__init__()
        self.front_end = front_end
        self.network = network
        self.training = network.training
        self.name = name or type(network).__name__
        self.sources = tuple(sources)  # The files and folders that it was loaded from, which no job may write over.
        self.arguments: Sequence[str] = ()  # MODEL and its options, if a command line could name it.

        self.known_preprocessing = dict(preprocessing or {})  # It may have gaps.
        self.origin = origin  # Where that comes from.
        if isinstance(preprocessing, Preprocessing):
            self.set_preprocessing(preprocessing)

        self.set_classes(classes)
        self.outputs = outputs  # None is not known yet, and counts as logits.
        self.output_name = output_name
        self.task = task or CLASSIFICATION
        self.task_source = task_source if task else None  # What settled the task. Until something does, the labels may.
        self.task_hint: str | None = None

        self.is_hardened = front_end is not None
        self.improvement: str | None = None  # What hardening fixed, in a sentence.
        self.conditions: Conditions | None = None  # Those that its config file states.
        self.training_images: Signatures | None = None  # Those that tintproof trained or chose it on.

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def set_preprocessing(self, preprocessing: Preprocessing) -> None:
        self.preprocessing, self.known_preprocessing = preprocessing, dict(preprocessing)
        device = next(self.network.parameters(), torch.empty(0)).device
        for buffer, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            self.register_buffer(buffer, torch.tensor(values, device=device).view(3, 1, 1), persistent=False)

    def set_classes(self, names: Sequence[str] | None) -> None:
        self.classes = None if names is None else tuple(with_wordnet_ids(names))

    def forward(self, images: Tensor) -> Tensor:
        return self.network_outputs(self.network_input(images))

    def network_outputs(self, inputs: Tensor) -> Tensor:
        return self.task.as_logits(self.network_scores(inputs).to(inputs.dtype), self.outputs)

    def network_scores(self, inputs: Tensor) -> Tensor:
        if self.task is DETECTION:  # Only a detector's input is padded.
            return self.detections(self.network, inputs)
        return self.task.read_outputs(self.network(inputs), inputs.shape[2:], self.output_name)

    def detections(self, network: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
        """`network` is the model's own, or one that stands in for it."""
        padded, window = self.preprocessing.padded(inputs)
        if self.masks_its_padding:
            mask = self.preprocessing.padded(torch.ones_like(inputs))[0][:, 0].long()
            return detections_in(self.network(padded, pixel_mask=mask), padded, window, len(self.classes or ()))
        return detections_in(network(padded), padded, window, len(self.classes or ()))

    @property
    def masks_its_padding(self) -> bool:
        """transformers' detectors are told which pixels are the image's."""
        is_padded = self.preprocessing.crop_mode == "letterbox" and bool(self.preprocessing.processor)
        return is_padded and "pixel_mask" in inspect.signature(self.network.forward).parameters

    def raw_result(self, inputs: Tensor) -> Any:
        return self.network(self.preprocessing.padded(inputs)[0])

    def in_bfloat16(self, images: Tensor, enabled: bool = True) -> Tensor:
        """Logits from the network under autocast. The front end needs float32, and keeps it."""
        inputs = self.network_input(images)
        with torch.autocast(images.device.type, torch.bfloat16, enabled):
            return self.network_outputs(inputs)

    def network_input(self, images: Tensor) -> Tensor:
        return self.normalized(images if self.front_end is None else self.front_end(images))

    def normalized(self, images: Tensor) -> Tensor:
        if self.preprocessing.channels == "bgr":
            images = images.flip(-3)
        if self.preprocessing.input_range != 1:
            images = images * self.preprocessing.input_range
        return (images - self.mean) / self.std

    def prepare(self, picture: Image.Image, bit_depth: int | None = None) -> Tensor:
        """A picture as an audit sees it: upright, in RGB, resized and cropped, `(3, H, W)` in 0..1."""
        name = getattr(picture, "filename", "") or "The picture"
        return to_float(self.preprocessing.geometry()(upright_rgb(picture, name, bit_depth)))

    def working_copy(self, device: torch.device) -> "Classifier":
        """A float32 copy in evaluation mode. Jobs run on one, so the user's model stays as it was."""
        try:
            duplicate = copied(self).float().to(device).eval()
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"{self.name} cannot be copied to {device} ({reason(error)}). Pass a freshly built model."
            ) from error
        # Channels-last is faster, but breaks code that calls `view`. timm's networks are written for it.
        if timm_config(self.network):
            duplicate.to(memory_format=torch.channels_last)
        return duplicate

    @torch.no_grad()
    def probe(self, read: Callable[[Tensor], Any] | None = None) -> Any:
        """A working copy's own scores, or what `read` gives, for noise, black, white and two wild images."""
        size = self.preprocessing.of_one_size().size
        noise = torch.rand(3, *size, generator=torch.Generator().manual_seed(0)).to(self.mean)
        images = torch.stack([noise, noise * 0, noise * 0 + 1, noise * 8, noise * -8])
        try:
            scores = (read or self.network_scores)(self.network_input(images))
        except InputError:
            raise
        except (RuntimeError, AssertionError, ValueError) as error:
            if isinstance(error, RuntimeError) and is_out_of_memory(error):
                raise
            shape = (len(images), 3, *self.preprocessing.size)
            raise InputError(f"{self.name} fails on input of shape {shape} ({reason(error)}). Check --size.") from error
        is_a_row_each = isinstance(scores, Tensor) and scores.ndim == 2 and len(scores) == len(images)
        if not read and self.task.label_kind in ("one class", "sets") and not is_a_row_each:
            raise InputError(f"{self.name} must return logits (images, classes), but gave {tuple(scores.shape)}.")
        return scores

    def sample_images(self, count: int = 2) -> Tensor:
        """Made-up images, the same on every machine. Smooth patches of color make a shield act, unlike noise."""
        patches = Draws.keyed(0, "sample images", 0, [str(number) for number in range(count)]).uniform(3, 4, 4)
        size = self.preprocessing.of_one_size().size
        return nn.functional.interpolate(patches, size, mode="bilinear").to(self.device)

    @torch.no_grad()
    def sample_logits(self) -> Tensor:
        with full_precision(self.device):
            logits: Tensor = self(self.sample_images())
        return self.task.comparable(logits)

    def count_outputs(self) -> int:
        """How many classes a working copy tells apart. It is refused unless it has a name for each, or for none."""
        if self.task is DETECTION or self.task.needs_gallery:
            self.probe()
            return len(self.classes or ()) or (_MOST_UNNAMED_CLASSES if self.task is DETECTION else 0)
        count = max(1 if self.task.has_thresholds else 2, self.probe().shape[1])
        if isinstance(self.task, MultiLabel) and len(self.task.thresholds) not in (1, count):
            raise InputError(f"{self.name} has {count} outputs. Give --thresholds one number, or one for each.")
        if self.classes is not None and len(self.classes) != count:
            raise InputError(
                f"{self.name} has {count} outputs but {len(self.classes)} class names. "
                "List one name for each output with --classes."
            )
        return count

    def class_spellings(self) -> list[list[str]] | None:
        return None if self.classes is None else [spellings(name) for name in self.classes]

    def class_titles(self, outputs: int, matches: Mapping[str, int]) -> list[str]:
        """A model without names of its own borrows those of the data's classes that were matched to it."""
        borrowed = {output: name for name, output in matches.items() if self.task.label_kind != "masks"}
        if self.task.needs_gallery:
            return [borrowed[number] for number in sorted(borrowed)]
        return display_names(self.classes or [borrowed.get(output, f"class {output}") for output in range(outputs)])

    def fingerprint(self) -> str:
        """A hash of the weights, the preprocessing and the class names."""
        total = hashlib.sha256(f"{self.preprocessing.model_dump_json()}{self.classes}{self.output_name or ''}".encode())
        if self.task is not CLASSIFICATION:
            total.update(f"{self.task.name}{getattr(self.task, 'thresholds', '')}".encode())
        if isinstance(self.network, CallableNetwork):  # Its weights are out of reach, so its answers stand in.
            total.update(self.probe().half().cpu().numpy().tobytes())
        # Stored runs hold hashes in which the front end has this name.
        weights = {re.sub(r"^front_end\.", "shield.", key): each for key, each in self.state_dict().items()}
        for key, tensor in sorted(weights.items()):
            # Checkpoints may lack this counter, and predictions do not depend on it.
            if isinstance(tensor, Tensor) and not key.endswith("num_batches_tracked"):
                total.update(f"{key}{tuple(tensor.shape)}".encode())
                total.update(tensor.detach().float().cpu().numpy().tobytes())
        return total.hexdigest()

    def code_fingerprint(self) -> str:
        """A hash of the user's source files that built the network, which may change while its weights stay."""
        files = [path for path in self.sources if path.suffix == ".py" and path.is_file()]
        return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


class CallableNetwork(nn.Module):
    """Calls a function on normalized CPU tensors `(N, 3, H, W)`. It may return NumPy arrays."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, images: Tensor) -> Any:
        return _beside(self.function(images.cpu()), images)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy would duplicate whatever a bound method belongs to, such as a connection."""
        return type(self)(self.function)


def _beside(result: Any, images: Tensor) -> Any:
    """Every array in the result as a tensor on the images' device."""
    if isinstance(result, Mapping):
        return {key: _beside(value, images) for key, value in result.items()}
    if isinstance(result, tuple | list):
        return [_beside(value, images) for value in result]
    if isinstance(result, np.ndarray) and result.dtype.kind in "biuf":
        result = torch.tensor(result)
    return result.to(images.dtype).to(images.device) if isinstance(result, Tensor) else result


def unwrapped(network: Any) -> nn.Module:
    """Without DataParallel or torch.compile, which tie a network to certain devices and shapes."""
    while isinstance(network, nn.DataParallel | DistributedDataParallel) or hasattr(network, "_orig_mod"):
        network = getattr(network, "_orig_mod", None) or network.module
    inner: nn.Module = network
    return inner


def copied(module: Module) -> Module:
    # Pruning and weight_norm keep a computed weight, which deepcopy refuses. Each forward pass computes it anew.
    attributes = (value for part in module.modules() for value in vars(part).values())
    computed = {
        id(value): value.detach().clone() for value in attributes if isinstance(value, Tensor) and value.grad_fn
    }
    duplicate = copy.deepcopy(module, computed)
    for name, part in reversed(list(duplicate.named_modules())):
        if name and isinstance(part, nn.DataParallel):
            duplicate.set_submodule(name, part.module)
    return duplicate


def shallow_copy(module: Module) -> Module:
    """It shares the weights, and its parts and attributes can be replaced without touching the original's."""
    duplicate = copy.copy(module)
    duplicate._modules, duplicate._buffers = dict(module._modules), dict(module._buffers)
    return duplicate


def make_pruning_permanent(network: nn.Module) -> None:
    for part in network.modules():
        for name, _ in list(part.named_buffers(recurse=False)):
            if name.endswith("_mask") and hasattr(part, name.removesuffix("mask") + "orig"):
                prune.remove(part, name.removesuffix("_mask"))
