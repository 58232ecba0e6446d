"""Parquet data sets on the Hugging Face hub. Only the split in use is downloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import huggingface_hub

from tintproof.data.imageset import ImageSet
from tintproof.data.parquet import list_parquet
from tintproof.data.source import Source, shards_by_split
from tintproof.errors import InputError, reason

# Where the hub keeps its own parquet copy of a set that was uploaded in another format.
_CONVERTED = "refs/convert/parquet"


def open_hub_data(repository: str, labeled: bool, label_column: str | None) -> Source:
    revision = None
    if not (files := _parquet_files(repository, revision)):
        files = _parquet_files(repository, revision := _CONVERTED)
    shards = shards_by_split(repository, files)

    def list_split(split: str | None) -> ImageSet:
        if split is None:
            raise InputError(f"{repository} has no parquet files. Download it yourself and give the folder.")
        with _reaching(repository):
            paths = [
                Path(huggingface_hub.hf_hub_download(repository, str(file), repo_type="dataset", revision=revision))
                for file in shards[split]
            ]
        return list_parquet(repository, paths, split, labeled, label_column)

    return Source(repository, shards, list_split)


def _parquet_files(repository: str, revision: str | None) -> list[PurePosixPath]:
    with _reaching(repository):
        names = huggingface_hub.list_repo_files(repository, repo_type="dataset", revision=revision)
    return [PurePosixPath(name) for name in sorted(names) if name.endswith(".parquet")]


@contextmanager
def _reaching(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub client and its HTTP library share no base class.
        raise InputError(
            f"{repository} does not exist here, and no such data set could be downloaded from huggingface.co "
            f"({reason(error)}). Check the name and the network."
        ) from error
