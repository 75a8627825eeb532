"""One layer's attention in one run of the tree, forward and backward, a block at a time.

It keeps no copy of the context and no mask for the backward pass, which gathers each block's keys again. It does keep
what a fused kernel returned (selective checkpointing), so attention runs forward once, also in a recomputed layer.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from longrein.models import products
from longrein.models.attention import Paths, Scoring
from longrein.models.blocks import Block
from longrein.models.threads import fit_threads

_FUSED = [
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._efficient_attention_forward.default,
]


class RunAttention:
    def __init__(
        self, paths: Paths, scoring: Scoring, join: Callable[[Tensor], Tensor], settle: Callable[[Tensor], Tensor]
    ) -> None:
        """`join` puts the context before the run's own keys and values, and `settle` is its reverse for a gradient."""
        self._paths, self._scoring, self._join, self._settle = paths, scoring, join, settle
        self._outputs: list[Tensor] = []
        """Each block's, or the results of the compiled kernel, which takes all blocks at once."""
        self._replays: list[AbstractContextManager[Any]] = []

    def __call__(self, queries: Tensor, own: Tensor) -> Tensor:
        """Queries [H, n, D], and the run's keys and values [2, K, n, D]. Gives [n, H, D]."""
        if not torch.is_grad_enabled():
            keys, values = self._join(own)
            return self._paths.attend(queries, keys, values, self._scoring)
        output: Tensor = _Function.apply(self, queries, own, self._scoring.sinks)  # type: ignore[no-untyped-call]
        return output

    def forward(self, queries: Tensor, own: Tensor, sinks: Tensor | None) -> Tensor:
        if flash := self._paths.flash(self._scoring):
            if not self._outputs:
                self._outputs += flash.forward((queries, *self._join(own)), self._scoring.scale, self._scoring.window)
            return self._outputs[0].detach()
        if not self._outputs:
            keys, values = self._join(own)
            for block, part in self._paths.split(queries, self._scoring):
                inputs = part, block.take(keys), block.take(values)
                if self._paths.takes_products(self._scoring):
                    output, replay = products.forward(block, *inputs, self._scoring.scale), nullcontext()
                else:
                    record, replay = create_selective_checkpoint_contexts(_FUSED)
                    # A kernel gives what its backward pass needs only when it builds a graph. That graph is dropped.
                    with saved_tensors_hooks(_drop, _drop):
                        output = self._traced(block, [*inputs, sinks], record)[0].detach()
                self._outputs.append(output)
                self._replays.append(replay)
        return torch.cat(self._outputs)

    def backward(
        self, queries: Tensor, own: Tensor, sinks: Tensor | None, at_output: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The gradients at keys and values add up in fp32."""
        keys, values = joined = self._join(own)
        outputs, self._outputs = self._outputs, []
        if flash := self._paths.flash(self._scoring):
            scale, window = self._scoring.scale, self._scoring.window
            at_all, at_joined = flash.backward((queries, keys, values), scale, window, outputs, at_output)
            return at_all, self._settle(at_joined), None
        at_joined, at_queries, at_sinks = torch.zeros_like(joined, dtype=torch.float32), [], []
        pieces = at_output.split([len(output) for output in outputs])
        for (block, part), at_piece in zip(self._paths.split(queries, self._scoring), pieces, strict=True):
            at_part, at_keys, at_values, *rest = self._gradients(block, part, keys, values, sinks, at_piece)
            block.add_to(at_joined[0], at_keys)
            block.add_to(at_joined[1], at_values)
            at_queries.append(at_part)
            at_sinks += rest
        return torch.cat(at_queries, 1), self._settle(at_joined), torch.stack(at_sinks).sum(0) if at_sinks else None

    def _gradients(
        self, block: Block, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, at_output: Tensor
    ) -> Sequence[Tensor]:
        inputs, replay = (queries, block.take(keys), block.take(values)), self._replays.pop(0)
        if self._paths.takes_products(self._scoring):
            return products.backward(block, *inputs, self._scoring.scale, at_output)
        output, leaves = self._traced(block, [*inputs, sinks], replay)
        return torch.autograd.grad(output, leaves, at_output)

    def _traced(
        self, block: Block, inputs: Sequence[Any], mode: AbstractContextManager[Any]
    ) -> tuple[Tensor, list[Tensor]]:
        """The block's output, in a graph of its own, and that graph's leaves."""
        leaves: list[Any] = [part if part is None else part.detach().requires_grad_() for part in inputs]
        kernel = self._paths.kernel(block, self._scoring)
        with torch.enable_grad(), mode:
            return kernel(*leaves), [leaf for leaf in leaves if leaf is not None]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(state: Any, attention: RunAttention, queries: Tensor, own: Tensor, sinks: Tensor | None) -> Tensor:
        state.attention = attention
        state.save_for_backward(queries, own, sinks)
        with torch.autocast(queries.device.type, enabled=False):
            return attention.forward(queries, own, sinks)

    @staticmethod
    def backward(state: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        fit_threads(gradient.device)
        return None, *state.attention.backward(*state.saved_tensors, gradient)


def _drop(_: Any) -> Any:
    return None
