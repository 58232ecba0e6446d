"""Hugging Face transformers classifiers, with their own processors and label names."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from tintproof.errors import InputError, reason, require_extra, some
from tintproof.models.found import Found
from tintproof.models.manifest import CONFIG, PROCESSOR_CONFIG
from tintproof.models.processors import build_processor, carried_by_processor
from tintproof.models.weights import SHIELD_PREFIX
from tintproof.runtime.reading import read_json

# Left to themselves, transformers fetches compiled kernels from the hub, and a config may name more.
_NO_KERNELS = {"attn_implementation": None, "experts_implementation": None}


def is_transformers_model(network: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(network, sys.modules["transformers"].PreTrainedModel)


def read_transformers(source: str | Path) -> Found:
    """From a hub id or a folder."""
    with _library(source) as transformers:
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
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
        if missing := sorted(loading["missing_keys"]):
            raise InputError(f"{source} is not a trained classifier: it lacks {some(missing, 2)}. Give one that is.")
        if Path(source).is_dir() and not (Path(source) / PROCESSOR_CONFIG).exists():
            return describe_transformers(network)
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    return describe_transformers(network, carried_by_processor(processor))


def build_transformers(config: dict[str, Any]) -> nn.Module:
    """A network with fresh weights, from the contents of a config.json."""
    with _library(config.get("model_type")) as transformers:
        settings = transformers.AutoConfig.for_model(**config | _NO_KERNELS)
        network: nn.Module = transformers.AutoModelForImageClassification.from_config(settings, trust_remote_code=False)
    return network


def describe_transformers(network: Any, preprocessing: dict[str, Any] | None = None) -> Found:
    return Found(
        network, preprocessing or {}, _classes(network.config.id2label), "logits", origin="its image processor"
    )


def describe_export(network: nn.Module, folder: Path) -> Found:
    """optimum writes the model's config and its processor's beside the ONNX file."""
    with _library(folder) as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    labels = read_json(folder / CONFIG).get("id2label", {}) if (folder / CONFIG).exists() else {}
    return Found(network, carried_by_processor(processor), _classes(labels), origin=PROCESSOR_CONFIG)


def _classes(labels: Mapping[Any, str]) -> list[str] | None:
    names = [labels[output] for output in sorted(labels, key=int)]
    unnamed = names == [f"LABEL_{output}" for output in range(len(names))]
    return None if unnamed or len(names) < 2 else names


def write_transformers_config(network: Any, path: Path) -> None:
    settings = json.loads(network.config.to_json_string())
    settings.pop("_name_or_path", None)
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
        raise InputError(f"transformers cannot use {source} as an image classifier ({reason(error)}).") from error
    finally:
        logs.set_verbosity(verbosity)
        if bars:
            logs.enable_progress_bar()
