"""Kernels in C for a CPU. They are compiled at their first use, and without a compiler torch's operations serve."""

import ctypes
from functools import cache
from pathlib import Path

import torch

from longrein.system.compiler import compiled


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu" and _built() is not None


def has_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def library() -> ctypes.CDLL:
    built = _built()
    assert built, "ask runs_on first"
    return built


@cache
def _built() -> ctypes.CDLL | None:
    return compiled(Path(__file__).parent) if has_avx2() else None
