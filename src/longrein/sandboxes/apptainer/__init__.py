"""Sandboxes made by Apptainer, which clusters have where they allow no Docker."""

import sys
from contextlib import AbstractAsyncContextManager

from longrein.core.errors import JobError
from longrein.core.sandbox import Runtime, SandboxConfig


class Apptainer(SandboxConfig):
    kind: str = "apptainer"

    def open(self) -> AbstractAsyncContextManager[Runtime]:
        if sys.platform != "linux":
            raise JobError("Apptainer needs Linux; set sandbox.kind=docker")
        from longrein.sandboxes.apptainer.runtime import open_runtime

        return open_runtime(self)
