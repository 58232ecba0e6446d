"""The paper's pictures, from one audited model and its rows, and a chart of what each attack costs."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from tintproof.attacks import resolve_attacks
from tintproof.data.batches import stream_pixels
from tintproof.data.imageset import ImageSet
from tintproof.models.preprocessing import Preprocessing
from tintproof.paper.study import ADVERSARY, SCHEMES
from tintproof.paper.tables import strength
from tintproof.report.store import ROWS, Report, load_report
from tintproof.stats.rows import CLEAN
from tintproof.tasks.base import title_of

_COLUMNS = 6
_SHOWN = (CLEAN, *SCHEMES, ADVERSARY, "random-pixel")
_INCHES = 1.5

# Okabe and Ito's colors, with shapes for print.
_STYLES = (("#0072b2", "o"), ("#d55e00", "s"), ("#009e73", "^"), ("#cc79a7", "D"))
_ROW_FILL = 0.7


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


def loss_chart(reports: dict[str, Report]) -> Picture:
    """`reports` are those of the undefended models, by title."""
    losses = {
        title: {
            f"{result.name} {strength(result)}".strip(): (result.relative_drop, *result.relative_drop_ci95)
            for result in report.attacks.values()
            if result.relative_drop is not None and result.relative_drop_ci95
        }
        for title, report in reports.items()
    }
    attacks = list(dict.fromkeys(attack for each in losses.values() for attack in each))
    figure = Figure((8.5, 1.2 + len(attacks) * (0.22 + 0.06 * len(reports))), dpi=110, layout="constrained")
    axes = figure.subplots()
    for number, ((title, each), (color, marker)) in enumerate(zip(losses.items(), _STYLES, strict=False)):
        offset = ((number + 0.5) / len(losses) - 0.5) * _ROW_FILL
        rows = [attacks.index(attack) + offset for attack in each]
        values, lows, highs = ([loss[part] for loss in each.values()] for part in range(3))
        axes.hlines(rows, lows, highs, color=color, linewidth=1.2)
        axes.plot(values, rows, marker, color=color, markersize=4.5, label=title)
    for row in range(0, len(attacks), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f1f3f6", linewidth=0, zorder=0)
    axes.set_yticks(range(len(attacks)), attacks)
    axes.set(xlabel="Share of clean accuracy lost", ylim=(len(attacks) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", color="#dfe3e9")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_STYLES), frameon=False)
    return Picture("Losses", "What each attack costs the models that have no defense, with 95% intervals", figure)
