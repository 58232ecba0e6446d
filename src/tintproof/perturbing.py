"""Writes attacked copies of images, with a manifest that replays each one."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from tintproof.attacks import Attack, resolve_attacks
from tintproof.attacks.catalog import rebuilt_attack
from tintproof.data.batches import stream_pixels, without_unreadable
from tintproof.data.imageset import ImageSet
from tintproof.data.opening import Data, load_data
from tintproof.errors import InputError, require_at_least, some, typed
from tintproof.options import Running, Selection, read_options
from tintproof.report.store import Report, load_report
from tintproof.runtime.files import PathLike, public_name, require_apart
from tintproof.runtime.output_folders import FolderFormat
from tintproof.runtime.randomness import Draws
from tintproof.runtime.ranks import Ranks

MANIFEST = "manifest.json"
_FORMAT, FORMAT_VERSION = "tintproof-perturb", 1


@dataclass(frozen=True)
class PerturbOptions:
    selection: Selection
    running: Running


def perturb(
    data: Data,
    out: PathLike,
    attack: str | Attack = "ccp-variable",
    *,
    scale: float | None = None,
    bias: float | None = None,
    trial: int = 0,
    broken_in: PathLike | Report | None = None,
    strength: str | None = None,
    **options: Any,
) -> Path:
    """Write each image at its own size as `out/<id>.png`, and return the manifest's path.

    The draws are those of this `trial` in an audit with the same seed. `options` are the fields of `Selection` and
    `Running`.

    With `broken_in`, an audit of this data, it writes a regression set: the images that `attack` broke there, each
    under the mildest shift that did, or under one `strength`.
    """
    given, out = read_options(PerturbOptions, "perturb", options), Path(out)
    selection, running = given.selection, given.running
    require_at_least(0, trial=trial)
    replayed: dict[str, list[float]] = {}
    if broken_in is None:
        (chosen,) = resolve_attacks(attack, scale=scale, bias=bias).values()
        _require_one_image_each(chosen, strength)
        images = load_data(data, selection.split, progress=running.progress)
    else:
        chosen, images, replayed = _broken(data, broken_in, attack, strength, selection.split)
    images = images.sample(selection.limit, running.seed)
    if selection.skip_unreadable:
        images = without_unreadable(images, running.workers, running.progress, Ranks())
    require_apart(out, images.source, *images.folders())
    if out.resolve().is_relative_to(Path(images.source).resolve()):
        raise InputError(f"{out} lies inside {images.source}, and would become part of it. Choose another folder.")
    files = [f"{image_id}.png" for image_id in images.ids]
    if strays := [file for file in files if ".." in Path(file).parts or Path(file).is_absolute()]:
        raise InputError(f"{strays[0]} would lie outside {out}. Give the folder that holds the images as DATA.")

    running.progress.note(f"Data: {images}")
    running.progress.start("Writing", len(images))
    with _IMAGE_FOLDER.writing(out, running.overwrite, files) as folder:
        entries = []
        for position, pixels in enumerate(stream_pixels(images, pil_to_tensor, running.workers, ahead=4)):
            image_id, file = images.ids[position], files[position]
            draws = Draws.keyed(running.seed, chosen.name, trial, [image_id])
            parameters = torch.tensor([replayed[image_id]]) if replayed else chosen.draw(draws)
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            to_pil_image(chosen.render(pixels[None], parameters)[0]).save(folder / file)
            label = None if images.labels is None else images.class_names[images.labels[position]]
            entries.append({"id": image_id, "file": file, "label": label, "parameters": parameters[0].tolist()})
            running.progress.advance()
        manifest = {
            "format": _FORMAT,
            "format_version": FORMAT_VERSION,
            "source": public_name(images.source),
            "attack": chosen.name,
            "settings": chosen.settings,
            "seed": running.seed,
            "trial": trial,
            "passed_over": images.passed_over,
            "unreadable": images.unreadable,
            "images": entries,
        }
        (folder / MANIFEST).write_text(json.dumps(manifest), "utf-8")
    return out / MANIFEST


def _broken(
    data: Data, run: PathLike | Report, attack: str | Attack, strength: str | None, split: str | None
) -> tuple[Attack, ImageSet, dict[str, list[float]]]:
    """The attack as the run had it, the images that it broke, and each one's parameters."""
    report = run if isinstance(run, Report) else load_report(run)
    key, own = (
        (attack, {}) if isinstance(attack, str) else (next(iter(resolve_attacks(attack))), {attack.name: type(attack)})
    )
    replayed = {row["image_id"]: row["parameters"] for row in report.broken_rows(key, strength)}
    result, origin = report.attacks[key], report.provenance.data
    if result.scope == "control":
        raise InputError(f"{key} changes single pixels, at the model's size. Choose an attack on color.")
    if not replayed:
        raise InputError(f"{key} broke no image{f' at {strength}' if strength else ''}. Choose another attack.")
    images = load_data(data, split or origin.split)
    if missing := replayed.keys() - set(images.ids):
        raise InputError(
            f"{images.source} lacks {some(sorted(missing), 2)}. Give the data of the run, {origin.source}."
        )
    images = images.take([at for at, image_id in enumerate(images.ids) if image_id in replayed])
    return rebuilt_attack(result.name, result.settings, own), images, replayed


def _require_one_image_each(attack: Attack, strength: str | None) -> None:
    if strength:
        raise InputError("--strength chooses among the strengths of a run. Pass --broken-in RUN.")
    if attack.queries_model:
        raise InputError(f"{attack.name} searches a model. Run it with audit, and pass that run as --broken-in.")
    if len(levels := attack.levels()) > 1:
        example = ",".join(f"{name}={typed(value)}" for name, value in levels[0].position.items())
        raise InputError(f"{attack.name} has several strengths. Choose one, as in '{attack.name}:{example}'.")


def _recorded_files(folder: Path) -> list[str]:
    with suppress(ValueError, LookupError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] == _FORMAT:
            return [MANIFEST, *(str(entry["file"]) for entry in manifest["images"])]
    return []


_IMAGE_FOLDER = FolderFormat("set of images", MANIFEST, _recorded_files)
