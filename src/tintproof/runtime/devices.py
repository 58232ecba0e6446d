"""Where the arithmetic runs, and at what precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tintproof.errors import InputError, reason


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name} is not usable here ({reason(error)}). Try --device cpu.") from error
    return device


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
