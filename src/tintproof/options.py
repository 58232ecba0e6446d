"""The options that `audit`, `harden`, `train` and `perturb` share. Each field is a keyword of those functions."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar, get_type_hints

from tintproof.errors import require_at_least, require_at_most
from tintproof.runtime.progress import SILENT, Progress

Options = TypeVar("Options")

MOST_IN_A_BATCH = 65_536


@dataclass(frozen=True)
class Selection:
    """Which images to use.

    Attributes:
        limit: Use a seeded sample of this many images.
        skip_unreadable: List damaged images and leave them out, in place of stopping at the first.
    """

    split: str | None = None
    limit: int | None = None
    skip_unreadable: bool = False


@dataclass(frozen=True)
class Running:
    """How a job runs.

    Attributes:
        seed: Decides every random draw.
        workers: Threads that decode images.
        distributed: Under torchrun the ranks share the work, unless the program has a process group of its own.
        overwrite: Replace an earlier result.
    """

    seed: int = 0
    batch_size: int | None = None
    workers: int | None = None
    device: str = "auto"
    distributed: bool | None = None
    overwrite: bool = False
    progress: Progress = SILENT

    def __post_init__(self) -> None:
        require_at_least(1, batch_size=self.batch_size)
        require_at_most(MOST_IN_A_BATCH, batch_size=self.batch_size)


def read_options(kind: type[Options], function: str, given: Mapping[str, Any]) -> Options:
    """Deal a function's keywords out among the groups that are the fields of `kind`. None is the default."""
    groups = {name: (group, [each.name for each in fields(group)]) for name, group in get_type_hints(kind).items()}
    known = dict.fromkeys(key for _, keys in groups.values() for key in keys)
    if strays := [key for key in given if key not in known]:
        raise TypeError(f"{function}() has no keyword '{strays[0]}'. It takes: {', '.join(known)}.")
    chosen = {key: value for key, value in given.items() if value is not None}
    return kind(
        **{name: group(**{key: chosen[key] for key in keys if key in chosen}) for name, (group, keys) in groups.items()}
    )
