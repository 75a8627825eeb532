"""A stock transformers model, cut in two: a body from tokens to hidden states, and a head from those to logits."""

import copy
import logging
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils.logging import disable_progress_bar

from longrein.core.engine import Model
from longrein.core.errors import InputError
from longrein.models.architecture import (
    decoder_layers,
    length_matters,
    recurrent_layers,
    text_model_options,
    why_no_tree,
)
from longrein.models.attention import IMPLEMENTATION, Attend, AttentionScoring, Paths
from longrein.models.attention.blocks import Span
from longrein.models.device import fit_threads
from longrein.models.recurrent import Mix, Mixer, Scan, Segment, State
from longrein.models.tower import Tower, tower_of
from longrein.models.vision import multimodal_type, why_no_images


class Network:
    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype | None) -> None:
        """Load the model. Without a dtype, the weights keep that of their files."""
        self.device = device
        self.vocabulary = model.vocabulary
        self._fp32_lm_head = model.fp32_lm_head
        module, self.unexpected = _load(model, dtype)
        self._folder, self._tower = model.folder, tower_of(model)
        self.module = module.to(device).eval()  # eval: dropout and router noise stay off
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        self.buffers = {name: value for name, value in self.module.state_dict().items() if name not in parameters}
        first = {id(weight): name for name, weight in self.module.named_parameters()}
        self.tied = {name: first[id(weight)] for name, weight in parameters.items() if name != first[id(weight)]}
        self.config = self.module.config.get_text_config()
        self.length_matters = length_matters(self.config)
        self.attention_layers: list[int] = list(range(self.config.num_hidden_layers))
        self.empty_states: dict[Mixer, State] = {}
        """For each recurrent layer, the state before the first token. Only a model on the tree has these two."""
        with torch.no_grad():
            self._head = self._separate_head()
            self.why_no_tree = self._check_tree()
            """The reason that the model cannot take a tree, or None. One that can runs only through `forward_tree`."""

    @property
    def tower(self) -> Tower:
        """Raises InputError if the model cannot be given images."""
        if self.why_no_tree or not self._tower:
            raise self.no_images()
        return self._tower

    def share_tower(self, other: "Network") -> None:
        """Take the tower of another version of this model, which is the same, since it is never trained."""
        self._tower = other._tower

    def no_images(self) -> InputError:
        on_tree = f"images need the token tree, and {self.why_no_tree}"
        cause = on_tree if self._tower else why_no_images(multimodal_type(self._folder))
        return InputError(f"model: {self._folder} is given an image, but {cause}")

    def forward_tree(
        self, tokens: Tensor, positions: Tensor, attend: Attend, mix: Mix | None = None, features: Tensor | None = None
    ) -> Tensor:
        """Return hidden states [n, hidden] of tokens [n] at positions [n], or with M-RoPE [n, 3].

        Attention is left to `attend`, and recurrent layers to `mix`. A negative token's embedding is its row of
        `features` [n, hidden].
        """
        body = self.module.get_decoder()
        # Without a padding mask, transformers would wait for the device to look for packed sequences.
        mask = torch.ones_like(tokens[None], dtype=torch.bool)
        inputs = {"input_ids": tokens[None]}
        if features is not None:
            embedded = body.get_input_embeddings()(tokens.clamp(min=0))
            inputs = {"inputs_embeds": torch.where(tokens[:, None] < 0, features.to(embedded), embedded)[None]}
        position_ids = positions[None] if positions.ndim == 1 else positions.T[:, None]
        output = body(**inputs, attention_mask=mask, position_ids=position_ids, use_cache=False, attend=attend, mix=mix)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def forward_sequence(self, tokens: Tensor) -> Tensor:
        """Return the hidden states [n, hidden] of one sequence, with the model's own attention."""
        fit_threads(tokens.device)
        hidden: Tensor = (self.module.get_decoder() if self._head else self.module)(tokens[None], use_cache=False)[0][0]
        return hidden

    def head(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """Return the function from hidden states to fp32 logits [n, vocabulary], as in the model, without padding ids.

        It multiplies in `dtype`, and casts the output layer's weights once for all its calls.
        """
        head = self._head and self.with_output_layer(self._head, dtype)

        def logits(hidden: Tensor) -> Tensor:
            found: Tensor = head(inputs_embeds=hidden[None]).logits.squeeze(0) if head else hidden
            return found[:, : self.vocabulary].float()

        return logits

    def with_output_layer(self, module: nn.Module, dtype: torch.dtype) -> nn.Module:
        """Return the model or its head, with an output layer that multiplies in `dtype`, and heeds `fp32_lm_head`."""
        layer = self.module.get_output_embeddings()
        casts_itself = "forward" in vars(layer)  # as a compiled one does
        if type(layer) is not nn.Linear or ((casts_itself or layer.weight.dtype == dtype) and not self._fp32_lm_head):
            return module
        return _with_part(module, layer, OutputLayer(layer, dtype, fp32=self._fp32_lm_head))

    @contextmanager
    def checkpointing(self, wanted: bool) -> Iterator[None]:
        """Checkpoint each layer's gradient. transformers' own way needs training mode, which switches on dropout."""
        layers = decoder_layers(self.module) if wanted else []
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward

    def save(self, folder: Path, weights: Mapping[str, Tensor], tied: Container[str]) -> None:
        """Write these weights, by its parameters' names, as transformers does. Of the tied ones, only `tied`."""
        copies = {
            name: weights[first].clone() for name, first in self.tied.items() if name in tied and first in weights
        }
        self.module.save_pretrained(folder, state_dict={**self.buffers, **weights, **copies})

    def as_published(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """Return what `save` would write of these, with each tied weight under all its names.

        They stay on the device.
        """
        cast = {name: t.to(self.device, t.dtype if name in self.buffers else dtype) for name, t in weights.items()}
        cast |= {name: cast[first] for name, first in self.tied.items() if first in cast}
        return dict(revert_weight_conversion(self.module, cast))

    def _separate_head(self) -> nn.Module | None:
        """Return the model's own forward around a body that does nothing. Without it, logits serve as hidden states."""
        body, states = self.module.get_decoder(), []
        head = _with_part(self.module, body, _NoBody())
        # Both start from the same hidden states, since a kernel of the body may not repeat itself bit for bit.
        with body.register_forward_hook(lambda _, __, output: states.append(output[0])):
            expected = self.module(self._probe(4)[None], use_cache=False).logits
        try:
            return head if torch.equal(head(inputs_embeds=states[0]).logits, expected) else None
        except (AttributeError, IndexError, TypeError, ValueError, RuntimeError):
            return None

    def _check_tree(self) -> str | None:
        if reason := why_no_tree(self.module.config):
            return reason
        if not self._head:
            return "its output layer cannot be run alone"
        own = self.module.config._attn_implementation
        layers = list[int]()
        mixers = [Mixer(layer) for layer in recurrent_layers(self.module)]
        tokens = self._probe(8)
        spans = [Span(np.arange(5), 5), Span(np.array([0, 1, 5, 6, 7]), 3)]
        scan = Scan([Segment(-1, 1, 2), Segment(1, 4, 3), Segment(1, 7, 3)], {1, 7}, self.device)
        states = {mixer: dict[int, State]() for mixer in mixers}
        expected = torch.cat([self.forward_sequence(tokens[span.path])[-span.new :] for span in spans]).float()
        self.module.set_attn_implementation(IMPLEMENTATION)
        paths = Paths(spans, self.device)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: AttentionScoring) -> Tensor:
            layers.append(layer)
            return paths.forward([queries, keys, values], scoring)[0]

        hidden = self.forward_tree(tokens, paths.positions, attend, lambda m, h: scan(m.step, h, states[m]))
        tolerance = 1e-3 if hidden.dtype == torch.float32 else 0.25
        if not all(states.values()) or (hidden - expected).norm() > tolerance * expected.norm():
            self.module.set_attn_implementation(own)
            return "a trial on a small tree differed from the model's own forward pass"
        self.attention_layers = layers
        self.empty_states = {m: {name: torch.zeros_like(part) for name, part in states[m][7].items()} for m in mixers}
        return None

    def _probe(self, length: int) -> Tensor:
        return torch.linspace(self.vocabulary // 8, self.vocabulary // 2, length, device=self.device).long()


def _with_part(module: nn.Module, old: nn.Module, new: nn.Module) -> nn.Module:
    """Return a shallow copy, with one of its children replaced."""
    module = copy.copy(module)
    module._modules = {name: new if part is old else part for name, part in module._modules.items()}
    return module


class _NoBody(nn.Module):
    def forward(self, *, inputs_embeds: Any, **_: Any) -> MoeModelOutputWithPast:
        return MoeModelOutputWithPast(last_hidden_state=inputs_embeds)


def _load(model: Model, dtype: torch.dtype | None) -> tuple[Any, set[str]]:
    """Load the model. Also return the names of the tensors that it has no place for."""
    disable_progress_bar()
    try:
        options = text_model_options(model.folder)
        with _without_load_report() if options else nullcontext():
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                model.folder, dtype=dtype or "auto", output_loading_info=True, trust_remote_code=False, **options
            )
    except Exception as error:
        raise InputError(f"model: cannot load {model.folder}: {str(error).partition(chr(10))[0]}") from error
    module, report = loaded
    if report["missing_keys"]:
        raise InputError(f"model: the weights in {model.folder} lack {min(report['missing_keys'])}")
    if getattr(module.config.get_text_config(), "attn_logit_softcapping", None):
        module.set_attn_implementation("eager")  # SDPA would drop the cap
    module.config.get_text_config().output_router_logits = False
    return module, report["unexpected_keys"]


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers would warn of each tensor of the vision tower, which is left out on purpose."""
    logger, is_other = logging.getLogger("transformers.modeling_utils"), lambda said: "LOAD REPORT" not in str(said.msg)
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


class OutputLayer(nn.Module):
    """The LM head's linear layer, with its weights cast once, and with logits in fp32 if those are wanted."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, *, fp32: bool) -> None:
        super().__init__()
        self.weight = layer.weight.to(dtype)
        self.bias = layer.bias
        self._widens = fp32 and dtype != torch.float32

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.weight.dtype)
        if not self._widens:
            return nn.functional.linear(hidden, self.weight, self.bias)
        product: Tensor = _Unrounded.apply(hidden.flatten(0, -2), self.weight)  # type: ignore[no-untyped-call]
        product = product.view(*hidden.shape[:-1], -1)
        return product if self.bias is None else product + self.bias


class _Unrounded(torch.autograd.Function):
    """A bf16 product whose fp32 sums are not rounded. On a GPU that costs no more than the rounded one."""

    @staticmethod
    def forward(state: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        state.save_for_backward(hidden, weight)
        with torch.autocast(hidden.device.type, enabled=False):
            if hidden.is_cuda and "dtype" in torch.ops.aten.mm.overloads():  # from torch 2.8 on
                return torch.mm(hidden, weight.T, out_dtype=torch.float32)
            return hidden.float() @ weight.float().T

    @staticmethod
    def backward(state: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight = state.saved_tensors
        gradient = gradient.to(weight.dtype)
        return gradient @ weight, gradient.T @ hidden if state.needs_input_grad[1] else None
