"""The object that owns a job's pods, so that the cluster removes them even if we are killed and never come back.

It is a Job that runs nothing, and that deletes itself at its deadline. While we live, we keep moving that deadline.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from longrein.core.errors import Fault
from longrein.sandboxes.kubernetes.api import Api, Refused
from longrein.system.background import in_background

log = logging.getLogger(__name__)

LABEL = "longrein.job"


class Owner:
    def __init__(self, api: Api, lease: float) -> None:
        self.name = f"longrein-{secrets.token_hex(5)}"
        """The name of the Job, the start of its pods' names, and the value of their LABEL."""
        self._api, self._lease = api, lease
        self._lock = asyncio.Lock()
        self._uid: str | None = None
        # The cluster's time goes on while a laptop sleeps, and the monotonic clock does not.
        self._made = self._renewed = time.time()

    async def reference(self) -> dict[str, str]:
        """Return the entry for a pod's `ownerReferences`. The deadline is moved if that is due."""
        async with self._lock:
            while not self._uid or time.time() - self._renewed >= self._lease / 5:
                await self._renew()
        return {"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": self._uid}

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(self._lease / 20)
            try:
                await self.reference()
            except Fault as error:
                log.warning("Cannot renew the Job %s, without which the cluster removes our pods: %s", self.name, error)

    async def _renew(self) -> None:
        now = time.time()
        deadline = {"activeDeadlineSeconds": math.ceil(max(now - self._made, 0) + self._lease)}
        try:
            job = await self._api.request("PATCH", f"{self._api.jobs}/{self.name}", {"spec": deadline})
        except Refused as refusal:
            if refusal.status != 404:
                raise
            self._made, job = now, await self._api.create(self._api.jobs, self._manifest())
        self._uid, self._renewed = job and job["metadata"]["uid"], now

    def _manifest(self) -> dict[str, object]:
        never_run = {"restartPolicy": "Never", "containers": [{"name": "none", "image": "none"}]}
        spec = {"parallelism": 0, "activeDeadlineSeconds": math.ceil(self._lease), "ttlSecondsAfterFinished": 0}
        metadata = {"name": self.name, "labels": {LABEL: self.name}}
        return {"metadata": metadata, "spec": {**spec, "template": {"spec": never_run}}}


@asynccontextmanager
async def open_owner(api: Api, lease: float) -> AsyncIterator[Owner]:
    owner = Owner(api, lease)
    try:
        await owner.reference()
        async with in_background(owner.keep()):
            yield owner
    finally:
        await api.delete(f"{api.jobs}/{owner.name}", patience=20)
