"""The paper's pictures, from one audited model and the parameters that its rows store."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from tintproof.attacks import resolve_attacks
from tintproof.data.batches import stream_pixels
from tintproof.data.imageset import ImageSet
from tintproof.models.preprocessing import Preprocessing
from tintproof.paper.published import SCHEMES
from tintproof.paper.study import ADVERSARY
from tintproof.report.store import ROWS, load_report
from tintproof.stats.rows import CLEAN
from tintproof.tasks.base import title_of

_COLUMNS = 6
_SHOWN = (CLEAN, *SCHEMES, ADVERSARY, "random-pixel")
_INCHES = 1.5


class Picture(NamedTuple):
    title: str
    caption: str
    figure: Figure

    @property
    def file(self) -> str:
        return f"figures/{self.title.lower().replace(' ', '-')}.png"


class Shown(NamedTuple):
    pixels: Tensor
    answer: str
    right: bool


def pictures(run: Path, images: ImageSet, model: str, broken_number: int) -> Iterator[Picture]:
    """Images are taken in the audit's random order, so they are a fair sample of their kind."""
    replay = _Replay(run, images)
    sample = replay.shown(replay.ids[:_COLUMNS])
    if broken := replay.shown([each for each in replay.ids if replay.breaks(each)][:_COLUMNS]):
        first = [{"Test image": row[CLEAN], "After CCP": row["ccp-variable"]} for row in broken[:3]]
        yield Picture("Figure 1", f"{model} gets an image right, then wrong with its channels remixed", _grid(first))
    yield Picture("Figure 2", "Random test images, and each under the attacks", _grid(sample, answers=False))
    caption = "The red, green and blue levels of three of those images, from dark to bright"
    yield Picture("Figure 3", caption, _histograms(sample[:3]))
    if broken:
        schemes = [{name: row[name] for name in (CLEAN, *SCHEMES)} for row in broken]
        caption = f"Images that both schemes break, with the answers of {model}"
        yield Picture(f"Figure {broken_number}", caption, _grid(schemes))


class _Replay:
    """The first trial of a run."""

    def __init__(self, run: Path, images: ImageSet) -> None:
        self._report, self._images = load_report(run), images
        rows = pq.read_table(run / ROWS, filters=[("attack", "in", _SHOWN), ("trial", "==", 0)]).to_pylist()
        self._rows = {(row["attack"], row["image_id"]): row for row in rows}
        self._positions = {images.ids[at]: at for at in images.sample_order(self._report.provenance.settings.seed)}
        self.ids = [each for each in self._positions if all((attack, each) in self._rows for attack in _SHOWN)]

    def breaks(self, image_id: str) -> bool:
        return self._right(CLEAN, image_id) and not any(self._right(scheme, image_id) for scheme in SCHEMES)

    def shown(self, ids: Sequence[str]) -> list[dict[str, Shown]]:
        prepare = Preprocessing.model_validate(self._report.provenance.model.preprocessing).geometry()
        chosen = self._images.take([self._positions[each] for each in ids])
        pairs = zip(chosen.ids, stream_pixels(chosen, prepare, 0, 0), strict=True)
        return [{attack: self._under(attack, image_id, pixels) for attack in _SHOWN} for image_id, pixels in pairs]

    def _under(self, key: str, image_id: str, pixels: Tensor) -> Shown:
        row = self._rows[key, image_id]
        if key != CLEAN:
            settings = self._report.attacks[key].settings
            attack = resolve_attacks(key, scale=settings.get("scale"), bias=settings.get("bias"))[key]
            pixels = attack.render(pixels[None], torch.tensor([row["parameters"]]))[0]
        name = title_of(row["prediction"], self._report.provenance.model.classes)
        return Shown(pixels, f"{name:.18} {row['confidence']:.0%}", self._right(key, image_id))

    def _right(self, key: str, image_id: str) -> bool:
        return bool(self._rows[key, image_id]["prediction"] == self._rows[key, image_id]["label"])


def _grid(columns: list[dict[str, Shown]], answers: bool = True) -> Figure:
    figure, cells = _canvas(len(columns[0]), len(columns))
    for across, column in enumerate(columns):
        for down, (name, shown) in enumerate(column.items()):
            cell: Axes = cells[down, across]
            cell.imshow(shown.pixels.permute(1, 2, 0).numpy())
            cell.set_ylabel("" if across else name)
            if answers:
                color = "#11744a" if shown.right else "#c0362c"
                cell.set_xlabel(shown.answer, color=color, fontsize=8, parse_math=False)
    return figure


def _histograms(rows: list[dict[str, Shown]]) -> Figure:
    figure, cells = _canvas(len(rows), 2 * len(_SHOWN))
    for down, row in enumerate(rows):
        for across, (name, shown) in enumerate(row.items()):
            cells[down, 2 * across].imshow(shown.pixels.permute(1, 2, 0).numpy())
            cells[0, 2 * across].set_title(name)
            for plane, color in zip(shown.pixels.numpy(), ("#e0443a", "#2ba15c", "#3b7ddd"), strict=True):
                cells[down, 2 * across + 1].plot(np.histogram(plane, 32, (0, 256))[0], color=color, linewidth=1.2)
    return figure


def _canvas(rows: int, columns: int) -> tuple[Figure, np.ndarray]:
    figure = Figure((columns * _INCHES, rows * _INCHES * 1.1), dpi=110, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
