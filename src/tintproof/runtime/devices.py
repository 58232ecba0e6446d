"""Where the arithmetic runs, and at what precision."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tintproof.errors import InputError, reason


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
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Compute in true float32, whatever autocast or TF32 settings the caller has."""
    backends = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    backends = backends if device.type == "cuda" else []
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision
