"""Models on the Hugging Face hub, by id."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from tintproof.errors import InputError
from tintproof.models.checkpoints import PEFT_ADVICE
from tintproof.models.folder import read_folder
from tintproof.models.found import Found
from tintproof.models.manifest import CONFIG, MANIFEST, PEFT_CONFIG, WEIGHTS, read_manifest
from tintproof.models.timm_models import read_timm
from tintproof.models.transformers_models import read_transformers
from tintproof.runtime.hub import downloading
from tintproof.runtime.reading import read_json


def read_hub_model(repository: str) -> Found:
    with downloading(repository):
        # A folder of ours comes first, or its shield would be left behind.
        if (stored := _if_present(repository, MANIFEST)) and (manifest := read_manifest(stored.parent)):
            for file in manifest.model_files:
                hf_hub_download(repository, file, revision=stored.parent.name)
            return read_folder(stored.parent)
        if not _if_present(repository, CONFIG) and _if_present(repository, PEFT_CONFIG):
            raise InputError(f"{repository} {PEFT_ADVICE}")
        config = Path(hf_hub_download(repository, CONFIG))
        weights = Path(hf_hub_download(repository, WEIGHTS)) if "architecture" in read_json(config) else None
    return read_timm(config, weights) if weights else read_transformers(repository)


def _if_present(repository: str, file: str) -> Path | None:
    with suppress(EntryNotFoundError):
        return Path(hf_hub_download(repository, file))
    return None
