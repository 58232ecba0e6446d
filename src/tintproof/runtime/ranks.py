"""The processes of a torchrun job. A job alone is its own only rank, so callers need no second path."""

import atexit
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed as dist

from tintproof.errors import InputError, LostRank, reason
from tintproof.runtime.output_folders import FolderFormat

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    """Only the leader, rank 0, touches the output folder, so hosts need not share a file system."""

    index: int = 0
    count: int = 1

    @classmethod
    def join(cls, distributed: bool | None) -> "Ranks":
        """A program with a process group of its own may call us on one rank only, so it must say if it does not."""
        if distributed is False or int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        if not dist.is_initialized():
            _start_group()
        elif distributed is None and not _start_group.cache_info().currsize:
            return cls()
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def leads(self) -> bool:
        return self.index == 0

    def portion(self, items: Sequence[int] | range) -> NDArray[np.int64]:
        """This rank's stretch of the items. It may be empty: none is ever repeated to fill it."""
        return np.array_split(np.asarray(items, np.int64), self.count)[self.index]

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            with in_touch(self):
                dist.all_gather_object(values, value, _cpu_group())
        return values

    def collect(self, value: Value) -> list[Value]:
        """Every rank's value on the leader, and none elsewhere."""
        values = [value] * self.count if self.leads else []
        if self.count > 1:
            with in_touch(self):
                dist.gather_object(value, values or None, 0, _cpu_group())
        return values

    def from_leader(self, make: Callable[[], Value]) -> Value:
        """Call `make` on the leader alone, and give every rank its result or its InputError."""
        if self.count == 1:
            return make()
        parcel: list[Any] = [None, None]
        try:
            parcel[0] = make() if self.leads else None
        except InputError as error:
            parcel[1] = error
        with in_touch(self):
            dist.broadcast_object_list(parcel, 0, _cpu_group())
        result: Value = parcel[0]
        if parcel[1]:
            raise parcel[1]
        return result

    def total(self, number: float) -> float:
        if self.count == 1:
            return number
        with in_touch(self):
            dist.all_reduce(total := torch.tensor(number), group=_cpu_group())
        return float(total)

    @contextmanager
    def writing(
        self, kind: FolderFormat, folder: Path | None, overwrite: bool, planned: Collection[str] = ()
    ) -> Iterator[Path]:
        """The leader's draft of `folder`. Other ranks, and a job that stores nothing, get scratch space."""
        if folder:
            self.from_leader(lambda: kind.require_writable(folder, overwrite, planned))
        with kind.writing(folder, overwrite, planned) if folder and self.leads else TemporaryDirectory() as draft:
            yield Path(draft)
        self.gather(None)  # No rank returns before the results are in place.


@cache
def _start_group() -> None:
    try:
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()  # Windows has GPUs and no NCCL.
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
    except RuntimeError as error:
        raise _lost(error) from error
    atexit.register(_end_group)


def _end_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def _cpu_group() -> Any:
    return None if "gloo" in dist.get_backend() else dist.new_group(backend="gloo")


@contextmanager
def in_touch(ranks: Ranks) -> Iterator[None]:
    """Tell a lost connection from the errors of the work around it."""
    try:
        yield
    except RuntimeError as error:
        if ranks.count > 1 and (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
            raise _lost(error) from error
        raise


def _lost(error: RuntimeError) -> LostRank:
    return LostRank(f"Another rank stopped, or cannot be reached ({reason(error)[-120:]}).")
