"""Comparing field photos with the user's own, and the lookup table that makes them look alike."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, PngImagePlugin
from torch import Tensor

from tintproof.color.camera import lamp_of
from tintproof.color.matching import CUBE_SIGNATURE, Calibration, Light, Match, PhotoColors, as_cube, curved
from tintproof.color.spaces import from_linear, to_float, to_linear, to_uint8
from tintproof.data.batches import Prepare, stream_batches, without_unreadable
from tintproof.data.imageset import ImageSet
from tintproof.data.opening import Data, open_data
from tintproof.data.source import FOR_EVALUATION, FOR_TRAINING
from tintproof.duplicates import duplicate_sets, signatures_of
from tintproof.errors import InputError
from tintproof.models.classifier import Classifier
from tintproof.options import Layout, Running, Selection, read_options
from tintproof.report.schema import FieldLight, PhysicalShift
from tintproof.report.wording import field_lights
from tintproof.runtime.files import PathLike, atomic_file, is_signed, require_apart, require_replaceable
from tintproof.runtime.ranks import Ranks
from tintproof.tasks import CLASSIFICATION

_FEWEST_PHOTOS = 20
OTHER_THINGS = "they show other things than your images, or are framed very differently"

_MOST_PHOTOS = 400
_PICTURES, _PICTURE_SIDE, _CAPTION_HEIGHT = 6, 128, 24


@dataclass(frozen=True)
class Survey:
    """Field photos beside the user's own, with a few of each to show."""

    match: Match
    own_pixels: Tensor
    field_pixels: Tensor  # Of every light in turn.
    lights_shown: Tensor  # Which light each of those has.

    @classmethod
    def of(cls, own: ImageSet, photos: ImageSet, model: Classifier | None, running: Running) -> "Survey":
        """Their labels, and any pairing between them, play no part. `model` is a working copy."""
        prepare = _squashed if model is None else model.preprocessing.of_one_size().geometry()
        own, photos = (each.sample(_MOST_PHOTOS, running.seed) for each in (own, photos))
        running.progress.start("Measuring the field's light", len(own) + len(photos))
        (photos, field_colors), (own, own_colors) = (_distinct(each, prepare, model, running) for each in (photos, own))
        match = Match(own_colors, field_colors)

        def pixels(images: ImageSet, rows: list[int]) -> Tensor:
            return torch.cat([next(stream_batches(images.take([row]), None, prepare, 1, 0)).pixels for row in rows])

        lights = [number % len(match.lights) for number in range(_PICTURES)]
        members = [match.lights[light].photos for light in lights]
        shown = [int(rows[number * len(rows) // _PICTURES]) for number, rows in enumerate(members)]
        own_shown = own.sample_order(running.seed)[:_PICTURES].tolist()
        return cls(match, pixels(own, own_shown), pixels(photos, shown), torch.tensor(lights))

    @property
    def lights(self) -> list[FieldLight]:
        return [
            FieldLight(photos=len(light.photos), shift=self._in_physical_units(light) if light.is_shifted else None)
            for light in self.match.lights
        ]

    def _in_physical_units(self, light: Light) -> PhysicalShift:
        """The lamp that does to a light gray what the curves do, and what they do to a dark one besides."""
        levels = self.match.own.samples.mean(1).flatten()[::7].quantile(torch.tensor([0.1, 0.8]))
        grays = levels.clamp(torch.tensor([0, 0.2]), torch.tensor([0.2, 0.8])).expand(1, 3, 1, 2)
        before, after = to_linear(grays)[0, :, 0], to_linear(curved(grays, light.simulating))[0, :, 0]
        gains = (after[:, 1] / before[:, 1]).clamp(min=1e-4)
        kelvin, tint, stops = lamp_of(gains)
        haze = float((from_linear(after[:, 0]) - from_linear(before[:, 0] * gains)).mean())
        return PhysicalShift(kelvin=round(kelvin), tint=round(tint, 4), stops=round(stops, 2), haze=round(haze, 3))


@dataclass(frozen=True)
class _Options:
    selection: Selection
    running: Running


def calibrate(data: Data, field: Data, out: PathLike | None = None, **options: Any) -> Calibration:
    """Find the color correction that makes photos from a new camera look like the training photos.

    Args:
        data: The images that the model was trained on. Neither set needs labels.
        field: At least 20 photos from the new camera.
        out: A `.cube` file for the lookup table. Beside it go a picture, and a table for each further light.
        options: The fields of `Selection` and `Running`, such as `split`, `seed` and `overwrite`.

    Returns:
        A module from RGB `(N, 3, H, W)` in 0..1 to the same. Where no shift is found, it changes nothing.
    """
    given = read_options(_Options, "calibrate", options)
    selection, running = given.selection, given.running
    if out is not None and Path(out).suffix != ".cube":
        raise InputError(f"{out} does not end in .cube. Give the name of the file to write.")
    own = open_data(data, Layout(labeled=False), progress=running.progress).images(selection.split, FOR_TRAINING)
    own = own.sample(min(selection.limit or _MOST_PHOTOS, _MOST_PHOTOS), running.seed)
    if selection.skip_unreadable:
        own = without_unreadable(own, running.workers, running.progress, Ranks())
    photos = field_photos(field, Layout(False, bit_depth=own.bit_depth), selection, running, Ranks())
    survey = Survey.of(own, photos, None, running)
    if survey.match.shows_other_things:
        raise InputError(f"{photos.source} cannot be matched: {OTHER_THINGS}. Give photos of the same kinds of things.")
    running.progress.note(field_lights(survey.lights))
    if out is not None:
        _write(survey, Path(out), [own.source, photos.source], running)
    return survey.match.calibration()


def field_photos(
    field: Data, layout: Layout, selection: Selection, running: Running, ranks: Ranks, most: int = _MOST_PHOTOS
) -> ImageSet:
    source = open_data(field, layout, progress=running.progress)
    photos = source.images(source.split_for(FOR_EVALUATION) or min(source.splits, default=None))
    photos = photos.sample(most, running.seed)
    return without_unreadable(photos, running.workers, running.progress, ranks) if selection.skip_unreadable else photos


@torch.no_grad()
def _distinct(
    images: ImageSet, prepare: Prepare, model: Classifier | None, running: Running
) -> tuple[ImageSet, PhotoColors]:
    """One of each set of copies."""
    signatures, classes = [], []

    def noted(pixels: Tensor) -> Tensor:
        signatures.append(signatures_of(pixels))
        if model is not None and model.task is CLASSIFICATION:
            classes.append(model.task.predict(model(to_float(pixels.to(model.device)))).cpu())
        running.progress.advance(len(pixels))
        return pixels

    colors = PhotoColors.of(noted(batch.pixels) for batch in stream_batches(images, None, prepare, 16, running.workers))
    kept = np.sort(np.unique(duplicate_sets(np.vstack(signatures)), return_index=True)[1])
    if len(kept) < _FEWEST_PHOTOS:
        copies = f", of which {len(kept)} are different" if len(kept) < len(images) else ""
        raise InputError(
            f"Comparing light takes two sets of at least {_FEWEST_PHOTOS} different photos, and {images.source} has "
            f"{len(images)}{copies}. Add {_FEWEST_PHOTOS - len(kept)} more; 100 make a good estimate."
        )
    return images.take(kept), replace(colors, classes=torch.cat(classes) if classes else None)[torch.from_numpy(kept)]


def _squashed(picture: Image.Image) -> Tensor:
    small = picture.resize((_PICTURE_SIDE, _PICTURE_SIDE), Image.Resampling.NEAREST)
    return torch.from_numpy(np.array(small)).permute(2, 0, 1)


def _write(survey: Survey, out: Path, sources: list[str], running: Running) -> None:
    shifted = [light for light in survey.match.lights if light.is_shifted] or survey.match.lights[:1]
    tables = [out, *(out.with_stem(f"{out.stem}-{number}") for number in range(2, len(shifted) + 1))]
    picture = out.with_suffix(".png")
    for path in (*tables, picture):
        require_apart(path, *sources)
        require_replaceable(path, lambda each: is_signed(each, CUBE_SIGNATURE), running.overwrite)
    for path, light in zip(tables, shifted, strict=True):
        with atomic_file(path) as draft:
            draft.write_bytes(as_cube(light.undoing))
        running.progress.note(f"Lookup table for {len(light.photos)} of the photos: {path}")
    with atomic_file(picture) as draft:
        signature = PngImagePlugin.PngInfo()
        signature.add_text("Comment", CUBE_SIGNATURE.decode())
        _before_and_after(survey).save(draft, "PNG", pnginfo=signature)
    running.progress.note(f"Before and after: {picture}")


def _before_and_after(survey: Survey) -> Image.Image:
    undoing = torch.stack([light.undoing for light in survey.match.lights])[survey.lights_shown]
    rows = {
        "Field photos": survey.field_pixels,
        "The same, calibrated": to_uint8(curved(to_float(survey.field_pixels), undoing)),
        "Your own photos": survey.own_pixels,
    }
    height = _CAPTION_HEIGHT + _PICTURE_SIDE
    sheet = Image.new("RGB", (_PICTURES * _PICTURE_SIDE, len(rows) * height), "white")
    for number, (caption, pixels) in enumerate(rows.items()):
        ImageDraw.Draw(sheet).text((4, number * height + 4), caption, "black", font_size=15)
        strip = torch.cat(list(pixels), 2).permute(1, 2, 0).numpy()
        sheet.paste(Image.fromarray(strip), (0, number * height + _CAPTION_HEIGHT))
    return sheet
