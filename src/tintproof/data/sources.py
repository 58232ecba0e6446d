"""Works out what a DATA path holds, and which split of it to use."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from tintproof.data.decoding import IMAGE_SUFFIXES
from tintproof.data.folders import is_hidden, list_folder, list_single_image
from tintproof.data.imageset import ImageSet
from tintproof.data.parquet import holds_images, list_parquet
from tintproof.errors import InputError, some
from tintproof.runtime.files import PathLike

# In order of preference.
TRAINING_SPLITS = ("train", "training")
EVALUATION_SPLITS = ("validation", "val", "valid", "test", "testing")
_SPLITS = TRAINING_SPLITS + EVALUATION_SPLITS

Data = PathLike | ImageSet


def load_data(
    data: Data, split: str | None = None, *, labeled: bool = True, prefer: tuple[str, ...] = EVALUATION_SPLITS
) -> ImageSet:
    """List the images at a path. Without `split`, take the only one, or else the first of `prefer`."""
    if isinstance(data, ImageSet):
        return data if labeled else data.without_labels()
    if not isinstance(data, str | Path) and not hasattr(data, "__fspath__"):
        raise InputError(f"The data must be a path or come from load_data, not a {type(data).__name__}.")
    path = Path(data)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder of images or of parquet files.")
    if shards := _parquet_splits(path):
        split = _choose(path, shards, split, prefer)
        return list_parquet(path, shards[split], split, labeled)
    if path.is_file():
        if path.suffix.lower() not in IMAGE_SUFFIXES:
            raise InputError(f"{path} is neither an image nor parquet. Give one of those, or a folder.")
        return list_single_image(path)
    if splits := _folder_splits(path):
        split = _choose(path, splits, split, prefer)
    elif split and not (path / split).is_dir():
        raise InputError(f"{path} has no folder '{split}'. Leave out --split to use all of it.")
    return list_folder(path, split, labeled)


def find_split(data: Data, among: tuple[str, ...]) -> str | None:
    """The first of these splits that the data has."""
    if isinstance(data, ImageSet):
        return None
    return _first(_parquet_splits(Path(data)) or _folder_splits(Path(data)), among)


def _choose(path: Path, splits: Collection[str], asked: str | None, prefer: tuple[str, ...]) -> str:
    chosen = asked or (next(iter(splits)) if len(splits) == 1 else _first(splits, prefer))
    if chosen is None or chosen not in splits:
        problem = f"has no split '{asked}'" if asked else "has several splits"
        raise InputError(f"{path} {problem}. Pass --split with one of {some(sorted(splits), 10)}.")
    return chosen


def _first(splits: Collection[str], among: tuple[str, ...]) -> str | None:
    return next((split for wanted in among for split in splits if split.lower() == wanted), None)


def _folder_splits(path: Path) -> list[str]:
    """The subfolders, if they are splits and not classes."""
    names = [entry.name for entry in path.glob("*/") if not is_hidden(entry.name)]
    splits = [name for name in names if name.lower() in _SPLITS]
    # "train" is also a class: a vehicle. Alone among other folders, a split's name proves nothing.
    return names if len(splits) > 1 or splits == names else []


def _parquet_splits(path: Path) -> dict[str, list[Path]]:
    """Group `test-00000-of-00002.parquet` or `test/0000.parquet`, at most two folders down, by split."""
    if path.is_file():
        files = [path] if path.suffix == ".parquet" else []
    else:
        depths = (sorted(path.glob("[!.]*/" * depth + "[!.]*.parquet")) for depth in range(3))
        # Tables without images, such as a run's rows, may lie among image files.
        files = next(filter(None, (list(filter(holds_images, found)) for found in depths)), [])
    splits = defaultdict(list)
    for file in files:
        in_split_folder = file.parent.name.lower() in _SPLITS
        name = re.sub(r"[-_]?\d+(-of-\d+.*)?$", "", file.stem)
        splits[file.parent.name if in_split_folder or not name else name].append(file)
    for shards in splits.values():
        if len(folders := sorted({shard.parent for shard in shards})) > 1:
            raise InputError(f"{path} holds several data sets ({some(folders)}). Give one of those folders.")
    return splits
