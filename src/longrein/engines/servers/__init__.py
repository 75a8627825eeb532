"""Inference servers as engines. longrein uses their stock HTTP API, and syncs weights by files or by broadcast."""

import asyncio
import hashlib
import os
import shutil
import sys
from abc import abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import ClassVar, Literal, Self

import aiohttp
from pydantic import NonNegativeInt, PositiveInt, model_validator

from longrein.core.engine import Engine, EngineConfig, Model
from longrein.core.errors import InputError
from longrein.core.sandbox import Variables, assigned
from longrein.core.settings import LocalPath, MayChange, OneOrMany, PathOrName, Seconds, Url
from longrein.engines.servers.api import Api, Http
from longrein.engines.servers.broadcast import check_same_version
from longrein.engines.servers.launch import ServerProcess, device_ids, device_variables, free_ports
from longrein.engines.servers.pool import Pool
from longrein.engines.servers.replica import Replica

_LAUNCH_KEYS = {"replicas", "tensor_parallel", "devices", "args", "env", "python"}
_MIN_FREE_SHARE = 0.15


class Servers(EngineConfig):
    urls: MayChange[OneOrMany[Url]] = ()
    """The URLs of servers that are already running. If there are none, longrein starts its own."""
    replicas: MayChange[PositiveInt] = 1
    """Data parallelism: the number of servers to start."""
    tensor_parallel: MayChange[PositiveInt] = 1
    """Tensor parallelism: the number of devices for each server."""
    devices: MayChange[OneOrMany[NonNegativeInt]] = ()
    """The servers' device ids, among those that longrein sees. The default is the last ones, since the learner takes
    the first. A server that is colocated with the learner sleeps during each update."""
    args: MayChange[OneOrMany[str]] = ()
    """Extra command-line flags for each server. They come after longrein's own."""
    env: MayChange[Variables] = []
    """Extra environment variables for each server, as NAME=value."""
    python: MayChange[PathOrName | None] = None
    """The Python that has the engine installed. Use a separate one, since engines pin torch and transformers."""
    transfer: MayChange[Literal["files", "broadcast"]] = "files"
    """Weight sync: `files` goes through `folder`, and `broadcast` sends a layer at a time over NCCL. Adapters,
    colocated servers and servers that rejoin always take files."""
    folder: MayChange[LocalPath | None] = None
    """The folder for weight sync, which holds at most two versions. The servers must see it at the same path. The
    default is the run folder, and /dev/shm is the fastest on one machine."""
    timeout: MayChange[Seconds] = 1800
    """The seconds to wait for a reply, for a server to start or load weights, or for one to return if all are lost."""

    takes_images: ClassVar[bool] = True
    nccl_library_variable: ClassVar[str | None] = None
    """The variable that names the NCCL library for a broadcast, if the engine has one."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for key in self.model_dump(include=_LAUNCH_KEYS, exclude_defaults=True) if self.urls else ():
            raise ValueError(f"{key} is for servers that longrein starts, so it cannot go with urls")
        needed = self.replicas * self.tensor_parallel
        if self.devices and len(self.devices) != needed:
            raise ValueError(f"devices must name {needed}: replicas times tensor_parallel")
        return self

    @abstractmethod
    def api(self, http: Http) -> Api: ...

    @abstractmethod
    def command(self, model: Model, dtype: str, port: int) -> tuple[Sequence[str], Mapping[str, str]]:
        """Return the interpreter's arguments, and variables.

        `model.colocation` is set only if this server shares a device.
        """

    @property
    def servers(self) -> int:
        return len(self.urls) or self.replicas

    @property
    def broadcasts(self) -> bool:
        return self.transfer == "broadcast"

    @asynccontextmanager
    async def open(self, model: Model) -> AsyncIterator[Engine]:
        assert model.out
        digest = hashlib.sha256(bytes(model.out)).hexdigest()[:12]
        folder = self.folder / f"longrein-{digest}" if self.folder else model.out / "weights"
        shutil.rmtree(folder, ignore_errors=True)
        async with AsyncExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            planned = await asyncio.to_thread(self._processes, model)
            processes = [await stack.enter_async_context(process.running()) for process in planned]
            # A server may close an idle connection just as we use it, which would look like its loss.
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
            session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
            servers: dict[str, ServerProcess | None] = {**dict.fromkeys(self.urls), **{p.url: p for p in processes}}
            replicas = [Replica(self.api(Http(session, url, self.timeout)), model, p) for url, p in servers.items()]
            async with Pool(replicas, model, folder, self.timeout, self.broadcasts).running() as pool:
                yield pool

    def _processes(self, model: Model) -> list[ServerProcess]:
        if self.urls:
            return []
        from longrein.models.device import ALLOCATOR_VARIABLES, choose  # imports torch

        assert model.out
        if not (python := shutil.which(self.python or sys.executable)):
            raise InputError(f"engine.python: there is no program {self.python}")
        device, dtype = choose(model.device, model.precision)
        taken = device_ids(device.type, self.devices, self.replicas, self.tensor_parallel)
        processes = []
        for number, (ids, port) in enumerate(zip(taken, free_ports(self.replicas), strict=True)):
            shared = model.colocation if model.colocation and set(ids) & set(model.colocation.devices) else None
            if shared and shared.spare < _MIN_FREE_SHARE:
                raise InputError(
                    f"engine: a server shares device {min(set(ids) & set(shared.devices))} with the learner, "
                    "whose weights and optimiser state leave no room there. "
                    "Take learner.lora, or name another device in engine.devices"
                )
            arguments, variables = self.command(
                replace(model, colocation=shared), str(dtype).removeprefix("torch."), port
            )
            if shared:  # Sleep mode needs fixed segments, whatever the user has set for the trainer.
                inherited = {name: os.environ[name] for name in ALLOCATOR_VARIABLES if name in os.environ}
                variables = {**variables, **{name: _without_expansion(value) for name, value in inherited.items()}}
            variables = {**variables, **device_variables(device.type, ids), **assigned(self.env)}
            log = model.out / f"{self.kind}-{number}.txt"
            command = [python, *arguments, *self.args]
            processes.append(ServerProcess(command, variables, port, log, colocated=bool(shared)))
        broadcasts = self.broadcasts and not model.lora_rank and not all(p.colocated for p in processes)
        if broadcasts and device.type == "cuda":
            check_same_version(python, assigned(self.env), self.nccl_library_variable)
        return processes


def _without_expansion(settings: str) -> str:
    """Return the settings of torch's allocator, less `expandable_segments`."""
    return ",".join(setting for setting in settings.split(",") if "expandable_segments" not in setting)
