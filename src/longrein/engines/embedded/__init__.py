"""An engine in the trainer's own process, on a stock transformers model."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import ClassVar

from pydantic import ByteSize, PositiveInt

from longrein.core.engine import Engine, EngineConfig, Model
from longrein.core.settings import MayChange
from longrein.system.background import in_own_thread


class Embedded(EngineConfig):
    kind: str = "embedded"
    max_batch: MayChange[PositiveInt] = 64
    """Replies that are sampled together."""
    cache: MayChange[ByteSize | None] = None
    """Memory for the KV cache. By default three quarters of the accelerator's free memory, and on a CPU an eighth
    of the machine's, up to 4GiB. It is raised to hold one whole context."""

    takes_images: ClassVar[bool] = True

    @property
    def probes(self) -> int:
        return 2

    @asynccontextmanager
    async def open(self, model: Model) -> AsyncIterator[Engine]:
        from longrein.engines.embedded.engine import EmbeddedEngine  # reading a config must not import torch

        engine = await in_own_thread(EmbeddedEngine, model, self.max_batch, self.cache)
        async with engine.running():
            yield engine
