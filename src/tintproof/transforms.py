"""Defenses for anyone's training loop: the light that an audit tests, and the paper's remixed channels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from tintproof.attacks.ccp import CCPVariable
from tintproof.color.camera import SHOT_PARAMETERS, Lights, draw_shots
from tintproof.color.ccp import Images, mix, require_rgb
from tintproof.conditions import (
    EVERYDAY,
    NEUTRAL,
    SETTING_OF,
    SETTINGS,
    Conditions,
    ConditionsChoice,
    Range,
    read_conditions,
)
from tintproof.errors import InputError
from tintproof.report.store import Report, load_report
from tintproof.runtime.files import PathLike
from tintproof.runtime.randomness import Draws
from tintproof.stats.figures import conditions_in
from tintproof.stats.limits import departures
from tintproof.tasks.base import FEWEST_TURNED, TURNED_SHARE

_SHOTS = 1024


class _RandomColors(v2.Transform):  # type: ignore[misc]
    """Deals out the inputs. A subclass draws for each image, and shifts it by its draw."""

    _transformed_types = (Image.Image, tv_tensors.Image, tv_tensors.Video, lambda item: type(item) is Tensor)

    def __init__(self, p: float) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise InputError(f"p is a probability between 0 and 1, not {p}.")
        self.p = p

    def draw(self, count: int) -> Tensor:
        raise NotImplementedError

    def shift(self, images: Images, draws: Tensor | ArrayLike) -> Images:
        raise NotImplementedError

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        count = max(map(_batch_size, flat_inputs), default=1)
        return {"draws": self.draw(count), "chosen": [each < self.p for each in torch.rand(count).tolist()]}

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        draws, chosen = params["draws"], params["chosen"]
        if isinstance(inpt, Image.Image):
            # Gray images become RGB whether chosen or not, or a batch of them could not be stacked.
            picture = inpt if inpt.mode in ("RGB", "RGBA") else mix(inpt, torch.eye(3), scale=3)
            return self.shift(picture, draws[0]) if chosen[0] else picture

        images = inpt.as_subclass(Tensor)
        if _batch_size(inpt) == 1:
            shifted = self.shift(images, draws[0]) if chosen[0] else images
        else:
            rows = torch.tensor(chosen[: len(images)]).nonzero()[:, 0]
            shifted = images.clone()
            shifted[rows] = self.shift(images[rows], draws[rows])
        return tv_tensors.wrap(shifted, like=inpt) if isinstance(inpt, tv_tensors.TVTensor) else shifted


class RandomCCP(_RandomColors):
    """Remix each image's color channels with probability `p`. Put it before `Normalize`.

    It takes PIL images, tensors, batches with a draw for each image, and `tv_tensors.Video` with a draw for
    each clip. Masks, boxes and labels pass through. Like torchvision's own transforms it draws from torch's
    generator, which a DataLoader seeds anew for each worker and epoch.
    """

    def __init__(self, p: float = 0.5, scale: float = 2, bias: float = 0, low: float = 0, high: float = 1) -> None:
        super().__init__(p)
        CCPVariable(scale, bias, low, high)  # Checks the settings.
        self.scale, self.bias, self.low, self.high = scale, bias, low, high

    def draw(self, count: int) -> Tensor:
        return torch.empty(count, 3, 3).uniform_(self.low, self.high)

    def shift(self, images: Images, draws: Tensor | ArrayLike) -> Images:
        return mix(images, draws, self.scale, self.bias)


class RandomLight(_RandomColors):
    """With probability `p`, photograph each image again under some light within the `conditions`.

    It has the camera model and the conditions of `audit` and `harden`, and takes what `RandomCCP` takes.
    """

    def __init__(self, conditions: ConditionsChoice | Conditions = "everyday", p: float = 0.65) -> None:
        super().__init__(p)
        self.conditions = str(settled := read_conditions(conditions, "conditions="))
        self._lights = _lights_within([(settled, 1)])

    @classmethod
    def from_run(cls, run: PathLike | Report, p: float = 0.65) -> Self:
        """Under an audit's conditions, short of any that change labels, and more often near its field and what hurt."""
        report = run if isinstance(run, Report) else load_report(run)
        transform = cls(report.provenance.settings.conditions or EVERYDAY, p)
        transform._lights = _lights_within(_weighted_conditions(report))
        return transform

    def draw(self, count: int) -> Tensor:
        return torch.rand(count, 2)

    def shift(self, images: Images, draws: Tensor | ArrayLike) -> Images:
        """Shift what `mix` takes, whatever `p` is, by two numbers in 0..1, or by `(N, 2)` for each item of a batch."""
        draws = draws if isinstance(draws, Tensor) else torch.from_numpy(np.array(draws, np.float32))
        if isinstance(images, Image.Image):
            return cast(Images, self._shift_picture(images, draws))
        if isinstance(images, np.ndarray):
            planar = torch.from_numpy(np.require(images, requirements=["C", "W"])).movedim(-1, -3)
            return cast(Images, self.shift(planar, draws).movedim(-3, -1).contiguous().numpy())
        require_rgb(images)
        if draws.shape not in ((2,), (len(images), 2)):
            raise InputError(f"For these images, draws must be (2,) or ({len(images)}, 2), not {tuple(draws.shape)}.")
        flat, draws = images.reshape(-1, *images.shape[-3:]), draws.reshape(-1, 2).cpu()
        if not flat.numel():
            return cast(Images, images.clone())
        shifted = self._lights.on_images(flat, draws.repeat_interleave(len(flat) // len(draws), 0))
        return cast(Images, shifted.reshape(images.shape))

    def _shift_picture(self, picture: Image.Image, draws: Tensor) -> Image.Image:
        shifted = self._lights.on_picture(picture if picture.mode == "RGB" else picture.convert("RGB"), *draws.tolist())
        if picture.mode == "RGBA":
            shifted.putalpha(picture.getchannel("A"))
        return shifted


def _lights_within(weighted: Sequence[tuple[Conditions, float]]) -> Lights:
    """The same shots on every machine, so that torch's seed alone decides a run."""
    uniform = Draws.keyed(0, "lights", 0, [str(number) for number in range(_SHOTS)]).uniform(SHOT_PARAMETERS)
    ends = np.cumsum([weight for _, weight in weighted])
    parts = uniform.tensor_split((ends[:-1] / ends[-1] * _SHOTS).astype(int).tolist())
    return Lights(torch.cat([draw_shots(each, part) for (each, _), part in zip(weighted, parts, strict=True)]))


def _weighted_conditions(report: Report) -> list[tuple[Conditions, float]]:
    """The conditions as a whole, those that did harm, and a field each get an equal share."""
    conditions = (report.provenance.settings.conditions or EVERYDAY).within({"hue": _hues_that_keep_labels(report)})

    def around(strengths: dict[str, float], least: float, most: float) -> Conditions:
        ranges: dict[str, Any] = {}
        for name in strengths.keys() & SETTINGS.keys():
            neutral, limits, _ = SETTINGS[name]
            ends = (neutral + share * (strengths[name] - neutral) for share in (least, most))
            ranges[name] = tuple(sorted(float(np.clip(end, *limits)) for end in ends))
        return replace(NEUTRAL, noise=conditions.noise, **ranges).within({"hue": conditions.hue})

    harmful = [each for each in conditions_in(report.within("camera")) if each.harm[0] > 0 and departures(each)]
    total = sum(each.harm[0] for each in harmful)
    weighted = [(conditions, 1.0)]
    for each in harmful:
        strengths = {name: strength for name, (strength, _) in departures(each).items()}
        weighted.append((around(strengths, 0.5, 1), each.harm[0] / total))
    if report.field and not report.field.other_differences:
        for light in report.field.lights:
            strengths = {SETTING_OF.get(name, name): value for name, value in light.shift or ()}
            weighted += [(around(strengths, 0.75, 1.25), light.photos / report.field.photos)] if strengths else []
    return weighted


def _hues_that_keep_labels(report: Report) -> Range:
    """Short of any turn of the hues that takes much of one class and spares most others: there, color is the label."""
    low, high = SETTINGS["hue"].limits
    for each in conditions_in(report.within("camera")):
        shares = [weak.harm[0] for weak in each.scores.weak_classes if weak.harm[0] * weak.images >= FEWEST_TURNED]
        if "hue" in departures(each) and max(shares, default=0) >= max(TURNED_SHARE, 2 * each.harm[0]):
            safe = departures(each)["hue"][0] / 3
            low, high = (max(low, safe), high) if safe < 0 else (low, min(high, safe))
    return low, high


def _batch_size(item: Any) -> int:
    unbatched = 4 if isinstance(item, tv_tensors.Video) else 3
    return len(item) if isinstance(item, Tensor) and item.ndim > unbatched else 1
