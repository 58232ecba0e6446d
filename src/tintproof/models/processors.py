"""A transformers image processor, split into its resize and its normalization so that attacks fit between."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tintproof.errors import InputError, require_extra

_PROBE_SIZE = (96, 64)
_CONVNEXT_SQUASHES_FROM = 384
_WIDEST_WHEN_RESCALED = 100


def carried_by_processor(processor: Any) -> dict[str, Any]:
    """Read its normalization off what it does to flat colors. Processors spell it in too many ways to parse."""
    black, white, red = (_run(processor, Image.new("RGB", _PROBE_SIZE, color)) for color in ("black", "white", "red"))
    # A padded image lies at the top left.
    place = (0, 0) if getattr(processor, "pad_size", None) else (black.shape[1] // 2, black.shape[2] // 2)
    low, high = (pixels[:, *place].double() for pixels in (black, white))
    input_range = 255 if (high - low).min() > _WIDEST_WHEN_RESCALED else 1
    std = input_range / (high - low)
    return {
        "size": black.shape[1:],
        "mean": (-low * std).round(decimals=6).add(0).tolist(),
        "std": std.round(decimals=6).tolist(),
        "input_range": input_range,
        "channels": "rgb" if (red - black).mean((1, 2)).argmax() == 0 else "bgr",
        "processor": json.loads(processor.to_json_string()) | {"image_processor_type": type(processor).__name__},
    }


def geometry_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A processor's resize and crop in our own settings, so that the user can change one and keep the others."""
    size, crop = config.get("size") or {}, config.get("crop_size") if config.get("do_center_crop") else None
    side = size.get("shortest_edge") or size.get("height")
    fraction = crop["height"] / side if crop and side else config.get("crop_pct") or 1.0
    squashes = "height" in size
    if config.get("pad_size"):
        return {"crop_mode": "letterbox"}
    if size.get("longest_edge") or size.get("max_height"):
        return {"crop_mode": "fit"}
    if "ConvNext" in config["image_processor_type"] and (side or 0) >= _CONVNEXT_SQUASHES_FROM:
        fraction, squashes = 1.0, True
    return {
        "interpolation": Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)).name.lower(),
        "crop_mode": "squash" if squashes else "center",
        "crop_fraction": fraction - 1e-9 if crop and fraction != 1 else fraction,
    }


def build_processor(config: Mapping[str, Any]) -> Any:
    require_extra("transformers", "This model's preprocessing", "transformers")
    import transformers

    kind: Any = getattr(transformers, str(config.get("image_processor_type")), None)
    if transformers.BaseImageProcessor not in getattr(kind, "__mro__", ()):
        raise InputError(f"transformers has no image processor {config.get('image_processor_type')}. Upgrade it.")
    return kind.from_dict(dict(config))


def processor_geometry(config: Mapping[str, Any], may_vary: bool) -> Callable[[Image.Image], Tensor]:
    """Run the whole processor and undo its normalization, so the pixels are exactly the ones it would make."""
    processor = build_processor(config)
    carried = carried_by_processor(processor)
    mean, std = (_planes(carried[name]) for name in ("mean", "std"))

    def prepare(picture: Image.Image) -> Tensor:
        pixels = (
            ((_run(processor, picture) * std + mean) * (255 / carried["input_range"]))
            .round()
            .clamp(0, 255)
            .to(torch.uint8)
        )
        if pixels.shape[1:] != carried["size"] and not may_vary:
            raise InputError("This model's processor gives images of varying size. Fix one with --size.")
        return pixels.flip(0) if carried["channels"] == "bgr" else pixels

    return prepare


def _run(processor: Any, picture: Image.Image) -> Tensor:
    pixels: Tensor = processor(picture, return_tensors="pt")["pixel_values"][0].float()
    return pixels


def _planes(values: Sequence[float]) -> Tensor:
    return torch.tensor(values).view(3, 1, 1)
