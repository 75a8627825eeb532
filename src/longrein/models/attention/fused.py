"""Which fused attention kernel a device has. It is trusted only after it has agreed with the plain one here."""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from longrein.models import kernels
from longrein.models.attention.blocks import Span, blocks_of, positions
from longrein.models.attention.plain import plain
from longrein.models.attention.varlen import Varlen
from longrein.models.device import process_threads
from longrein.models.kernels.flash import Flash

log = logging.getLogger(__name__)

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.03}
"""A token's error, as a share of its own norm plus the mean one."""
_SLOTS, _WINDOW = 400, 7


class Kernel(Protocol):
    """Attention for one pass. `inputs` are the queries [H, n, D], and the stored keys and values [K, stored, D]."""

    def forward(self, inputs: Sequence[Tensor], scale: float) -> tuple[Tensor, Tensor]:
        """Return the output [n, H, D], and the scores' logsumexp [n, H] in fp32."""

    def backward(
        self, inputs: Sequence[Tensor], scale: float, results: Sequence[Tensor], at_output: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the gradient at the queries, and at keys and values [2, K, stored, D], in fp32."""


KernelType = Callable[[Sequence[Span], int | None, torch.device], Kernel]
"""Takes the spans of a pass, the sliding window and the device."""


def compiled(spans: Sequence[Span], window: int | None, device: torch.device) -> Flash:
    """Return the C kernel. It masks each key by its position, so it shares keys under a window too."""
    return Flash(blocks_of(spans, None).all(), positions(spans), window, process_threads().is_fixed)


def fused_kernel(device: torch.device, dtype: torch.dtype) -> KernelType | None:
    if device.type == "cuda":
        return Varlen if dtype == torch.bfloat16 else None
    return compiled if dtype in _TOLERANCE and kernels.runs_on(device) else None


def trusted_kernel(device: torch.device, dtype: torch.dtype, heads: tuple[int, int, int]) -> KernelType:
    """Return the fused kernel if it has passed its trial, or else the plain one.

    `heads` are the number of query heads, the number of key heads, and a head's size.
    """
    fused = fused_kernel(device, dtype)
    return fused if fused and _passes_trial(fused, device, dtype, heads) else plain


@cache
def _passes_trial(fused: KernelType, device: torch.device, dtype: torch.dtype, heads: tuple[int, int, int]) -> bool:
    try:
        error = _largest_error(fused, device, dtype, heads)
    except (RuntimeError, TypeError) as failure:
        if isinstance(failure, torch.OutOfMemoryError):
            raise
        verdict = f"failed: {str(failure).partition(chr(10))[0].rstrip('.')}"
    else:
        if error <= _TOLERANCE[dtype]:
            return True
        verdict = f"differed from plain attention by {error:.2g}"
    log.warning("The fused attention on %s %s. The plain one takes its place, and is slower.", device.type, verdict)
    return False


def _largest_error(fused: KernelType, device: torch.device, dtype: torch.dtype, heads: tuple[int, int, int]) -> float:
    """Compare two kernels, forward and backward, on a small tree and a decoding step, with a window and without."""
    trunk = np.arange(20, 170)
    paths = [trunk, *(np.r_[trunk[:140], first : first + 9] for first in (0, 180, 200)), np.r_[trunk[:60], 250:390]]
    tree = [Span(path, new) for path, new in zip(paths, (150, 9, 9, 9, 140), strict=True)]
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(*shape, heads[2], generator=generator, device="cpu").to(device, dtype)

    errors: list[Tensor] = []
    for spans in (tree, [Span(path, 1) for path in paths]):
        tokens = sum(span.new for span in spans)
        scale = heads[2] ** -0.5
        inputs = [random(heads[0], tokens), *random(2, heads[1], _SLOTS)]
        at_output = random(tokens, heads[0])
        for window in (None, _WINDOW):
            found = []
            for kernel in (fused(spans, window, device), plain(spans, window, device)):
                results = kernel.forward(inputs, scale)
                at_queries, at_stored = kernel.backward(inputs, scale, results, at_output)
                found.append([*results, *(gradient.transpose(0, 1) for gradient in (at_queries, *at_stored))])
            errors += map(_error, *found)
    return float(torch.stack(errors).max())


def _error(found: Tensor, expected: Tensor) -> Tensor:
    """Return the largest relative error of a token. Both tensors have a row for each token."""
    norms = expected.flatten(1).norm(dim=1)
    errors: Tensor = (found - expected).flatten(1).norm(dim=1) / (norms + norms.mean())
    return errors.max()
