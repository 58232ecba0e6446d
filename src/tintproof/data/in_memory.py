"""Images that a Python program already holds: arrays, or a torch Dataset."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tintproof.color.pictures import upright_rgb
from tintproof.color.spaces import is_in_unit_range
from tintproof.data.decoding import decode
from tintproof.data.imageset import Encoded, ImageSet, Indices, joined
from tintproof.data.tables import LABEL_TITLES, plain_title
from tintproof.errors import InputError, some
from tintproof.options import Layout

_ITEMS_READ_TWICE = 8


def list_in_memory(data: Any, layout: Layout, classes: Sequence[str] | None) -> ImageSet:
    """`data` is images, `(images, labels)`, or a Dataset of images, of pairs, or of dicts with `image` and `label`."""
    name = type(data).__name__
    items, labels = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    if not hasattr(items, "__getitem__") or not hasattr(items, "__len__") or isinstance(items, Mapping):
        raise InputError(f"The data must be a path, arrays, or a Dataset with a length, not a {name}.")
    if not len(items) or (labels is not None and len(labels) != len(items)):
        counted = "" if labels is None else f" and {len(labels):,} labels"
        raise InputError(f"The data has {len(items):,} images{counted}. Give at least one, and a label for each.")

    def picture(row: int) -> Image.Image:
        return _as_picture(_parts(items[row])[0], f"Item {row} of the {name}", layout.bit_depth)

    def read(rows: Indices) -> Iterator[Encoded]:
        return map(picture, rows.tolist())

    _require_steady(picture, len(items), name)
    images = ImageSet.of(f"a {name}", "in memory", None, [str(row) for row in range(len(items))], read)
    if not layout.labeled:
        return images
    names = _own_classes(items, layout.label_column) if classes is None else list(classes)
    labels = [
        _as_label(label, names) for label in (_own_labels(items, layout.label_column) if labels is None else labels)
    ]
    return images.with_numbered_labels(labels, names)


def _parts(item: Any, label_key: str | None = None) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        if (image := item.get("image", item.get("img"))) is None:
            raise InputError(f"The data's items have {some(item)}. Name the picture 'image' and its class 'label'.")
        return image, item.get(_label_key(item, label_key))
    return (item[0], item[1] if len(item) > 1 else None) if isinstance(item, tuple | list) else (item, None)


def _label_key(keys: Iterable[Any], wanted: str | None) -> Any:
    found = [key for key in keys if (key == wanted if wanted else plain_title(str(key)) in LABEL_TITLES)]
    if len(found) > 1 and "label" not in found:
        raise InputError(f"The data's items have several labels ({some(found)}). Choose one with label_column.")
    if wanted and not found:
        raise InputError(f"The data's items have no '{wanted}'. Give label_column one of {some(keys, 8)}.")
    return found[0] if len(found) == 1 else "label"


def _own_labels(items: Any, label_key: str | None) -> Sequence[Any]:
    """Read from the items themselves. A `targets` attribute goes stale when a subclass filters or relabels."""
    return [_parts(items[row], label_key)[1] for row in range(len(items))]


def _own_classes(items: Any, label_key: str | None) -> Sequence[str] | None:
    while hasattr(items, "indices") and hasattr(items, "dataset"):  # A Subset.
        items = items.dataset
    if getattr(items, "target_transform", None):
        return None
    features = getattr(items, "features", {}) if hasattr(items, "column_names") else {}
    feature = features.get(_label_key(features, label_key)) if features else None
    return getattr(items, "wnids", None) or getattr(items, "classes", None) or getattr(feature, "names", None)


def _as_label(label: Any, classes: Sequence[str] | None) -> int | str | None:
    if label is None or isinstance(label, str):
        return label
    values = np.asarray(label.cpu() if isinstance(label, Tensor) else label).ravel()
    if values.dtype.kind == "U" or not len(values):
        return joined(values) or None
    if len(values) > 1 and np.isin(values, (0, 1)).all() and len(values) == len(classes or values):
        return joined(classes[at] if classes else at for at in np.flatnonzero(values).tolist()) or None
    if len(values) != 1 or values.dtype.kind not in "biuf" or values[0] % 1:
        raise InputError(f"A label is a whole number, a name, a list of names, or a row of 0 and 1, not {label!r:.40}.")
    return int(values[0])


def _as_picture(image: Any, name: str, bit_depth: int | None) -> Image.Image:
    if isinstance(image, Image.Image):
        return upright_rgb(image, name, bit_depth)
    if isinstance(image, str | os.PathLike):
        return decode(Path(image), os.fspath(image), bit_depth)
    if not isinstance(image, Tensor | np.ndarray):
        raise InputError(f"{name} is a {type(image).__name__}. Give paths, PIL images, tensors or NumPy arrays.")
    pixels = (
        image.detach().cpu().movedim(0, -1 if image.ndim == 3 else 0).numpy() if isinstance(image, Tensor) else image
    )
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,)):
        raise InputError(f"{name} has shape {tuple(image.shape)}. Tensors must be (3, H, W), and arrays (H, W, 3).")
    if pixels.dtype != np.uint8:
        low, high = pixels.min(), pixels.max()
        if pixels.dtype.kind != "f" or not is_in_unit_range(torch.from_numpy(pixels.astype(np.float32))):
            raise InputError(
                f"{name} is {pixels.dtype} in {low:.3g}..{high:.3g}. Give uint8, or floats in 0..1. "
                "Leave Normalize out, and do not center: the model's preprocessing does that after the attack."
            )
        pixels = np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).convert("RGB")


def _require_steady(picture: Callable[[int], Image.Image], count: int, name: str) -> None:
    rows = np.linspace(0, count - 1, _ITEMS_READ_TWICE, dtype=int).tolist()
    if any(picture(row).tobytes() != picture(row).tobytes() for row in rows * 2):
        raise InputError(f"The {name} gives other pixels each time it is read. Take its random transforms out.")
