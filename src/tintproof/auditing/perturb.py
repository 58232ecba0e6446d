"""Writes attacked copies of images, with a manifest that replays each one."""

import json
from pathlib import Path
from typing import Any

from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from tintproof.attacks import Attack, Search, Sweep, resolve_attacks
from tintproof.data.batches import stream_pixels, without_unreadable
from tintproof.data.sources import Data, load_data
from tintproof.errors import InputError, reason, require_at_least, typed
from tintproof.runtime.files import FolderFormat, PathLike, require_apart
from tintproof.runtime.progress import SILENT, Progress
from tintproof.runtime.randomness import Draws
from tintproof.runtime.ranks import Ranks

MANIFEST = "manifest.json"
FORMAT, FORMAT_VERSION = "tintproof-perturb", 1


def perturb(
    data: Data,
    out: PathLike,
    attack: str | Attack = "ccp-variable",
    *,
    scale: float | None = None,
    bias: float | None = None,
    trial: int = 0,
    split: str | None = None,
    limit: int | None = None,
    skip_unreadable: bool = False,
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> Path:
    """Write each image at its own size as `out/<id>.png`, and return the manifest's path.

    The draws are those of this `trial` in an audit with the same seed.
    """
    require_at_least(0, trial=trial)
    (chosen,) = resolve_attacks(attack, scale=scale, bias=bias).values()
    _require_one_image_each(chosen)
    images, out = load_data(data, split, progress=progress).sample(limit, seed), Path(out)
    images = without_unreadable(images, workers, progress, Ranks()) if skip_unreadable else images
    require_apart(out, images.source)
    if out.resolve().is_relative_to(Path(images.source).resolve()):
        raise InputError(f"{out} lies inside {images.source}, and would become part of it. Choose another folder.")
    files = [f"{image_id}.png" for image_id in images.ids]
    if strays := [file for file in files if ".." in Path(file).parts or Path(file).is_absolute()]:
        raise InputError(f"{strays[0]} would lie outside {out}. Give the folder that holds the images as DATA.")
    tops = {Path(file).parts[0] for file in files} | _earlier_entries(out)

    progress.note(f"Data: {images}")
    progress.start("Writing", len(images))
    with FolderFormat("set of images", MANIFEST, tuple(tops)).writing(out, overwrite) as folder:
        entries = []
        for position, pixels in enumerate(stream_pixels(images, pil_to_tensor, workers, ahead=4)):
            image_id, file = images.ids[position], files[position]
            parameters = chosen.draw(Draws.keyed(seed, chosen.name, trial, [image_id]))
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            to_pil_image(chosen.render(pixels[None], parameters)[0]).save(folder / file)
            label = None if images.labels is None else images.class_names[images.labels[position]]
            entries.append({"id": image_id, "file": file, "label": label, "parameters": parameters[0].tolist()})
            progress.advance()
        manifest: dict[str, Any] = {"format": FORMAT, "format_version": FORMAT_VERSION, "source": images.source}
        manifest |= {"attack": chosen.name, "settings": chosen.settings, "seed": seed, "trial": trial}
        manifest |= {"passed_over": images.passed_over, "unreadable": images.unreadable}
        (folder / MANIFEST).write_text(json.dumps({**manifest, "images": entries}), "utf-8")
    return out / MANIFEST


def _require_one_image_each(attack: Attack) -> None:
    if isinstance(attack, Search):
        raise InputError(f"{attack.name} searches a model. Run it with audit, whose rows replay each image.")
    if isinstance(attack, Sweep) and len(levels := attack.levels()) > 1:
        example = ",".join(f"{name}={typed(value)}" for name, value in levels[0].position.items())
        raise InputError(f"{attack.name} has several strengths. Choose one, as in '{attack.name}:{example}'.")


def _earlier_entries(out: Path) -> set[str]:
    """What an earlier call wrote into `out`, so that overwriting leaves none of it behind."""
    if not (out / MANIFEST).is_file():
        return set()
    try:
        earlier = json.loads((out / MANIFEST).read_bytes())
        if earlier["format"] != FORMAT:
            raise ValueError(f"its format is {earlier['format']}")
        written = {Path(entry["file"]).parts[0] for entry in earlier["images"]}
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{out / MANIFEST} is not perturb's ({reason(error)}). Choose a new folder.") from error
    return written & {entry.name for entry in out.iterdir()}
