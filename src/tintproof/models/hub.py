"""Models on the Hugging Face hub, by id."""

from pathlib import Path

from huggingface_hub import hf_hub_download

from tintproof.errors import InputError, reason
from tintproof.models.found import Found
from tintproof.models.timm_models import read_timm
from tintproof.models.transformers_models import read_transformers
from tintproof.runtime.reading import read_json


def read_hub_model(repository: str) -> Found:
    config = _download(repository, "config.json")
    if "architecture" in read_json(config):
        return read_timm(config, _download(repository, "model.safetensors"))
    return read_transformers(repository)


def _download(repository: str, file: str) -> Path:
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # The hub client and its HTTP library share no base class.
        raise InputError(
            f"{repository} is not a folder here, and its {file} could not be downloaded from huggingface.co "
            f"({reason(error)}). Check the name and the network."
        ) from error
