"""The user's say in how data is read."""

from dataclasses import asdict, dataclass
from typing import Literal, get_args

from tintproof.color.pictures import BIT_DEPTHS
from tintproof.errors import InputError

Format = Literal["class-folders", "split-folders", "table", "parquet", "webdataset"]


@dataclass(frozen=True)
class Layout:
    """Whatever is None is worked out from the data, as long as only one reading is possible."""

    labeled: bool = True
    format: Format | None = None
    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    bit_depth: int | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *get_args(Format)):
            raise InputError(f"There is no format '{self.format}'. Choose from: {', '.join(get_args(Format))}.")
        if self.bit_depth not in (None, *BIT_DEPTHS):
            raise InputError(f"--bit-depth is between 8 and 16, not {self.bit_depth}.")

    def allows(self, *formats: Format) -> bool:
        return self.format is None or self.format in formats

    @property
    def arguments(self) -> list[str]:
        """As they are typed on the command line."""
        given = {name: value for name, value in asdict(self).items() if value and name != "labeled"}
        named = [part for name, value in given.items() for part in (f"--{name.replace('_', '-')}", str(value))]
        return named if self.labeled else [*named, "--no-labels"]

    @property
    def named_columns(self) -> list[str]:
        """The options that were given and that only a table can honor."""
        kinds = ("image", "label", "split", "group")
        return [f"--{kind}-column" for kind in kinds if getattr(self, f"{kind}_column")]
