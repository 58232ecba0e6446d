"""The paper's data sets by name, fetched once into a cache."""

import hashlib
import os
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.error import URLError
from urllib.request import urlopen

from filelock import FileLock

from tintproof.errors import InputError, reason
from tintproof.runtime.files import atomic_file
from tintproof.runtime.progress import Progress


class Download(NamedTuple):
    url: str
    md5: str


DOWNLOADS = {
    "cifar10": Download("https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"),
    "caltech256": Download(
        "https://data.caltech.edu/records/nyy15-4j048/files/256_ObjectCategories.tar",
        "67b4f42ca05d46448c6bb8ecd2220f6d",
    ),
    "tiny-imagenet": Download("http://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de"),
}

_SECONDS_OF_SILENCE = 60
_MOST_BYTES = 2 * 10**9


def fetch(name: str, progress: Progress) -> Path:
    """A file gets its final name only once its checksum is right, so one that is there needs no second check."""
    cache = Path(os.environ.get("TINTPROOF_CACHE") or Path.home() / ".cache" / "tintproof")
    download = DOWNLOADS[name]
    path = cache / download.url.rpartition("/")[2]
    if path.exists():
        return path
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f".{name}.lock"):
        if not path.exists():
            progress.note(f"Downloading {download.url} to {path}")
            with atomic_file(path) as draft:
                _save(name, download, draft, progress)
    return path


def _save(name: str, download: Download, path: Path, progress: Progress) -> None:
    digest, remedy = hashlib.md5(usedforsecurity=False), "Try again, or get the file yourself and give its path."
    try:
        with urlopen(download.url, timeout=_SECONDS_OF_SILENCE) as response, path.open("wb") as file:
            progress.start(f"Downloading {name}", response.length or _MOST_BYTES)
            while (block := response.read(2**18)) and file.tell() < _MOST_BYTES:
                file.write(block)
                digest.update(block)
                progress.advance(len(block))
    except (URLError, HTTPException, TimeoutError, ConnectionError) as error:
        raise InputError(f"{name} could not be downloaded from {download.url} ({reason(error)}). {remedy}") from error
    if digest.hexdigest() != download.md5:
        raise InputError(f"{download.url} arrived with MD5 {digest.hexdigest()}, not {download.md5}. {remedy}")
