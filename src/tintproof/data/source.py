"""Data that has been recognized, and its splits: what names such as `train`, `dev` or `val2017` say about their use."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Literal, TypeVar

from tintproof.data.imageset import ImageSet
from tintproof.errors import InputError, some
from tintproof.tasks.base import LabelKind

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


def _qualifier_of(name: str) -> str:
    """What a name says besides its role: `seg` for `seg_train`, and nothing for `train_images`."""
    return " ".join(word for word in _words(name) if word not in _ROLES and word not in _FILLERS)


def main_splits(names: Iterable[str]) -> list[str]:
    """The names that make up the data's own division, which `corrupted_val` beside `val` is no part of."""
    families = defaultdict(list)
    for name in names:
        if role_of(name):
            families[_qualifier_of(name)].append(name)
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
    is_split_folder = role_of(folder) and not (_qualifier_of(folder) and stem not in ("data", "part", "shard"))
    return folder if is_split_folder or not stem else stem


def _name_of_the_set(splits: Collection[str]) -> str:
    """The `colors-` of `colors-train` and `colors-val`. A lone `corrupted_val` keeps its whole name."""
    separators = "-._" if len(splits) > 1 else "-."
    prefixes = {re.sub(f"[^{separators}]*$", "", split) for split in splits}
    prefix = prefixes.pop() if len(prefixes) == 1 else ""
    is_name = _qualifier_of(prefix) and all(split.removeprefix(prefix).lower() in _ROLES for split in splits)
    return prefix if is_name else ""


def _words(name: str) -> list[str]:
    """Parted by separators, by digits and by a capital after a small letter."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


@dataclass(frozen=True)
class Source:
    """`list_split` takes one of `splits`, or None where there are none."""

    name: str
    splits: Collection[str]
    list_split: Callable[[str | None], ImageSet]
    with_masks: "Source | None" = None  # The same data as a segmenter needs it, if this is not.

    def images(self, split: str | None, prefer: Iterable[Role] = ()) -> ImageSet:
        """Without `split`, take the only one, or else the one for the first role in `prefer`."""
        if not self.splits:
            if split:
                raise InputError(f"{self.name} has no split '{split}'. Leave out --split to use all of it.")
            return self.list_split(None)
        if split:
            chosen = self._called(split)
        else:
            chosen = next(iter(self.splits)) if len(self.splits) == 1 else self.split_for(prefer)
        if chosen is None:
            problem = f"has no split '{split}'" if split else "has several splits"
            raise InputError(f"{self.name} {problem}. Pass --split with one of {some(sorted(self.splits), 10)}.")
        return self.list_split(chosen)

    def split_for(self, roles: Iterable[Role]) -> str | None:
        for role in roles:
            names = sorted(name for name in main_splits(self.splits) if role_of(name) == role)
            if len(names) > 1:
                raise InputError(f"{self.name} has several {role} splits ({some(names)}). Choose one with --split.")
            if names:
                return names[0]
        return None

    def changed(self, change: Callable[[ImageSet], ImageSet]) -> "Source":
        with_masks = self.with_masks and self.with_masks.changed(change)
        return replace(self, list_split=lambda split: change(self.list_split(split)), with_masks=with_masks)

    def labeled_with(self, kind: LabelKind) -> "Source":
        return self.with_masks if kind == "masks" and self.with_masks else self

    def _called(self, wanted: str) -> str | None:
        """`val` also finds `Validation` or `seg_val`, if that is the only one."""
        if wanted in self.splits:
            return wanted
        role = role_of(wanted)
        return self.split_for([role]) if role and not _qualifier_of(wanted) else None
