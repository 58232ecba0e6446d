"""Names on the Hugging Face hub, and what to do when it does not answer."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors, is_offline_mode

from tintproof.errors import InputError, reason


def hub_id(name: str) -> str | None:
    """`owner/name`, unless that looks like a mistyped path here. A prefix of `hf:` or `hf-hub:` insists."""
    if not (match := re.fullmatch(r"(hf:|hf-hub:)?((\w[\w.-]*)/[\w.-]+)", name)):
        return None
    return match[2] if match[1] or not Path(match[3]).exists() else None


@contextmanager
def downloading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The hub client and its HTTP library share no base class.
        raise InputError(f"{name} could not be downloaded from huggingface.co: {_advice(name, error)}") from error


def _advice(name: str, error: BaseException) -> str:
    def caused_by(kind: type[BaseException]) -> bool:
        return isinstance(error, kind) or isinstance(error.__cause__, kind)

    if is_offline_mode():
        return "it is not cached and HF_HUB_OFFLINE is set, so unset that or give a copy on this machine."
    if caused_by(errors.GatedRepoError):
        return f"it is gated, so ask for access at https://huggingface.co/{name} and then run: hf auth login"
    if caused_by(errors.RepositoryNotFoundError):
        return "no such folder exists here and no such name there, so check it, or if it is private run: hf auth login"
    if caused_by(errors.RemoteEntryNotFoundError):
        return "it lacks a file that tintproof needs, so download it yourself and give the files."
    return f"check the name and the network, or give a copy on this machine ({reason(error):.80})."
