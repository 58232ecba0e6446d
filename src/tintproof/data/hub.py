"""Parquet data sets on the Hugging Face hub. Only the split in use is downloaded."""

import re
from pathlib import Path, PurePosixPath

import huggingface_hub

from tintproof.data.imageset import ImageSet
from tintproof.data.layout import Layout
from tintproof.data.parquet import list_parquet
from tintproof.data.source import Source
from tintproof.data.splits import role_of, shards_by_split
from tintproof.errors import InputError, some
from tintproof.runtime.hub import downloading
from tintproof.runtime.output_folders import files_under

# Where the hub keeps its own parquet copy of a set that was uploaded in another format.
_CONVERTED = "refs/convert/parquet"


def open_hub_data(repository: str, config: str | None, layout: Layout) -> Source:
    revision = None
    if not (files := _parquet_files(repository, revision)):
        revision = _CONVERTED
        files = _parquet_files(repository, revision)
    shards = shards_by_split(repository, _of_one_config(repository, files, config))

    def list_split(split: str | None) -> ImageSet:
        if split is None:
            raise InputError(f"{repository} has no parquet files. Download it yourself and give the folder.")
        with downloading(repository):
            paths = [
                Path(huggingface_hub.hf_hub_download(repository, str(file), repo_type="dataset", revision=revision))
                for file in shards[split]
            ]
        return list_parquet(repository, paths, split, layout)

    return Source(repository, shards, list_split)


def _parquet_files(repository: str, revision: str | None) -> list[PurePosixPath]:
    with downloading(repository):
        if not huggingface_hub.is_offline_mode():
            names = huggingface_hub.list_repo_files(repository, repo_type="dataset", revision=revision)
        else:
            names = _cached_files(repository, revision)
    return [PurePosixPath(name) for name in sorted(names) if name.endswith(".parquet")]


def _cached_files(repository: str, revision: str | None) -> list[str]:
    """With the missing shards of any split that is only partly there, so that it is refused and not cut short."""
    folder = huggingface_hub.snapshot_download(
        repository, repo_type="dataset", revision=revision, local_files_only=True
    )
    names = set(files_under(Path(folder)))
    for shard in filter(None, [re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.parquet)", name) for name in names]):
        names.update(f"{shard[1]}{number:0{len(shard[2])}}{shard[3]}" for number in range(int(shard[4])))
    return list(names)


def _of_one_config(repository: str, files: list[PurePosixPath], wanted: str | None) -> list[PurePosixPath]:
    """A config is a folder that holds the files of each split, or a folder for each."""

    def config_of(file: PurePosixPath) -> str:
        is_split = role_of(file.parent.name) or file.stem.isdecimal()
        return (file.parent.parent if is_split else file.parent).name

    configs = sorted({*map(config_of, files)})
    if wanted not in configs and (wanted or len(configs) > 1):
        raise InputError(f"{repository} has the configs {some(configs, 8)}. Name one, as in {repository}:{configs[0]}")
    return [file for file in files if not wanted or config_of(file) == wanted]
