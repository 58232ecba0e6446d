"""A model with everything needed to use it right."""

import copy
import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from tintproof.color.pixels import to_float
from tintproof.errors import InputError, reason
from tintproof.models.architectures import timm_config
from tintproof.models.classes import display_names, spellings
from tintproof.models.preprocessing import Preprocessing
from tintproof.models.shield import Shield


class Classifier(nn.Module):
    """Maps RGB images `(N, 3, H, W)` in 0..1 to logits: shield, if any, then normalization, then network."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        classes: Sequence[str] | None = None,
        *,
        shield: Shield | None = None,
        name: str | None = None,
        sources: Sequence[Path] = (),
    ) -> None:
        """`sources` are the files and folders that it was loaded from, which no job may write over."""
        super().__init__()
        self.shield = shield
        self.network = network
        self.preprocessing = preprocessing
        self.classes = None if classes is None else tuple(classes)
        self.name = name or type(network).__name__
        self.sources = tuple(sources)
        self.training = network.training
        device = next(network.parameters(), torch.empty(0)).device
        for buffer, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            self.register_buffer(buffer, torch.tensor(values, device=device).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.shield is not None:
            images = self.shield(images)
        logits: Tensor = self.network((images - self.mean) / self.std)
        return logits

    def prepare(self, picture: Image.Image) -> Tensor:
        """Resize and crop a picture to this model's input, `(3, H, W)` in 0..1."""
        return to_float(self.preprocessing.geometry()(picture.convert("RGB")))

    def working_copy(self, device: torch.device) -> "Classifier":
        """A float32 copy in evaluation mode. Jobs run on one, so the user's model stays as it was."""
        try:
            duplicate = copy.deepcopy(self).to(device, torch.float32).eval()
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"{self.name} cannot be copied to {device} ({reason(error)}). Pass a freshly built model."
            ) from error
        # Channels-last is faster, but breaks code that calls `view`. timm's networks are written for it.
        if timm_config(self.network):
            duplicate.to(memory_format=torch.channels_last)
        return duplicate

    def count_outputs(self) -> int:
        """Run a working copy on blank images, and refuse it unless it gives a logit for each class."""
        blank = torch.zeros(2, 3, *self.preprocessing.size, device=self.mean.device)
        try:
            with torch.no_grad():
                logits = self(blank)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"{self.name} fails on input of shape {tuple(blank.shape)} ({reason(error)}). Check --size."
            ) from error
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != 2 or logits.shape[1] < 2:
            got = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(f"{self.name} must return logits (images, classes), but for 2 images gave {got}.")
        if self.classes is not None and len(self.classes) != logits.shape[1]:
            raise InputError(
                f"{self.name} has {logits.shape[1]} outputs but {len(self.classes)} class names. "
                "List one name for each output with --classes."
            )
        return logits.shape[1]

    def class_spellings(self) -> list[list[str]] | None:
        return None if self.classes is None else [spellings(name) for name in self.classes]

    def class_titles(self, outputs: int) -> list[str]:
        return display_names(self.classes or [f"class {output}" for output in range(outputs)])

    def fingerprint(self) -> str:
        """A hash of the weights, the preprocessing and the class names."""
        total = hashlib.sha256(f"{self.preprocessing.model_dump_json()}{self.classes}".encode())
        for key, tensor in sorted(self.state_dict().items()):
            # Checkpoints may lack this counter, and predictions do not depend on it.
            if isinstance(tensor, Tensor) and not key.endswith("num_batches_tracked"):
                total.update(f"{key}{tuple(tensor.shape)}".encode())
                total.update(tensor.detach().float().cpu().numpy().tobytes())
        return total.hexdigest()
