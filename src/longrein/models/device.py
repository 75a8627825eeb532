"""Which device and precision to use on this machine, and that device's memory and threads."""

import ctypes
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from longrein.core.engine import Device, Precision
from longrein.core.errors import InputError
from longrein.models import kernels
from longrein.system.cpu import CpuTimes, usable_cores
from longrein.system.heap import keep_freed_memory

_CPU_INFO = Path("/proc/cpuinfo")
_CUDA_DRIVER = "libcuda.so.1"
_STUB_LIBRARY, _NO_DEVICE = 34, 100
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")

_WINDOW = 0.2
"""The seconds over which the load is measured."""
_TOLERATED = 0.45
"""The share of a core that other work may take without costing a thread. A busy process gets at least half of one."""


def choose(device: Device, precision: Precision) -> tuple[torch.device, torch.dtype]:
    """Raise InputError if the device is not there, or if `auto` would pass over a card that torch cannot use."""
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    found = accelerator.type if accelerator else "cpu"
    if device in ("auto", "cuda") and found == "cpu" and _has_nvidia_card():
        raise InputError(
            f"device: this machine has an NVIDIA card, and torch {torch.__version__} cannot use it: {_why_no_cuda()}. "
            "Install a CUDA build of torch that the driver supports, or update the driver, or take device=cpu"
        )
    if device not in ("auto", "cpu", found):
        raise InputError(f"device: torch {torch.__version__} finds no {device} here; take device={found}")
    chosen = torch.device(found if device == "auto" else device)
    bf16 = precision == "bf16" or (precision == "auto" and _is_fast_at_bf16(chosen))
    return chosen, torch.bfloat16 if bf16 else torch.float32


def describe(device: Device, precision: Precision) -> str:
    chosen, dtype = choose(device, precision)
    found = f"{chosen.type} in {'bf16' if dtype == torch.bfloat16 else 'fp32'}, with torch {torch.__version__}"
    if chosen.type != "cpu":
        return found
    return f"{found} and {'the' if kernels.runs_on(chosen) else 'no'} compiled kernels"


def uses_host_memory(device: torch.device) -> bool:
    return device.type in ("cpu", "mps")


def memory_of(device: torch.device) -> int:
    """Return the device's total memory in bytes."""
    if uses_host_memory(device):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(torch.get_device_module(device).get_device_properties(0).total_memory)


def free_memory(device: torch.device) -> int | None:
    """Return the bytes that this process can still take, torch's cache included, or None for the host's memory."""
    if uses_host_memory(device):
        return None
    module = torch.get_device_module(device)
    return int(module.mem_get_info()[0] + module.memory_reserved() - module.memory_allocated())


def release_memory(device: torch.device) -> None:
    """Hand what torch has cached back to the driver, for another process."""
    if not uses_host_memory(device):
        torch.get_device_module(device).empty_cache()


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to the device. A blocking copy would wait for all the work that is queued on a GPU."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def _has_nvidia_card() -> bool:
    """Ask the driver, which heeds CUDA_VISIBLE_DEVICES and what a container or a scheduler hides."""
    try:
        return ctypes.CDLL(_CUDA_DRIVER).cuInit(0) not in (_STUB_LIBRARY, _NO_DEVICE)
    except OSError:
        return False


def _why_no_cuda() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return str(error).splitlines()[0].partition(". ")[0].rstrip(".")
    return "it finds no device"


def _is_fast_at_bf16(device: torch.device) -> bool:
    if device.type == "cpu":
        # Without AMX, Intel's cores multiply bf16 at half the rate of fp32.
        slow = _is_intel() and not torch.cpu._is_amx_tile_supported()
        return torch.backends.mkldnn.is_available() and bool(torch.cpu._is_avx512_bf16_supported()) and not slow
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "npu"


def _is_intel() -> bool:
    return "GenuineIntel" in (_CPU_INFO.read_text() if _CPU_INFO.exists() else platform.processor())


def tune(device: torch.device) -> None:
    """Set up the whole process for a model that runs on this device."""
    if device.type == "cpu":
        keep_freed_memory()
    elif device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and ours rarely repeat
        if not any(map(os.environ.get, ALLOCATOR_VARIABLES)):
            # Tensors of ever new sizes would fragment fixed segments. A variable would reach the servers too.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


class Threads:
    """Fits the number of torch's CPU threads to the cores that other work leaves free.

    A parallel operation ends when its last thread does. So one thread that shares its core with another process makes
    each operation wait for a time slice, and a step is then ten times as slow as with one thread fewer.
    """

    def __init__(self, most: int) -> None:
        self._most = self._free = most
        self._reading = CpuTimes.now()
        self.is_fixed = False
        """Whether results must not depend on timing. The sampler then also rounds alike whatever it has cached."""

    def fit(self) -> None:
        if time.monotonic() - self._reading.wall >= _WINDOW:
            earlier = self._reading
            self._reading = CpuTimes.now()
            free = sum(self._reading.cores_since(earlier))
            self._free = int(free + _TOLERATED)
        wanted = self._most if self.is_fixed else min(max(self._free, 1), self._most)
        if torch.get_num_threads() != wanted:  # each calling thread has a number of its own
            torch.set_num_threads(wanted)

    @contextmanager
    def fixed(self) -> Iterator[None]:
        """Use them all whatever the load, since their number changes how sums are rounded."""
        self.is_fixed = True
        try:
            yield
        finally:
            self.is_fixed = False


def fit_threads(device: torch.device) -> None:
    """Call it between operations, about once a layer. It leaves a number that `OMP_NUM_THREADS` has fixed."""
    if device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        process_threads().fit()


@cache
def process_threads() -> Threads:
    return Threads(min(torch.get_num_threads(), usable_cores()))
