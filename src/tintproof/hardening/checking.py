"""The audits before and after, on images that had no part in training or choosing, and the rule to do no harm."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from tintproof.attacks.catalog import Shifts
from tintproof.auditing.audit import AuditOptions, run_audit
from tintproof.data.imageset import ImageSet
from tintproof.errors import NoSafeModel
from tintproof.hardening.threat import HardenOptions, Threat
from tintproof.models.classifier import Classifier
from tintproof.options import Measuring, Selection
from tintproof.report.comparison import Comparison
from tintproof.report.store import Report
from tintproof.report.wording import points, span
from tintproof.runtime.progress import Titled
from tintproof.stats.limits import CLASS_ALLOWANCE, Limits, decide
from tintproof.stats.scores import Change

_TIMINGS = 5


@dataclass(frozen=True)
class Auditor:
    """Audits any model alike: under the threat, what the user asked for, and always the camera's conditions."""

    images: ImageSet
    threat: Threat
    options: HardenOptions

    def audit(self, model: Classifier, out: Path, title: str) -> Report:
        options, threat = self.options, self.threat
        asked, running = options.shifts, options.running
        requested = replace(asked, conditions=None).resolve() if asked.attacks or asked.suite else {}
        attacks = {key: each for key, each in requested.items() if asked.is_named(key) or each.scope != "camera"}
        shifts = Shifts(attacks | dict(threat.named), "camera", threat.conditions, asked.trials)
        limits = Limits.on_harm(threat.line, self.images.label_kind is not None)
        running = replace(running, batch_size=None, overwrite=True, progress=Titled(running.progress, title))
        inner = AuditOptions(shifts, Selection(), options.labels.within(self.images), limits, Measuring(), running)
        return run_audit(model, self.images, out, inner, is_inner=True)


def require_no_harm(choice: str, comparison: Comparison, allowed: float) -> None:
    """On clean images the measured loss counts, or the fewer images there were, the more would pass."""
    harms, cost = _harms_besides_clean(comparison, allowed), 0.0
    changed, interval = comparison.clean_answers_changed, comparison.clean_answers_changed_ci95
    if (clean := comparison.clean) and round(-clean.change - allowed, 6) > 0:
        loss = f"{_loss('on clean images', clean)} ({span((-clean.ci95[1], -clean.ci95[0]))})"
        harms, cost = [loss, *harms], -clean.change
    elif not comparison.clean and changed and interval and decide(interval, allowed) == "failed":
        harms, cost = [f"changes {points(changed)}% ({span(interval)}) of the clean answers", *harms], changed
    if not harms:
        return
    message = f"On the images that were kept for the report, {choice} {', and '.join(harms[:2])}."
    if "fine-tune" in choice and len(harms) > bool(cost):
        raise NoSafeModel(f"{message} A front end alone changes less.", {"--method": "shield"})
    raise NoSafeModel(message, {"--max-clean-drop": f"{math.ceil(cost * 100)}%"} if cost else {})


@torch.no_grad()
def latency_in_words(model: Classifier) -> list[str]:
    image = model.sample_images(1)

    def milliseconds(part: nn.Module) -> float:
        started = time.perf_counter()
        part(image).cpu()
        return 1000 * (time.perf_counter() - started)

    if model.front_end is None:
        return []
    front, whole = (min(milliseconds(part) for _ in range(_TIMINGS)) for part in (model.front_end, model))
    return [f"For one image on this {image.device.type}, the front end takes {front:.1f} ms of {whole:.1f}."]


def _harms_besides_clean(comparison: Comparison, allowed: float) -> list[str]:
    changes = {
        comparison.in_words[name]: _without_luck(change, comparison.clean)
        for name, change in comparison.conditions_that("bad").items()
    }
    changes |= {
        f"on the class {name}": change
        for name, change in comparison.costliest_classes.items()
        if abs(change.change) > CLASS_ALLOWANCE * allowed
    }
    return [
        _loss(where, change)
        for where, change in changes.items()
        if comparison.rating_of(change) == "bad" and abs(change.change) > allowed
    ]


def _without_luck(change: Change, clean: Change | None) -> Change:
    """A shift may lift a biased model above its clean accuracy. Losing that luck by undoing it is no harm."""
    luck = min(-change.change, change.before - clean.before) if clean else 0
    if luck <= 0:
        return change
    low, high = change.joint_ci95
    return change.model_copy(update={"change": change.change + luck, "joint_ci95": (low + luck, high + luck)})


def _loss(where: str, change: Change) -> str:
    return f"loses {points(abs(change.change))} points {where}"
