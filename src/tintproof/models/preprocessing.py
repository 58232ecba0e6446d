"""How a picture becomes a model's input."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from PIL import Image
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from timm.data import create_transform
from torch import Tensor

from tintproof.errors import InputError, reason

MAX_SIDE = 8192


def _repeated(count: int) -> BeforeValidator:
    """Accept one number for all, and numbers as typed: `224`, `224x320`, `0.5,0.5,0.5`."""

    def spread(value: Any) -> Any:
        if isinstance(value, str):
            value = value.strip("()[] ").lower().replace("x", " ").replace(",", " ").split()
        values = [value] if isinstance(value, int | float) else list(value)
        if len(values) not in (1, count):
            raise ValueError(f"give 1 number or {count}")
        return values * count if len(values) == 1 else values

    return BeforeValidator(spread)


_Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
_Deviation = Annotated[float, Field(gt=0)]


class Preprocessing(BaseModel):
    """Resize and crop to `size` (height, width), then, after any attack, `(rgb - mean) / std` on 0..1."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    size: Annotated[tuple[_Side, _Side], _repeated(2)]
    mean: Annotated[tuple[float, float, float], _repeated(3)]
    std: Annotated[tuple[_Deviation, _Deviation, _Deviation], _repeated(3)]
    crop_fraction: float = Field(1.0, gt=0.1, le=2)
    crop_mode: Literal["center", "squash", "border"] = "center"
    interpolation: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"] = "bilinear"

    @classmethod
    def resolve(cls, model: str, carried: Mapping[str, Any], given: Mapping[str, Any] | Self | None) -> Self:
        """Lay what the user gave over what the model carries. Nothing essential is ever assumed."""
        settings = {**carried, **dict(given or {})}
        if missing := [f"--{name}" for name in ("size", "mean", "std") if name not in settings]:
            raise InputError(
                f"{model} does not say how its images are prepared. Give {', '.join(missing)} as in training; "
                "from Python, load_model(model, preprocessing={'size': ..., 'mean': ..., 'std': ...})."
            )
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise InputError(f"The preprocessing is not valid: {reason(error)}.") from error

    def geometry(self) -> Callable[[Image.Image], Tensor]:
        """The resize and crop, from an RGB picture to uint8 `(3, H, W)`."""
        transform: Callable[[Image.Image], Tensor] = create_transform(
            (3, *self.size),
            interpolation=self.interpolation,
            mean=self.mean,
            crop_pct=self.crop_fraction,
            crop_mode=self.crop_mode,
            normalize=False,
        )
        return transform

    def __str__(self) -> str:
        mean, std = (", ".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        return (
            f"{self.size[0]}x{self.size[1]} ({self.interpolation}, {self.crop_mode} crop of "
            f"{self.crop_fraction * 100:g}%), mean ({mean}), std ({std})"
        )


def carried_by_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a timm `pretrained_cfg`, without the ImageNet defaults that timm would fill in."""
    names = {
        "input_size": "size",
        "mean": "mean",
        "std": "std",
        "crop_pct": "crop_fraction",
        "crop_mode": "crop_mode",
        "interpolation": "interpolation",
    }
    carried = {ours: config[theirs] for theirs, ours in names.items() if config.get(theirs)}
    if "size" in carried:
        carried["size"] = carried["size"][-2:]
    return carried
