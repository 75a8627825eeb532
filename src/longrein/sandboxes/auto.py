"""The default kind of sandbox: the first that works on this machine."""

import logging
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager

from longrein.core.errors import JobError
from longrein.core.sandbox import Runtime, SandboxConfig
from longrein.sandboxes.apptainer import Apptainer
from longrein.sandboxes.bubblewrap import Bubblewrap
from longrein.sandboxes.docker import Docker

log = logging.getLogger(__name__)


class Auto(SandboxConfig):
    """The first kind that works: bubblewrap, which starts fastest, then Docker, then Apptainer."""

    kind: str = "auto"

    def candidates(self) -> Iterator[SandboxConfig]:
        """Return these settings as each kind that this operating system supports, in order of choice."""
        shared = {key: getattr(self, key) for key in self.model_fields_set - {"kind"}}
        kinds = (Bubblewrap, Docker, Apptainer) if sys.platform == "linux" else (Docker,)
        return (kind(**shared) for kind in kinds)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Runtime]:
        refusals = []
        async with AsyncExitStack() as stack:
            for candidate in self.candidates():
                try:
                    runtime = await stack.enter_async_context(candidate.open())
                except JobError as error:
                    refusals.append(f"{candidate.kind}: {error}")
                    continue
                for refusal in refusals:
                    log.info("Skipped a kind of sandbox that does not work here, %s", refusal)
                log.info("Sandboxes run on %s", candidate.kind)
                yield runtime
                return
        raise JobError("\n  ".join(["No sandbox works on this machine. Any one of these would do:", *refusals]))
