"""The default kind of sandbox: the first that works on this machine."""

import logging
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from pkgutil import resolve_name

from longrein.core.errors import JobError
from longrein.core.sandbox import Runtime, SandboxConfig

log = logging.getLogger(__name__)

KINDS = {
    "bubblewrap": "longrein.sandboxes.bubblewrap:Bubblewrap",
    "docker": "longrein.sandboxes.docker:Docker",
    "apptainer": "longrein.sandboxes.apptainer:Apptainer",
}
"""In order of choice. Each is imported when its turn comes, since only Docker's code loads outside Linux."""


class Auto(SandboxConfig):
    """Bubblewrap, which starts fastest; else Docker; else Apptainer."""

    kind: str = "auto"

    def candidates(self) -> Iterator[SandboxConfig]:
        """These settings, as each kind that this operating system can have."""
        shared = {key: getattr(self, key) for key in self.model_fields_set - {"kind"}}
        for kind in KINDS if sys.platform == "linux" else ["docker"]:
            yield resolve_name(KINDS[kind])(kind=kind, **shared)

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
                    log.info("Passed over %s", refusal)
                log.info("Sandboxes run on %s", candidate.kind)
                yield runtime
                return
        raise JobError("\n  ".join(["No sandbox works on this machine. Any one of these would do:", *refusals]))
