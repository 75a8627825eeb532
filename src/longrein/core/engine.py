"""What an engine does: tokens in; tokens, logprobs and weight versions out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from longrein.core.errors import Fault
from longrein.core.images import PromptImage
from longrein.core.settings import Settings
from longrein.core.tokens import Tokens

Device = Literal["auto", "cpu", "cuda", "mps", "npu"]
Precision = Literal["auto", "bf16", "fp32"]

_LEAST_LOGPROB = -1000.0
"""No sampler draws a token this unlikely. Servers write such a number where they have none."""


@dataclass(frozen=True)
class Colocation:
    """A learner on this machine's accelerators. An engine that shares one of them sleeps while the learner works."""

    devices: tuple[int, ...]
    spare: float
    """The share of each device's memory that the learner leaves free between its steps."""


@dataclass(frozen=True)
class Model:
    """A model on disk, and how to run it."""

    folder: Path
    vocabulary: int
    """The ids that the tokenizer knows. An output layer may be wider, and the rest is padding."""
    context: int
    """The most tokens in a call, prompt and reply together."""
    device: Device = "auto"
    precision: Precision = "auto"
    out: Path | None = None
    """The job's folder, for an engine's own files."""
    lora_rank: int | None = None
    """If new weights come as an adapter to this model."""
    fp32_lm_head: bool = False
    """Whether logits are computed in fp32."""
    colocation: Colocation | None = None
    lora_targets: tuple[str, ...] = ()
    """The linear layers that the adapter changes. Empty stands for the default ones."""
    processor_args: Mapping[str, Any] = field(default_factory=dict)
    """The settings of its image processor that differ from those in its files."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    """0 is greedy decoding."""
    top_p: float = 1.0
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop_texts: tuple[str, ...] = ()
    episode: int = 0
    """The same for calls that are likely to share a prefix."""
    images: Sequence[PromptImage] = ()
    """The images in the prompt. Only an engine that `takes_images` is given any."""

    def ends_with_text(self, ids: Sequence[int], decode: Callable[[Sequence[int]], str]) -> bool:
        """No token is shorter than a byte, so a stop text lies within as many tokens as it has bytes."""
        return any(text in decode(ids[-len(text.encode()) - 1 :]) for text in self.stop_texts)


@dataclass(frozen=True, eq=False)
class Sample:
    """A reply, with the token that ended it. Logprobs are at the sampling temperature, before top-p."""

    ids: Tokens
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int32]
    """For each token, the number of steps that its weights had taken."""

    def __post_init__(self) -> None:
        if not 0 < len(self.ids) == len(self.logprobs) == len(self.versions):
            raise Fault(
                f"the engine gave {len(self.ids)} ids, {len(self.logprobs)} logprobs and {len(self.versions)} versions"
            )
        impossible = self.logprobs[~((self.logprobs > _LEAST_LOGPROB) & (self.logprobs <= 0))]
        if len(impossible):
            raise Fault(f"the engine gave a sampled token the logprob {impossible[0]}")


class Unsampled(Sample):
    """A reply that a chat backend gave. It has no logprobs and no versions."""

    def __post_init__(self) -> None:
        pass

    @classmethod
    def of(cls, ids: Tokens) -> "Unsampled":
        return cls(ids, np.empty(0, np.float32), np.empty(0, np.int32))


@dataclass(frozen=True)
class Unmerged:
    """A model with LoRA, in its two parts. Rounding their sum to bf16 would lose most of a small update."""

    base: Mapping[str, Any]
    """The same in every version."""
    adapter: Mapping[str, Any]
    """For each adapted layer, `LAYER.down` [rank, inputs] and `LAYER.up` [outputs, rank], which includes the scale."""


@dataclass(frozen=True)
class Weights:
    """A handle to the learner's weights. It holds until the learner's next `optim_step`."""

    version: int
    tensors: Mapping[str, Any]
    """With any adapter merged in."""
    write: Callable[[Path], None] | None = None
    """Saves them as a model's folder, or with LoRA as an adapter's. Once they no longer hold, it does nothing."""
    send: Callable[[Callable[[Iterator[Mapping[str, Any]]], Any]], Any] | None = None
    """Runs a function where the weights are, and gives its result. It gets them a layer at a time, under the
    checkpoint's names, and must be picklable."""
    unmerged: Unmerged | None = None
    """With LoRA, what an engine in bf16 must take in place of `tensors`."""


class Engine(Protocol):
    async def generate(self, prompt: Tokens, sampling: Sampling) -> Sample:
        """Cancelling stops the generation. Raises Fault if the engine is lost."""

    async def update(self, weights: Weights) -> None:
        """Sample from these weights from now on, also in replies under way."""


@runtime_checkable
class Sleeper(Protocol):
    """An Engine that can give a colocated learner its memory."""

    async def sleep(self) -> None:
        """Free what it holds on the learner's devices. Replies there wait for the next `update`, which wakes it."""


class EngineConfig(Settings, ABC):
    """The `engine` section."""

    kind: str

    takes_images: ClassVar[bool] = False
    """Whether it reads `Sampling.images`. If not, the model gets a note in place of each image."""

    @abstractmethod
    def open(self, model: Model) -> AbstractAsyncContextManager[Engine]:
        """Start an engine on the model's own weights, as version 0."""

    @property
    def servers(self) -> int:
        """The number of inference servers behind the engine."""
        return 0

    @property
    def broadcasts(self) -> bool:
        """Whether its servers take new weights straight from the learner's ranks."""
        return False

    @property
    def probes(self) -> int:
        """The number of replies that the logprob check compares with the learner before training."""
        return 2 * self.servers

    def untempered_fix(self) -> str:
        """Say how to fix a server whose logprobs ignore the sampling temperature."""
        return ""
