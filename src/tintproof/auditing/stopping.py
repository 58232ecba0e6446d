"""Which strengths need more images: those on which the verdict, the working range or a gate's limit still hangs.

It is a function of the rows so far, so a resumed audit and every rank decide alike.
"""

from collections.abc import Mapping

import numpy as np

from tintproof.auditing.spec import AuditSpec, Conditions
from tintproof.report.gate import Limits
from tintproof.report.record import Measured
from tintproof.report.tolerance import (
    LEADING_SWEEPS,
    could_be_cleared,
    rays,
    tolerated,
    tone_of,
    tone_of_attack,
    tone_of_class,
    within_tolerance,
)

# Once a model is seen to break, more than these add little to where its range ends, and to how far it falls.
_ENOUGH_FOR_AN_EDGE, _ENOUGH_FOR_THE_WORST = 400, 800
_FEWEST_OF_EACH_CLASS = 5


def still_open(
    results: Mapping[str, Measured],
    running: Conditions,
    limits: Limits,
    images: int,
    available: int,
    classes_seen: bool,
) -> Conditions:
    """`results` are those of every attack that may stop early, after the first `images` of those `available`."""
    camera = {key: result for key, result in results.items() if result.scope == "camera"}
    is_broken = any(tone_of_attack(result) == "bad" for result in camera.values())
    # One strength's own interval is reason enough to spend the rest on proving it, and not on clearing the others.
    suspects = [
        (part.harm[1][0], key, at)
        for key in camera
        for at, part in enumerate(camera[key].parts)
        if tone_of(part) == "bad"
    ]
    prime_suspect = max(suspects)[1:] if suspects else None
    remaining = {}
    for key, passes in running.items():
        result = results[key]
        wanted = _open_for_the_gate(key, result, limits, classes_seen)
        if key in camera and not (is_broken or suspects):
            wanted |= _open_for_the_verdict(result, classes_seen, available)
        elif key in camera and images < _ENOUGH_FOR_AN_EDGE and result.name in LEADING_SWEEPS:
            wanted |= _open_edges(result)
        if not is_broken:
            wanted |= {at for _, suspect, at in suspects if suspect == key}
        if prime_suspect and prime_suspect[0] == key and images < _ENOUGH_FOR_THE_WORST:
            wanted.add(prime_suspect[1])
        # An attack without strengths goes on with all of its trials, or with none.
        remaining[key] = [number for number in passes if (number if result.sweep else 0) in wanted]
    return remaining


def has_seen_every_class(spec: AuditSpec, images: int) -> bool:
    """Nothing may be cleared before a rare class has had its chance to fail."""
    sizes, seen = spec.images.class_sizes, spec.images.take(spec.order[:images]).class_sizes
    return bool((seen >= np.minimum(sizes, _FEWEST_OF_EACH_CLASS)).all())


def _open_for_the_verdict(result: Measured, classes_seen: bool, available: int) -> set[int]:
    is_a_class_in_doubt = tone_of_class(result.weakest_class, tolerated(result)) != "good"
    if not (is_a_class_in_doubt or could_be_cleared(result, available)):  # Only a break is left to prove.
        return {at for at, part in enumerate(result.parts) if part.harm[0] > tolerated(part)}
    if is_a_class_in_doubt or not classes_seen:
        return set(range(len(result.parts)))
    return {at for at, part in enumerate(result.parts) if tone_of(part) != "good"}


def _open_for_the_gate(key: str, result: Measured, limits: Limits, classes_seen: bool) -> set[int]:
    checks = list(limits.on_attack(key, result))
    if not checks or any(check.outcome == "failed" for check in checks):
        return set()
    undecided = {
        at
        for at, part in enumerate(result.parts)
        if any(check.outcome != "passed" for check in limits.on_part(key, result, part))
    }
    doubts_a_class = not undecided and any(check.outcome != "passed" for check in checks)
    return set(range(len(result.parts))) if doubts_a_class or not classes_seen else undecided


def _open_edges(result: Measured) -> set[int]:
    """On each side of neutral, the last strength that seems to hold and the first that does not."""
    if not (sweep := result.sweep):
        return set()
    edges = set()
    for ray in rays(sweep):
        holding = len(within_tolerance(sweep, ray))
        edges.update(ray[max(0, holding - 1) : holding + 1])
    return {at for at in edges if tone_of(sweep.levels[at]) == "unclear"}
