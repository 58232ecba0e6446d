"""The saved state of unfinished training."""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tintproof.errors import InputError, differences, reason
from tintproof.runtime.files import atomic_file, draft_of, in_the_way, is_signed, require_known_format
from tintproof.runtime.ranks import Ranks

FORMAT_VERSION = 2
FOLDER = ".checkpoints"
_STAGES = ("shield", "corrector", "refinement", "network")  # Only earlier releases had a refinement.


def as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(settings, default=repr)))


class Checkpoints:
    """One file for each stage of a job, kept in its output folder until the model is written."""

    def __init__(self, out: Path, ranks: Ranks) -> None:
        self.ranks = ranks
        self._folder = out / FOLDER
        self._settings: dict[str, Any] = {}
        ranks.from_leader(self._require_ours)

    def version_1_settings(self) -> dict[str, Any]:
        """Training that was interrupted under other defaults ends with those that it began with."""
        state = self._stored()
        return dict(state["settings"]) if state.get("format_version") == 1 else {}

    def stored_settings(self) -> dict[str, Any]:
        """Those of the interrupted job, if there is one that can be read."""
        return dict(self._stored().get("settings", {}))

    def begin(self, settings: Mapping[str, Any], overwrite: bool) -> None:
        """`settings` is everything that decides the weights. `overwrite` discards a job that had others."""
        self._settings = as_stored(settings)
        self.ranks.from_leader(lambda: self._require_resumable(overwrite))

    @property
    def are_stored(self) -> bool:
        return self.ranks.from_leader(lambda: bool(self._files()))

    def save(self, stage: str, step: int, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        if not self.ranks.leads:
            return
        state = {
            "format_version": FORMAT_VERSION,
            "settings": self._settings,
            "step": step,
            "module": module.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in optimizers],
        }
        # By way of memory, because torch reports a full disk as an error of its own.
        torch.save(state, content := io.BytesIO())
        with atomic_file(self._file(stage)) as draft:
            draft.write_bytes(content.getbuffer())

    def restore(self, stage: str, module: nn.Module, optimizers: Sequence[Optimizer]) -> int:
        """Load the stage's state if it has one, and return the number of steps done."""
        path = self._file(stage)
        if not (state := self.ranks.from_leader(lambda: self._read(path) if path.exists() else None)):
            return 0
        module.load_state_dict(state["module"])
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        return int(state["step"])

    def discard(self) -> None:
        """Remove the stages' own files, and nothing else. Before `begin`, they may be another job's, and stay."""
        if not (self.ranks.leads and self._settings):
            return
        for path in map(self._file, _STAGES):
            path.unlink(missing_ok=True)
            draft_of(path).unlink(missing_ok=True)
        with suppress(OSError):
            self._folder.rmdir()

    def _stored(self) -> dict[str, Any]:
        def header() -> dict[str, Any]:
            with suppress(InputError):
                for state in map(self._read, self._files()):
                    return {key: state[key] for key in ("format_version", "settings")}
            return {}

        return self.ranks.from_leader(header)

    def _file(self, stage: str) -> Path:
        return self._folder / f"{stage}.pt"

    def _files(self) -> list[Path]:
        return [path for path in map(self._file, _STAGES) if path.exists()]

    def _require_ours(self) -> None:
        if self._folder.is_file():
            raise in_the_way(self._folder)
        for path in self._files():
            if not is_signed(path, b"format_version"):
                raise in_the_way(path)

    def _require_resumable(self, overwrite: bool) -> None:
        try:
            for state in map(self._read, self._files()):
                if changes := differences(state["settings"], self._settings):
                    raise InputError(
                        f"{self._folder.parent} holds unfinished training with other settings ({changes}). "
                        "Repeat the earlier command to resume it, or pass --overwrite to start over."
                    )
        except InputError:
            if not overwrite:
                raise
            self.discard()

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            state = dict(torch.load(path, map_location="cpu", weights_only=True))
            version, _ = state["format_version"], [state[key] for key in ("settings", "step", "module", "optimizers")]
        except Exception as error:  # A damaged file raises whatever it trips into.
            raise InputError(f"{path} is damaged ({reason(error)}). Pass --overwrite to start over.") from error
        require_known_format(path, version, FORMAT_VERSION)
        return state
