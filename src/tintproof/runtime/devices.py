"""Where the arithmetic runs, at what precision, and in how large parts."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tintproof.errors import InputError, is_out_of_memory, reason

Result = TypeVar("Result")


def pick_device(name: str = "auto") -> torch.device:
    """Under torchrun, each rank of a host takes its own GPU."""
    if name == "auto":
        name = (torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")).type
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name} is not usable here ({reason(error)}). Try --device cpu.") from error
    return device


def has_native_bfloat16(device: torch.device) -> bool:
    """Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if not hasattr(torch.cpu, "get_capabilities"):  # Older releases of torch have no public way.
        return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Compute in true float32, whatever autocast or TF32 settings the caller has.

    Since 2.9, torch has an older and a newer set of flags, and reading the older fails unless both agree.
    """
    backends: Any = torch.backends
    newer = []
    if hasattr(backends.cudnn, "conv"):
        newer = [
            backends.cudnn.conv,
            backends.cudnn.rnn,
            backends.cuda.matmul,
            backends.mkldnn.conv,
            backends.mkldnn.matmul,
        ]
    precisions = [flag.fp32_precision for flag in newer]
    cudnn_tf32, matmul_precision = True, "highest"  # What the older flags hold if the caller has set only the newer.
    with suppress(RuntimeError):
        cudnn_tf32 = backends.cudnn.allow_tf32
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()

    def set_flags(cudnn_tf32: bool, matmul_precision: str, precisions: list[str]) -> None:
        backends.cudnn.allow_tf32 = cudnn_tf32
        torch.set_float32_matmul_precision(matmul_precision)
        for flag, precision in zip(newer, precisions, strict=True):
            flag.fp32_precision = precision

    try:
        set_flags(False, "highest", ["ieee"] * len(newer))
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        set_flags(cudnn_tf32, matmul_precision, precisions)


@dataclass
class MicroBatches:
    """How many images go through a model at once. It only ever falls."""

    size: int

    def map(self, work: Callable[[slice], Result], count: int) -> list[Result]:
        """Call `work` on slices that cover `count` images. It must have no effect when it fails."""
        results, start = [], 0
        while start < count:
            end = min(count, start + self.size)
            try:
                results.append(work(slice(start, end)))
                start = end
            except RuntimeError as error:
                self.halve(end - start, error)
        return results

    def halve(self, tried: int, error: RuntimeError, least: int = 1) -> None:
        """Raise `error` again, unless it is a lack of memory that fewer images could mend."""
        if not is_out_of_memory(error):
            raise error
        if tried // 2 < least:
            raise InputError("Memory ran out even with the smallest batch. Free some, or use --device cpu.") from error
        self.size = tried // 2
