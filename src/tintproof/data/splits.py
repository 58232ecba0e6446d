"""What the name of a split says about its use: `train`, `dev`, `seg_test`, `val2017`, `corrupted_val`."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import PurePath
from typing import Literal, TypeVar

from tintproof.errors import InputError, some

Role = Literal["training", "validation", "test"]
File = TypeVar("File", bound=PurePath)

# In order of preference.
FOR_TRAINING: tuple[Role, ...] = ("training",)
FOR_EVALUATION: tuple[Role, ...] = ("validation", "test")

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("train", "training", "trn"), "training"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "tst", "holdout"), "test"),
}
# "partial" is how the hub marks a split that it has converted only the start of.
_FILLERS = {"image", "images", "img", "imgs", "data", "dataset", "set", "split", "files", "labels", "partial"}


def role_of(name: str) -> Role | None:
    roles = [_ROLES[word] for word in _words(name) if word in _ROLES]
    return roles[0] if len(roles) == 1 else None


def qualifier_of(name: str) -> str:
    """What a name says besides its role: `seg` for `seg_train`, and nothing for `train_images`."""
    return " ".join(word for word in _words(name) if word not in _ROLES and word not in _FILLERS)


def main_splits(names: Iterable[str]) -> list[str]:
    """The names that make up the data's own division, which `corrupted_val` beside `val` is no part of."""
    families = defaultdict(list)
    for name in names:
        if role_of(name):
            families[qualifier_of(name)].append(name)
    if "" in families:
        return families[""]
    divisions = [family for family in families.values() if len({*map(role_of, family)}) > 1]
    return divisions[0] if len(divisions) == 1 else []


def are_splits(folders: Collection[str]) -> bool:
    """`train` is also a vehicle and `test_tube` a thing, so among other folders one such name proves nothing."""
    main, roles = main_splits(folders), {*map(role_of, folders)}
    return len(main) > 1 or (None not in roles and (bool(main) or len(roles) > 1))


def shards_by_split(source: object, files: Iterable[File]) -> dict[str, list[File]]:
    """Group files named like `test-00000-of-00002.parquet`, `imagenet-val-0001.tar` or `test/0000.tar`."""
    names = {file: _split_of(file) for file in files}
    prefix = _name_of_the_set(set(names.values()))
    splits = defaultdict(list)
    for file, name in names.items():
        splits[name.removeprefix(prefix)].append(file)
    for shards in splits.values():
        if len(folders := sorted({shard.parent for shard in shards})) > 1:
            raise InputError(f"{source} holds several data sets ({some(folders)}). Give one of those folders.")
    return dict(splits)


def _split_of(shard: PurePath) -> str:
    stem = re.sub(r"([-_]?\d+(-of-\d+[^.]*)?)?(\.tar)?\.\w+$", "", shard.name)
    folder = shard.parent.name
    is_split_folder = role_of(folder) and not (qualifier_of(folder) and stem not in ("data", "part", "shard"))
    return folder if is_split_folder or not stem else stem


def _name_of_the_set(splits: Collection[str]) -> str:
    """The `colors-` of `colors-train` and `colors-val`. A lone `corrupted_val` keeps its whole name."""
    separators = "-._" if len(splits) > 1 else "-."
    prefixes = {re.sub(f"[^{separators}]*$", "", split) for split in splits}
    prefix = prefixes.pop() if len(prefixes) == 1 else ""
    is_name = qualifier_of(prefix) and all(split.removeprefix(prefix).lower() in _ROLES for split in splits)
    return prefix if is_name else ""


def _words(name: str) -> list[str]:
    """Parted by separators, by digits and by a capital after a small letter."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
