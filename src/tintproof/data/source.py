"""Data that has been recognized, but of which no split is listed yet."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import TypeVar

from tintproof.data.imageset import ImageSet
from tintproof.errors import InputError, some

# In order of preference.
TRAINING_SPLITS = ("train", "training")
EVALUATION_SPLITS = ("validation", "val", "valid", "test", "testing")
SPLITS = TRAINING_SPLITS + EVALUATION_SPLITS

File = TypeVar("File", bound=PurePath)


@dataclass(frozen=True)
class Source:
    """`list_split` takes one of `splits`, or None where there are none."""

    name: str
    splits: Collection[str]
    list_split: Callable[[str | None], ImageSet]

    def images(self, split: str | None, prefer: tuple[str, ...]) -> ImageSet:
        """Without `split`, take the only one, or else the first of `prefer`."""
        if not self.splits:
            if split:
                raise InputError(f"{self.name} has no split '{split}'. Leave out --split to use all of it.")
            return self.list_split(None)
        chosen = split or (next(iter(self.splits)) if len(self.splits) == 1 else self.first_of(prefer))
        if chosen not in self.splits:
            problem = f"has no split '{split}'" if split else "has several splits"
            raise InputError(f"{self.name} {problem}. Pass --split with one of {some(sorted(self.splits), 10)}.")
        return self.list_split(chosen)

    def first_of(self, names: Iterable[str]) -> str | None:
        return next((split for name in names for split in self.splits if split.lower() == name), None)


def shards_by_split(source: object, files: Iterable[File]) -> dict[str, list[File]]:
    """Group files named like `test-00000-of-00002.parquet`, `imagenet-val-0001.tar` or `test/0000.tar`."""
    splits = defaultdict(list)
    for file in files:
        name = _stem(file)
        last_word = re.split("[-_.]", name)[-1]
        in_split_folder = file.parent.name.lower() in SPLITS or not name
        splits[file.parent.name if in_split_folder else last_word if last_word in SPLITS else name].append(file)
    for shards in splits.values():
        if len(folders := sorted({shard.parent for shard in shards})) > 1:
            raise InputError(f"{source} holds several data sets ({some(folders)}). Give one of those folders.")
        if shards[0].parent.name.lower() not in SPLITS and len(stems := sorted({*map(_stem, shards)})) > 1:
            raise InputError(f"{source} holds several data sets ({some(stems)}). Keep one in each folder.")
    return dict(splits)


def _stem(shard: PurePath) -> str:
    return re.sub(r"([-_]?\d+(-of-\d+[^.]*)?)?(\.tar)?\.\w+$", "", shard.name)
