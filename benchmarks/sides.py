"""Runs each side of a comparison in a process of its own, so that neither warms anything up for the other."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple


class Timed(NamedTuple):
    result: Any
    seconds: float  # From the start of the process, imports included.
    peak_megabytes: float


def in_fresh_process(work: Callable[..., Any], *arguments: Any) -> Timed:
    started = time.monotonic()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result, peak = pool.submit(_with_peak, work, *arguments).result()
        return Timed(result, time.monotonic() - started, peak)


def _with_peak(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    return work(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000  # Linux counts kilobytes.
