"""What an audit keeps of the pixels, besides its rows: histograms, thumbnails, and the image that leads the report."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field
from torch import Tensor

from tintproof.color.spaces import from_hsv
from tintproof.report.schema import Example, Histogram, SingleImage, View
from tintproof.report.scoring import Observations
from tintproof.report.store import Report
from tintproof.report.verdict import worst_condition
from tintproof.runtime.randomness import Draws
from tintproof.stats.figures import Condition, Finding, conditions_in
from tintproof.stats.intervals import Indices
from tintproof.stats.limits import departures
from tintproof.stats.rows import Rows
from tintproof.tasks import Answers, Task
from tintproof.tasks.base import Outline, Overlay, title_of

Levels = list[list[int]]  # For each channel, how many values fall in each range of levels.

_EXAMPLES = 4
_BITS_DROPPED = 3
_BINS = 256 >> _BITS_DROPPED
_HISTOGRAM_SIDE = 16
_THUMBNAIL_SIDE, LARGE_SIDE = 160, 360
_GOLDEN_RATIO, _OPACITY = 0.618, 0.3  # Steps of that ratio keep the hues of any number of classes apart.
_MOST_NAMED = 6  # More names than these would hide the picture.

_NOT_SHOWN = ("tint", "leak")  # Too faint to see in a thumbnail.


class Predicted(NamedTuple):
    """A batch's pixels, clean or attacked, and what the model said of them."""

    pixels: Tensor
    predictions: Answers
    confidences: NDArray[np.float32]
    margins: NDArray[np.float32]
    targets: Tensor
    outputs: Tensor

    def at(self, rows: Indices) -> "Predicted":
        if len(rows) == len(self.pixels):
            return self
        return Predicted._make(column[rows] for column in self)

    def view(
        self, row: int, beside: "Predicted", task: Task, titles: Sequence[str], side: int = _THUMBNAIL_SIDE
    ) -> View:
        """Boxes that are not in the answer of `beside` stand out."""
        answer, pixels = self.predictions[row], self.pixels[row].cpu()
        if overlay := task.overlay(self.outputs[row], self.targets[row]):
            pixels, side = _with_overlay(pixels, overlay), LARGE_SIDE
        return View(
            prediction=task.in_words(answer, self.targets[row].cpu().numpy(), titles),
            confidence=float(self.confidences[row]),
            jpeg_base64=thumbnail_jpeg(pixels, task.outlines(answer, beside.predictions[row]), titles, side),
        )


class Tally(BaseModel):
    """Tallies add up to the same in any order. So the examples are those with the lowest random keys."""

    counts: Counter[str] = Field(default_factory=Counter)
    before: dict[str, Levels] = Field(default_factory=dict)
    after: dict[str, dict[int, Levels]] = Field(default_factory=dict)
    examples: dict[str, dict[int, Example]] = Field(default_factory=dict)
    changing: set[str] = Field(default_factory=set)  # The attacks that changed some pixel.

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.changing |= other.changing
        for key, levels in other.before.items():
            self.count_before(key, levels)
            for strength, after in other.after[key].items():
                self.count_after(key, strength, after)
        for key, examples in other.examples.items():
            self.examples[key] = dict(sorted((self.examples.get(key, {}) | examples).items())[:_EXAMPLES])

    def count_before(self, key: str, levels: Levels) -> None:
        self.before[key] = np.add(self.before.get(key, 0), levels).tolist()

    def count_after(self, key: str, strength: int, levels: Levels) -> None:
        strengths = self.after.setdefault(key, {})
        strengths[strength] = np.add(strengths.get(strength, 0), levels).tolist()

    def observations(self, findings: list[Finding], singles: list[SingleImage]) -> Observations:
        return Observations(
            findings=findings,
            gray_images=self.counts["gray images"],
            examples={key: [each for _, each in sorted(self.examples.get(key, {}).items())] for key in self.before},
            changing=self.changing,
            single_images=singles,
            histograms_before={key: _as_histogram(levels) for key, levels in self.before.items()},
            histograms_after={
                key: {strength: _as_histogram(levels) for strength, levels in strengths.items()}
                for key, strengths in self.after.items()
            },
        )


class ExampleSampler:
    """A seeded sample of the images that one attack broke, each at the mildest shift that broke it."""

    def __init__(self, seed: int, attack: str, task: Task, class_titles: Sequence[str]) -> None:
        self._seed, self._purpose, self._about = seed, f"gallery/{attack}", (task, class_titles)
        self.kept: dict[int, Example] = {}

    def offer(
        self, ids: Sequence[str], trials: Indices, distances: NDArray[np.float32], clean: Predicted, attacked: Predicted
    ) -> None:
        """`distances` is NaN for the images that did not break."""
        broken = np.flatnonzero(~np.isnan(distances)).tolist()
        keys = Draws.keyed(self._seed, self._purpose, 0, [ids[row] for row in broken]).keys().tolist()
        for key, row in sorted(zip(keys, broken, strict=True))[:_EXAMPLES]:
            distance = float(distances[row])
            if key in self.kept and self.kept[key].delta_e <= distance:
                continue
            if len(self.kept) < _EXAMPLES or key <= max(self.kept):
                views = {
                    "original": clean.view(row, attacked, *self._about),
                    "attacked": attacked.view(row, clean, *self._about),
                }
                self.kept[key] = Example(image_id=ids[row], trial=int(trials[row]), delta_e=distance, **views)
            if len(self.kept) > _EXAMPLES:
                del self.kept[max(self.kept)]


def count_levels(pixels: Tensor) -> Levels:
    """Over a grid of about 16x16 pixels in each image."""
    down, across = (max(1, side // _HISTOGRAM_SIDE) for side in pixels.shape[-2:])
    planes = (pixels[..., ::down, ::across].cpu() >> _BITS_DROPPED).transpose(0, 1).flatten(1)
    return torch.stack([plane.bincount(minlength=_BINS) for plane in planes]).tolist()


def _as_histogram(counts: Levels) -> Histogram:
    red, green, blue = (np.divide(counts, sum(counts[0]))).round(5).tolist()
    return Histogram(red=red, green=green, blue=blue)


def thumbnail_jpeg(
    pixels: Tensor, outlines: Sequence[Outline] | None = None, titles: Sequence[str] = (), side: int = _THUMBNAIL_SIDE
) -> str:
    """uint8 `(3, H, W)` as a JPEG in base64."""
    picture = Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())
    picture.thumbnail((side, side) if outlines is None else (LARGE_SIDE, LARGE_SIDE))
    _draw(picture, outlines or (), titles)
    # No chroma subsampling: color is what the reader came to see.
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return base64.b64encode(jpeg.getvalue()).decode()


def _with_overlay(pixels: Tensor, overlay: Overlay) -> Tensor:
    """Each class in a tint of its own, and yellow stripes over what changed."""
    hues = torch.from_numpy(overlay.classes)[None] * _GOLDEN_RATIO % 1
    tinted = pixels.float().lerp(255 * from_hsv(hues, torch.ones_like(hues), torch.ones_like(hues)), _OPACITY)
    height, width = overlay.changed.shape
    period = max(4, round(max(height, width) / 20))
    is_striped = overlay.changed & (np.add.outer(np.arange(height), np.arange(width)) % period < period / 3)
    tinted[:, torch.from_numpy(is_striped)] = torch.tensor([[255.0], [255.0], [0.0]])
    return tinted.round().byte()


def _draw(picture: Image.Image, outlines: Sequence[Outline], titles: Sequence[str]) -> None:
    """What changed is bold, on top, and named first."""
    pen, changed = ImageDraw.Draw(picture), [each for each in outlines if each.is_changed]
    named = outlines if len(outlines) <= _MOST_NAMED else changed[:_MOST_NAMED]
    for outline in sorted(outlines, key=lambda each: each.is_changed):
        color, width = ("yellow", 3) if outline.is_changed else ("cyan", 1)
        left, top, right, bottom = (share * side for share, side in zip(outline.box, picture.size * 2, strict=True))
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=color, width=width)
        if outline in named:
            corner, name = (max(0, left) + 4, max(0, top) + 2), title_of(outline.label, titles)
            pen.text(corner, name, color, font_size=14, stroke_width=2, stroke_fill="black")


def showcase_of(report: Report, rows: Rows) -> tuple[str, list[tuple[str, int]]]:
    """An image's id, and the passes to show it in: the worst condition, and then each setting's two ends."""
    worst = worst_condition(report.within("field") or report.decisive or report.attacks)
    assert worst is not None
    by_setting: dict[str, list[tuple[float, Condition]]] = {}
    for condition in conditions_in(report.within("camera")):
        if len(settings := departures(condition)) == 1:
            ((setting, (strength, _)),) = settings.items()
            by_setting.setdefault(setting, []).append((strength, condition))
    ends = [
        end(strengths, key=lambda each: each[0])[1]
        for setting, strengths in by_setting.items()
        if setting not in _NOT_SHOWN
        for end in (min, max)
    ]
    strip = dict.fromkeys((each.key, each.number) for each in ends)
    return _typical_image(report, rows, worst), [(worst.key, worst.number), *strip]


def _typical_image(report: Report, rows: Rows, worst: Condition) -> str:
    """One that tells the same story as the verdict: it stays right, or it goes wrong in the commonest way."""
    outcomes = rows.outcomes(worst.key)
    outcomes = outcomes.take(
        np.flatnonzero(outcomes.trials == (worst.number if worst.level else outcomes.trials.min()))
    )
    fits = outcomes.right_when_clean & (outcomes.right == (report.verdict.outcome == "holds"))
    is_commonest = np.zeros_like(fits)
    if confusion := report.attacks[worst.key].confusion:
        titles, pairs = report.provenance.model.classes, zip(outcomes.clean, outcomes.attacked, strict=True)
        wanted = confusion.before, confusion.after
        is_commonest = np.array([(title_of(old, titles), title_of(new, titles)) == wanted for old, new in pairs])
    assert outcomes.confidences is not None
    return rows.image_ids[int(outcomes.images[np.lexsort((outcomes.confidences, is_commonest, fits))[-1]])]
