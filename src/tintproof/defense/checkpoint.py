"""The saved state of unfinished training."""

import json
import pickle
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tintproof.errors import InputError, differences, reason
from tintproof.runtime.files import atomic_file
from tintproof.runtime.ranks import Ranks
from tintproof.runtime.versions import require_known_format

FORMAT_VERSION = 1
FOLDER = ".checkpoints"


class Checkpoints:
    """One file for each stage of a job, kept in its output folder until the model is written."""

    def __init__(self, out: Path, settings: Mapping[str, Any], overwrite: bool, ranks: Ranks) -> None:
        """`settings` is everything that decides the weights. `overwrite` discards a job that had others."""
        self.ranks = ranks
        self._folder = out / FOLDER
        self._settings = json.loads(json.dumps(settings))
        ranks.from_leader(lambda: self._require_resumable(overwrite))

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
        with atomic_file(self._folder / f"{stage}.pt") as draft, draft.open("wb") as file:
            torch.save(state, file)

    def restore(self, stage: str, module: nn.Module, optimizers: Sequence[Optimizer]) -> int:
        """Load the stage's state if it has one, and return the number of steps done."""
        path = self._folder / f"{stage}.pt"
        if not (state := self.ranks.from_leader(lambda: self._read(path) if path.exists() else None)):
            return 0
        module.load_state_dict(state["module"])
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        return int(state["step"])

    def discard(self) -> None:
        if self.ranks.leads:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _require_resumable(self, overwrite: bool) -> None:
        try:
            for path in sorted(self._folder.glob("*.pt")):
                self._read(path)
        except InputError:
            if not overwrite:
                raise
            self.discard()

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            raise InputError(f"{path} is damaged ({reason(error)}). Pass --overwrite to start over.") from error
        require_known_format(path, state["format_version"], FORMAT_VERSION)
        if changes := differences(state["settings"], self._settings):
            raise InputError(
                f"{self._folder.parent} holds unfinished training with other settings ({changes}). "
                f"Repeat the earlier command to resume it. To start over, pass --overwrite or delete its {FOLDER}."
            )
        return state
