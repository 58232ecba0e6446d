"""Hugging Face transformers classifiers, with their own processors and label names."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tintproof.errors import InputError, reason, require_extra, some
from tintproof.models.found import Found
from tintproof.models.processors import build_processor, carried_by_processor

PROCESSOR_CONFIG = "preprocessor_config.json"


def is_transformers_model(network: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(network, sys.modules["transformers"].PreTrainedModel)


def read_transformers(source: str | Path) -> Found:
    """From a hub id or a folder."""
    with _library(source) as transformers:
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            source, trust_remote_code=False, weights_only=True, dtype=torch.float32, output_loading_info=True
        )
        if missing := sorted(loading["missing_keys"]):
            raise InputError(f"{source} is not a trained classifier: it lacks {some(missing, 2)}. Give one that is.")
        if Path(source).is_dir() and not (Path(source) / PROCESSOR_CONFIG).exists():
            return describe_transformers(network)
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    return describe_transformers(network, carried_by_processor(processor))


def describe_transformers(network: Any, preprocessing: dict[str, Any] | None = None) -> Found:
    labels = network.config.id2label
    names = [labels[output] for output in sorted(labels)]
    unnamed = names == [f"LABEL_{output}" for output in range(len(names))]
    return Found(network, preprocessing or {}, None if unnamed or len(names) < 2 else names, "logits")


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
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"transformers cannot use {source} as an image classifier ({reason(error)}).") from error
    finally:
        logs.set_verbosity(verbosity)
        if bars:
            logs.enable_progress_bar()
