"""Hugging Face transformers models, with their own processors and label names. CLIP and its like are classifiers."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F

from tintproof.errors import InputError, reason, require_extra, some
from tintproof.models.checkpoints import CONFIG, PROCESSOR_CONFIG, SHIELD_PREFIX
from tintproof.models.classes import spellings
from tintproof.models.classifier import Classifier, copied, shallow_copy
from tintproof.models.preprocessing import build_processor, carried_by_processor
from tintproof.models.task_choice import not_yet
from tintproof.runtime.files import read_json
from tintproof.tasks import CLASSIFICATION, DETECTION, EMBEDDING, MULTI_LABEL, SEGMENTATION, Task

# Left to themselves, transformers fetches compiled kernels from the hub, and a config may name more.
_NO_KERNELS = {"attn_implementation": None, "experts_implementation": None}
_ZERO_SHOT = ("CLIPModel", "SiglipModel", "ChineseCLIPModel", "AltCLIPModel", "MetaClip2Model")
_STATED_TASKS: dict[str | None, Task] = {
    "multi_label_classification": MULTI_LABEL,
    "single_label_classification": CLASSIFICATION,
}

_DEFAULT_PROMPT = "a photo of a {}"

_TEXTS_AT_ONCE = 64


def is_transformers_model(network: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(network, sys.modules["transformers"].PreTrainedModel)


def read_transformers(source: str | Path) -> Classifier:
    """From a hub id or a folder."""
    with _library(source) as transformers:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        network, loading = _auto_class(transformers, config, source).from_pretrained(
            source,
            trust_remote_code=False,
            use_kernels=False,
            weights_only=True,
            dtype=torch.float32,
            output_loading_info=True,
            **_NO_KERNELS,
        )
        if any(key.startswith(SHIELD_PREFIX) for key in loading["unexpected_keys"]):
            raise InputError(f"{source} holds a shielded model, but not its tintproof.json. Copy the whole folder.")
        for part in filter(is_transformers_model, network.modules()):
            part.loss_type = part.loss_type or "ForImageClassification"  # Or tracing it logs a warning.
        missing = sorted(loading["missing_keys"])
        if missing and all(key.startswith("pooler.") for key in missing):  # It was never trained, as in DINO.
            network.pooler, network.config.without_pooler = None, True
        elif missing:
            raise InputError(f"{source} is not a trained model: it lacks {some(missing, 2)}. Give one that is.")
        if Path(source).is_dir() and not (Path(source) / PROCESSOR_CONFIG).exists():
            return describe_transformers(network)
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        if type(network).__name__ in _ZERO_SHOT:
            asked = ZeroShot(network, transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False))
            return Classifier(asked, carried_by_processor(processor), None, "logits", origin="its image processor")
    return describe_transformers(network, carried_by_processor(processor))


def build_transformers(config: dict[str, Any]) -> nn.Module:
    """A network with fresh weights, from the contents of a config.json."""
    with _library(config.get("model_type")) as transformers:
        settings = transformers.AutoConfig.for_model(**config | _NO_KERNELS)
        kind = _auto_class(transformers, settings, settings.model_type)
        is_auto = hasattr(kind, "from_config")
        network = kind.from_config(settings, trust_remote_code=False) if is_auto else kind(settings)
    if config.get("without_pooler"):
        network.pooler = None
    return cast(nn.Module, network)


def describe_transformers(network: Any, preprocessing: dict[str, Any] | None = None) -> Classifier:
    if (architecture := type(network).__name__) in _ZERO_SHOT:
        raise InputError(
            f"{architecture} needs its tokenizer and image processor. Give a hub id, or a folder with all three."
        )
    task = _task_of(architecture, network.config, architecture)
    if task is EMBEDDING and getattr(network.config, "mask_ratio", None):  # ViT-MAE would hide patches at random.
        network = copied(network.base_model)
        network.config.mask_ratio = 0.0
    preprocessing = _keeping_shape(preprocessing or {}) if task is DETECTION else preprocessing or {}
    classes = None if task is EMBEDDING else _classes(network.config.id2label, task)
    return Classifier(network, preprocessing, classes, "logits", origin="its image processor", task=task)


def _keeping_shape(preprocessing: dict[str, Any]) -> dict[str, Any]:
    """A detector's processor scales an image to fit two limits, where a classifier's gives one size."""
    processor = preprocessing.get("processor", {})
    size, padded = processor.get("size") or {}, processor.get("do_pad") and processor.get("pad_size")
    if padded:  # The padding comes after the attack, as it does after the normalization.
        unpadded = processor | {"do_pad": False}
        return preprocessing | {
            "crop_mode": "letterbox",
            "size": (padded["height"], padded["width"]),
            "processor": unpadded,
        }
    for limits in (("shortest_edge", "longest_edge"), ("max_height", "max_width")):
        if all(map(size.get, limits)):
            return preprocessing | {"crop_mode": "fit", "size": tuple(map(size.get, limits))}
    return preprocessing


def _task_of(architecture: str, config: Any, source: object) -> Task | None:
    """None for a head that does not say whether it has one label or several."""
    if "SemanticSegmentation" in architecture:
        return SEGMENTATION
    if architecture.startswith("Sam"):
        raise not_yet(source, "prompted segmentation")
    if architecture in _ZERO_SHOT:
        return CLASSIFICATION
    if "ImageClassification" not in architecture and hasattr(config, "text_config"):
        raise not_yet(source, "text-prompted")
    if "ObjectDetection" in architecture:
        return DETECTION
    head = re.search(r"For(?!ImageClassification|PreTraining|MaskedImageModeling)([A-Z]\w+)", architecture)
    if head or config.problem_type == "regression":
        raise not_yet(source, re.sub(r"(?<!^)(?=[A-Z])", " ", head[1]).lower() if head else "regression")
    if "ImageClassification" not in architecture and not _classes(config.id2label):
        return EMBEDDING
    if architecture.lower() == f"{config.model_type}model".replace("_", ""):
        return EMBEDDING
    return _STATED_TASKS.get(config.problem_type)


def _auto_class(transformers: Any, config: Any, source: object) -> Any:
    architecture = (config.architectures or ["ImageClassification"])[0]
    task = _task_of(architecture, config, source)
    if architecture in _ZERO_SHOT:
        return transformers.AutoModel
    if task is SEGMENTATION:
        return transformers.AutoModelForSemanticSegmentation
    if task is DETECTION:
        return transformers.AutoModelForObjectDetection
    if task is EMBEDDING and architecture.endswith("WithProjection"):
        return getattr(transformers, architecture)
    return transformers.AutoModel if task is EMBEDDING else transformers.AutoModelForImageClassification


def describe_export(network: nn.Module, folder: Path) -> Classifier:
    """optimum writes the model's config and its processor's beside the ONNX file."""
    with _library(folder) as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    labels, preprocessing = config.get("id2label", {}), carried_by_processor(processor)
    if any("ObjectDetection" in name for name in config.get("architectures") or ()):
        classes = _classes(labels, DETECTION)
        return Classifier(
            network, _keeping_shape(preprocessing), classes, "logits", origin=PROCESSOR_CONFIG, task=DETECTION
        )
    is_a_segmenter = any("SemanticSegmentation" in name for name in config.get("architectures") or ())
    task = SEGMENTATION if is_a_segmenter else _STATED_TASKS.get(config.get("problem_type"))
    return Classifier(network, preprocessing, _classes(labels), origin=PROCESSOR_CONFIG, task=task)


def _classes(labels: Mapping[Any, str], task: Task | None = None) -> list[str] | None:
    names = [labels[output] for output in sorted(labels, key=int)]
    unnamed = names == [f"LABEL_{output}" for output in range(len(names))]
    if task is DETECTION:  # Their number tells how to read its logits.
        return names
    return None if unnamed or len(names) < 2 else names


def write_transformers_config(network: Any, path: Path) -> None:
    settings = json.loads(network.config.to_json_string())
    settings.pop("_name_or_path", None)
    settings["architectures"] = [type(network).__name__]
    path.write_text(json.dumps(settings, indent=2), "utf-8")


def write_transformers(network: Any, processor: dict[str, Any] | None, folder: Path) -> None:
    with _library(folder):
        network.save_pretrained(folder)
        if processor:
            build_processor(processor).save_pretrained(folder)


@contextmanager
def _library(source: object) -> Iterator[Any]:
    """transformers, without its progress bars and loading reports, and with its errors made ours."""
    require_extra("transformers", f"The model {source}", "transformers")
    import transformers

    logs = transformers.utils.logging
    verbosity, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield transformers
    except InputError:
        raise
    except SafetensorError as error:
        raise InputError(
            f"The weights of {source} cannot be read or written ({reason(error)}). Check the disk."
        ) from error
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"transformers cannot use {source} as a vision model ({reason(error)}).") from error
    finally:
        logs.set_verbosity(verbosity)
        if bars:
            logs.enable_progress_bar()


class ZeroShot(nn.Module):
    """The image encoder, and an embedding of each class's prompt. The text encoder runs once, and is never copied."""

    texts: Tensor

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.encoder = shallow_copy(model)
        del self.encoder.text_model
        self.prompt = _DEFAULT_PROMPT
        self._encode = _text_encoder(model, tokenizer)
        self.register_buffer("texts", self._encode([self.prompt] * 2))  # Until there are classes.

    def forward(self, images: Tensor) -> Tensor:
        features = F.normalize(self.encoder.get_image_features(pixel_values=images).pooler_output)
        logits: Tensor = features @ self.texts.T * self.encoder.logit_scale.exp()
        return logits + self.encoder.logit_bias if hasattr(self.encoder, "logit_bias") else logits

    def asked_about(self, classes: Sequence[str] | None, prompt: str | None) -> "ZeroShot":
        asked = shallow_copy(self)
        asked.prompt = prompt or self.prompt
        if "{}" not in asked.prompt:
            raise InputError(f"--prompt needs {{}} where the class's name goes, as in '{_DEFAULT_PROMPT}'.")
        if classes is not None:
            asked.texts = self._encode([asked.prompt.replace("{}", spellings(name)[0]) for name in classes])
        return asked


def _text_encoder(model: Any, tokenizer: Any) -> Callable[[list[str]], Tensor]:
    # SigLIP was trained on texts that are padded to its full length, and reads the last place.
    length = model.config.text_config.max_position_embeddings
    padding = "max_length" if "siglip" in model.config.model_type else True

    @torch.no_grad()
    def encode(texts: list[str]) -> Tensor:
        parts = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            chunk = texts[start : start + _TEXTS_AT_ONCE]
            tokens = tokenizer(chunk, padding=padding, max_length=length, truncation=True, return_tensors="pt")
            parts.append(model.get_text_features(**tokens).pooler_output)
        return F.normalize(torch.cat(parts))

    return encode
