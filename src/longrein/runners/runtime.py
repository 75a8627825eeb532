"""The sandbox runtime of a job."""

import os
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import NoReturn

from longrein.config.schema import Config
from longrein.core.errors import Fault
from longrein.core.sandbox import Blueprint, Runtime
from longrein.core.settings import as_list


def open_runtime(config: Config, needed: bool) -> AbstractAsyncContextManager[Runtime]:
    """A job that needs no sandbox runs on a machine that has none."""
    if not needed:
        return nullcontext(_NoRuntime())
    sources = [source for key in ("train", "val", "root") for source in as_list(getattr(config.env, key, None))]
    paths = [Path(source) for source in sources if isinstance(source, str | Path) and os.path.isabs(source)]
    hidden = [*config.sandbox.hide, config.out, *(path.parent if path.is_file() else path for path in paths)]
    return config.sandbox.model_copy(update={"hide": tuple(hidden)}).open()


class _NoRuntime:
    async def prepare(self, blueprint: Blueprint) -> None:
        self.start(blueprint)

    def start(self, blueprint: Blueprint) -> NoReturn:
        raise Fault("a sandbox was asked for, but neither the environment nor the agent has needs_sandbox")
