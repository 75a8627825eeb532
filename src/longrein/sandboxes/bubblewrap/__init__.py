"""Sandboxes made by bubblewrap: no daemon, no root, and a few milliseconds to start."""

import sys
from contextlib import AbstractAsyncContextManager

from longrein.core.errors import JobError
from longrein.core.sandbox import Runtime, SandboxConfig


class Bubblewrap(SandboxConfig):
    kind: str = "bubblewrap"

    def open(self) -> AbstractAsyncContextManager[Runtime]:
        if sys.platform != "linux":
            raise JobError("bubblewrap needs Linux; set sandbox.kind=docker")
        from longrein.sandboxes.bubblewrap.runtime import open_runtime

        return open_runtime(self)
