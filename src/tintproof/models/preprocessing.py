"""How a picture becomes a model's input. Resizing and normalizing are kept apart, so that attacks fit between."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from timm.data import create_transform
from torch import Tensor
from torch.nn import functional as F

from tintproof.color.spaces import to_uint8
from tintproof.errors import InputError, reason, require_extra, typed
from tintproof.models.detections import Window

MAX_SIDE = 4096
_SIDE_OF_A_SQUARE = 320
_YOLO_GRAY = 114 / 255

_PROBE_SIZE = (96, 64)
_CONVNEXT_SQUASHES_FROM = 384
_WIDEST_WHEN_RESCALED = 100


def _repeated(count: int) -> BeforeValidator:
    """Accept one number for all, and numbers as typed: `224`, `224x320`, `0.5,0.5,0.5`."""

    def spread(value: Any) -> Any:
        if isinstance(value, str):
            value = value.strip("()[] ").lower().replace("x", " ").replace(",", " ").split()
        values = list(value) if isinstance(value, Iterable) else [value]
        if len(values) not in (1, count):
            raise ValueError(f"give 1 number or {count}")
        return values * count if len(values) == 1 else values

    return BeforeValidator(spread)


_Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]

_Size = Annotated[tuple[_Side, _Side], _repeated(2)]

_Deviation = Annotated[float, Field(gt=0)]

_GEOMETRY = ("size", "resize", "crop_fraction", "crop_mode", "interpolation")


def read_size(given: object, option: str = "--size") -> tuple[int, int]:
    try:
        return TypeAdapter[tuple[int, int]](_Size).validate_python(given)
    except ValidationError as error:
        raise InputError(f"{option} takes 1 to {MAX_SIDE:,} pixels, as 224 or 224x320, not {typed(given)}.") from error


class Preprocessing(BaseModel):
    """Resize and crop to `size` (height, width). Then, after any attack: `(input_range * rgb - mean) / std`.

    Three values of `crop_mode` crop nothing, and keep an image's shape. `fit` scales it until its short side or its
    long one reaches those of `size`. `letterbox` scales it to lie within `size`, and after any attack pads it with
    zeros at the right and the bottom. `yolo` does so as Ultralytics does, with gray on all sides.

    With `channels="bgr"` the swap comes first, so `mean` and `std` are in the model's own order.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    size: _Size
    mean: Annotated[tuple[float, float, float], _repeated(3)]
    std: Annotated[tuple[_Deviation, _Deviation, _Deviation], _repeated(3)]
    crop_fraction: float = Field(1.0, gt=0.1, le=2)
    crop_mode: Literal["center", "squash", "border", "fit", "letterbox", "yolo"] = "center"
    interpolation: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"] = "bilinear"
    input_range: Annotated[Literal[1, 255], BeforeValidator(int)] = 1
    channels: Literal["rgb", "bgr"] = "rgb"
    # The config of a transformers image processor, which then does the resize and crop.
    processor: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _in_one_range(self) -> Self:
        if self.input_range == 1 and max(*self.mean, *(std / 10 for std in self.std)) > 1:
            raise ValueError("this mean and std are for pixels in 0..255, so add --input-range 255")
        if self.input_range == 255 and all(0 < value < 1 for value in self.std):
            raise ValueError("this std is for pixels in 0..1, so leave out --input-range 255")
        return self

    @classmethod
    def resolve(cls, model: str, carried: Mapping[str, Any], given: Mapping[str, Any] | Self | None) -> Self:
        """Lay what the user gave over what the model carries. Nothing essential is ever assumed."""
        given = dict(given or {})
        if (processor := carried.get("processor")) and not given.keys().isdisjoint(_GEOMETRY):
            carried = {**carried, **_geometry_of(processor), "processor": None}
        settings = {**carried, **given}
        if missing := [f"--{name}" for name in ("size", "mean", "std") if name not in settings]:
            raise InputError(
                f"{model} does not say how its images are prepared. Give {', '.join(missing)} as in training; "
                "from Python, load_model(model, preprocessing={'size': ..., 'mean': ..., 'std': ...})."
            )
        settings["size"] = read_size(settings["size"])
        if "resize" in settings:
            if "crop_fraction" in given:
                raise InputError("--resize and --crop-fraction say the same thing. Give one of them.")
            settings |= _resizing(settings["size"], settings.pop("resize"), given)
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise InputError(f"The preprocessing is not valid: {reason(error)}.") from error

    @property
    def keeps_shape(self) -> bool:
        return self.crop_mode in ("fit", "letterbox", "yolo")

    def of_one_size(self) -> "Preprocessing":
        """For work that needs whole batches: where shapes vary, a small square from the middle."""
        if not self.keeps_shape:
            return self
        side = min(*self.size, _SIDE_OF_A_SQUARE)
        return self.model_copy(
            update={"size": (side, side), "crop_mode": "center", "crop_fraction": 1, "processor": None}
        )

    def padded(self, inputs: Tensor) -> tuple[Tensor, Window]:
        """Normalized images within `size`, and where they lie in it."""
        height, width = inputs.shape[2:]
        if self.crop_mode not in ("letterbox", "yolo"):
            return inputs, Window(0, 0, width, height)
        top, left, fill = 0, 0, inputs.new_zeros(3)
        if self.crop_mode == "yolo":
            top, left = (self.size[0] - height) // 2, (self.size[1] - width) // 2
            fill = (_YOLO_GRAY * self.input_range - inputs.new_tensor(self.mean)) / inputs.new_tensor(self.std)
        margins, fill = (left, self.size[1] - width - left, top, self.size[0] - height - top), fill.view(3, 1, 1)
        return F.pad(inputs - fill, margins) + fill, Window(left, top, width, height)

    def geometry(self) -> Callable[[Image.Image], Tensor]:
        """The resize and crop, from an RGB picture to uint8 `(3, H, W)`."""
        if self.processor:
            return _processor_geometry(self.processor, self.keeps_shape)
        if self.keeps_shape:
            return self._scaled
        transform: Callable[[Image.Image], Tensor] = create_transform(
            (3, *self.size),
            interpolation=self.interpolation,
            mean=tuple(value / self.input_range for value in self.mean),
            crop_pct=self.crop_fraction,
            crop_mode=self.crop_mode,
            normalize=False,
        )
        if self.crop_fraction != 1:
            return transform

        def prepare(picture: Image.Image) -> Tensor:
            # For small images that have the size already, the transform's own overhead is most of the work.
            fits = picture.size[::-1] == self.size
            return _planar(picture) if fits else transform(picture)

        return prepare

    def placed(self, mask: NDArray[np.uint16], shape: Sequence[int]) -> Tensor:
        """A mask under its image's resize and crop, which gave it this `shape`. Where it has no pixels, it is -1."""
        settings = {**(_geometry_of(self.processor) if self.processor else {}), "processor": None}
        nearest = self.model_copy(update=settings | {"interpolation": "nearest"})
        # As the bytes of a picture, so that it goes through the very code that its image does.
        picture = Image.fromarray(np.dstack([mask % 256, mask // 256, np.full_like(mask, 255)]).astype(np.uint8))
        if nearest.keeps_shape or (nearest.crop_mode, nearest.crop_fraction) == ("squash", 1):
            planes = _planar(picture.resize((shape[1], shape[0]), Image.Resampling.NEAREST))
        else:
            planes = nearest.geometry()(picture)
        low, high, is_known = planes.int()
        # transformers' models of ADE20K and the like count from the mask's 1, and ignore its 0.
        first = int(bool(self.processor and self.processor.get("do_reduce_labels")))
        numbers: Tensor = low + 256 * high - first
        return numbers.where(is_known == 255, -1)

    def _scaled(self, picture: Image.Image) -> Tensor:
        sides = picture.size[::-1]
        pairs = (
            zip(sorted(self.size), sorted(sides), strict=True)
            if self.crop_mode == "fit"
            else zip(self.size, sides, strict=True)
        )
        scale = min(most / side for most, side in pairs)
        size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
        if self.crop_mode == "yolo":  # OpenCV's resize, which unlike Pillow's does not smooth what it shrinks.
            pixels = _planar(picture)
            return F.interpolate(pixels[None], size[::-1], mode="bilinear")[0]
        return _planar(picture.resize(size, Image.Resampling[self.interpolation.upper()]))

    def __str__(self) -> str:
        mean, std = (", ".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        crop = "" if self.keeps_shape else f" crop of {self.crop_fraction * 100:.4g}%"
        resize = f"{self.interpolation}, {self.crop_mode}{crop}"
        return (
            f"{self.size[0]}x{self.size[1]} ({self.processor['image_processor_type'] if self.processor else resize}), "
            f"{self.channels.upper()} in 0..{self.input_range}, mean ({mean}), std ({std})"
        )


def _resizing(size: tuple[int, int], resize: object, given: Mapping[str, Any]) -> dict[str, Any]:
    """As in torchvision's Resize, one number is the short side, and two are the height and the width."""
    height, width = read_size(resize, "--resize")
    if size[0] * width != size[1] * height:
        raise InputError(
            f"--resize {typed(resize)} must have the shape of --size {size[0]}x{size[1]}. Give both sides."
        )
    is_short_side = isinstance(resize, int) or str(resize).strip().isdecimal()
    return {
        # A hair less, so that dividing by it and rounding down gives the resize exactly.
        "crop_fraction": size[0] / height - 1e-9 * (size[0] != height),
        "crop_mode": given.get("crop_mode", "center" if is_short_side else "squash"),
    }


def carried_by_processor(processor: Any) -> dict[str, Any]:
    """Read its normalization off what it does to flat colors. Processors spell it in too many ways to parse."""
    black, white, red = (
        _processed(processor, Image.new("RGB", _PROBE_SIZE, color)) for color in ("black", "white", "red")
    )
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


def _geometry_of(config: Mapping[str, Any]) -> dict[str, Any]:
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


def _processor_geometry(config: Mapping[str, Any], may_vary: bool) -> Callable[[Image.Image], Tensor]:
    """Run the whole processor and undo its normalization, so the pixels are exactly the ones it would make."""
    processor = build_processor(config)
    carried = carried_by_processor(processor)
    mean, std = (_planes(carried[name]) for name in ("mean", "std"))

    def prepare(picture: Image.Image) -> Tensor:
        pixels = to_uint8((_processed(processor, picture) * std + mean) / carried["input_range"])
        if pixels.shape[1:] != carried["size"] and not may_vary:
            raise InputError("This model's processor gives images of varying size. Fix one with --size.")
        return pixels.flip(0) if carried["channels"] == "bgr" else pixels

    return prepare


def _processed(processor: Any, picture: Image.Image) -> Tensor:
    pixels: Tensor = processor(picture, return_tensors="pt")["pixel_values"][0].float()
    return pixels


def _planes(values: Sequence[float]) -> Tensor:
    return torch.tensor(values).view(3, 1, 1)


def _planar(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)
