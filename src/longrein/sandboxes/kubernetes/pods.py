"""A job's pods: making one, waiting until it runs, and reading from its status why it has ended."""

import asyncio
import itertools
import logging
import re
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from longrein.core.errors import Fault
from longrein.core.sandbox import SandboxLost
from longrein.sandboxes.kubernetes.api import Api, Refused
from longrein.sandboxes.kubernetes.manifest import FILES, PROGRAMS
from longrein.sandboxes.kubernetes.owner import LABEL, Owner
from longrein.sandboxes.kubernetes.room import Place, Room

log = logging.getLogger(__name__)

STATUS_LAG = 60.0
"""For how many seconds after a pod's stream has broken its status may yet tell why."""
_LOOK_AGAIN = 20.0
"""A watch can miss a change, so one who waits this long for it asks."""
_NEW_NODE = 600.0
"""The seconds that an autoscaler may take to bring a node."""

_NO_ROOM = re.compile(r"exceeded quota|status unknown for quota")
_QUOTA_IS_TOO_SMALL = re.compile(r"used: (?:[^=, ]+=0,)+ limited")
_OWN_DISK = re.compile(r"exceed(?:s|ed) (?:the|its) .*limit")
_PULLING = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_FOR_GOOD = re.compile(r"not found|denied|unauthorized|forbidden|for platform|manifest unknown|credentials|x509")


class Limit(NamedTuple):
    seconds: float
    key: str


def _is_ours(container: str) -> bool:
    return container.partition("-")[0] in (FILES, PROGRAMS)


class Pod:
    def __init__(self, api: Api, name: str) -> None:
        self.name = name
        self.path = f"{api.pods}/{name}"
        self.node: str | None = None
        self.status: Mapping[str, Any] = {}
        self._api = api
        self._is_deleted = False
        self._changed = asyncio.Event()
        self._ending: asyncio.Task[Exception] | None = None

    def update(self, pod: Mapping[str, Any] | None, *, gone: bool = False) -> None:
        if pod:
            self.node, self.status = pod["spec"].get("nodeName"), pod.get("status", {})
        self._is_deleted |= gone or not pod or "deletionTimestamp" in pod["metadata"]
        self._changed.set()

    async def changes(self, seconds: float = _LOOK_AGAIN) -> None:
        """Wait until its status may have changed."""
        try:
            await asyncio.wait_for(self._changed.wait(), seconds)
        except TimeoutError:
            try:
                self.update(await self._api.request("GET", self.path, patience=0))
            except Fault as error:
                if isinstance(error, Refused) and error.status == 404:
                    self.update(None)
        self._changed.clear()

    def condition(self, kind: str) -> Mapping[str, str]:
        return next((each for each in self.status.get("conditions", ()) if each["type"] == kind), {})

    def containers(self, state: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """Yield the name of each of our containers that is in this state, with the details."""
        for container in self.status.get("containerStatuses", ()):
            if _is_ours(container["name"]) and state in container.get("state", ()):
                yield container["name"], container["state"][state]

    @property
    def ran_out_of_memory(self) -> bool:
        return any(ended.get("reason") == "OOMKilled" for _, ended in self.containers("terminated"))

    def disruption(self) -> Fault | None:
        """Return what the cluster has done to it, unless that was for passing one of its own limits."""
        if self.ran_out_of_memory or self._wrote_too_much:
            return None
        if (target := self.condition("DisruptionTarget")).get("status") == "True":
            return Fault(f"the cluster took its pod away: {target.get('message') or target.get('reason')}")
        if self._is_deleted:
            return Fault("its pod was deleted")
        if self.status.get("phase") == "Failed" and self.status.get("reason"):
            return Fault(f"its pod failed: {self.status['reason']}: {self.status.get('message')}")
        return None

    async def ending(self, exit: str | None) -> Exception:
        """Return why its stream has broken, once its status tells. `exit` has the bridge's last words, if it ended."""
        self._ending = self._ending or asyncio.create_task(self._await_ending(exit))
        ending = await asyncio.shield(self._ending)
        return type(ending)(*ending.args)

    def close(self) -> None:
        if self._ending:
            self._ending.cancel()

    @property
    def _wrote_too_much(self) -> bool:
        return self.status.get("reason") == "Evicted" and bool(_OWN_DISK.search(self.status.get("message", "")))

    async def _await_ending(self, exit: str | None) -> Exception:
        with suppress(TimeoutError):
            async with asyncio.timeout(STATUS_LAG):
                while not (ending := self._end()):
                    await self.changes(STATUS_LAG / 4)
                return ending
        if exit and await self._has_a_sound_node():
            return SandboxLost(f"the sandbox ended: {exit}")
        return Fault(f"its node {self.node} was lost, or the connection to it was")

    async def _has_a_sound_node(self) -> bool:
        """A node that shuts down kills the bridge too, and may never report it.

        On a sound one, only a lack of memory or processes ends the bridge, though the runtime may not give that reason.
        """
        if ended := dict(self.containers("terminated")).get(PROGRAMS):
            return bool(ended.get("exitCode") == 137 and ended.get("reason") == "Error")
        with suppress(Fault):
            await (await self._api.exec(self.name, PROGRAMS, ["true"])).close()
            return True
        return False

    def _end(self) -> Exception | None:
        if self.ran_out_of_memory:
            return SandboxLost("the sandbox ended: it ran out of memory (sandbox.memory)")
        if self._wrote_too_much:
            return SandboxLost(f"the sandbox ended: it wrote too much (sandbox.disk): {self.status['message']}")
        return self.disruption()


class Pods:
    def __init__(self, api: Api, owner: Owner, start_timeout: float) -> None:
        self._api, self._owner, self._start_timeout = api, owner, start_timeout
        self._pods: dict[str, Pod] = {}
        self._numbers = itertools.count(1)
        self._room = Room()
        self._not_pulled: dict[str, str] = {}

    async def watch(self) -> None:
        """Keep every pod's status up to date, over one connection."""
        while True:
            with suppress(Fault):
                async for event in self._api.watch(self._api.pods, f"{LABEL}={self._owner.name}"):
                    if pod := self._pods.get(event["object"].get("metadata", {}).get("name")):
                        pod.update(event["object"], gone=event["type"] == "DELETED")
            await asyncio.sleep(1)

    @asynccontextmanager
    async def running(self, spec: Mapping[str, Any], limit: Limit) -> AsyncIterator[Pod]:
        """Make a pod, and yield it once it runs. `limit` counts from when it has a node, and includes the pulls."""
        images = {container["name"]: container.get("image") for container in spec["containers"]}
        for image in self._not_pulled.keys() & images.values():
            raise Fault(self._not_pulled[image])
        pod = Pod(self._api, f"{self._owner.name}-{next(self._numbers)}")
        self._pods[pod.name] = pod
        with self._room.place() as place:
            try:
                await self._room.ask(place, lambda: self._create(pod, spec), self._start_timeout)
                await self._until_placed(pod, place)
                await self._until_running(pod, images, limit)
                yield pod
            finally:
                del self._pods[pod.name]
                pod.close()
                await self._api.delete(pod.path, patience=60)

    async def _create(self, pod: Pod, spec: Mapping[str, Any]) -> str | None:
        """Make the pod, or return why there is no room for it."""
        owners, labels = [await self._owner.reference()], {LABEL: self._owner.name}
        manifest = {"metadata": {"name": pod.name, "labels": labels, "ownerReferences": owners}, "spec": spec}
        try:
            await self._api.create(f"{self._api.pods}?fieldValidation=Strict", manifest)
        except Refused as refusal:
            cause = str(refusal).removeprefix(f'pods "{pod.name}" is forbidden: ')
            if _NO_ROOM.search(cause) and not _QUOTA_IS_TOO_SMALL.search(cause):
                return cause
            raise Fault(f"the cluster refuses its pod: {cause.replace(pod.name, 'longrein')}") from None
        return None

    async def _until_placed(self, pod: Pod, place: Place) -> None:
        while not pod.node:
            await pod.changes()
            if fault := pod.disruption():
                raise fault
            if not pod.node and (pod.condition("PodScheduled") or time.monotonic() - place.since > _NEW_NODE):
                cause = pod.condition("PodScheduled").get("message") or "no scheduler has placed its pod"
                self._room.note_wait(place, cause, _NEW_NODE)
        self._room.note_placed(place)

    async def _until_running(self, pod: Pod, images: Mapping[str, str], limit: Limit) -> None:
        events = f"kubectl get events --namespace {self._api.namespace} --field-selector involvedObject.name={pod.name}"
        deadline, cause = time.monotonic() + limit.seconds, f"`{events}` says why"
        while len(list(pod.containers("running"))) < sum(map(_is_ours, images)):
            if fault := pod.disruption():
                raise fault
            for name, ended in pod.containers("terminated"):
                raise Fault(f"the image {images[name]} does not run /bin/sh: {ended.get('message') or ended['reason']}")
            for name, waiting in pod.containers("waiting"):
                reason, message = waiting.get("reason"), waiting.get("message", "")
                if reason in _PULLING:
                    cause = f"the cluster cannot pull the image {images[name]}: {message}"
                    if reason in _PULLING[2:] or _FOR_GOOD.search(message.lower()):
                        raise Fault(self._not_pulled.setdefault(images[name], cause))
                elif message:
                    cause = message
            if time.monotonic() >= deadline:
                raise Fault(f"its pod did not start within {limit.seconds:g} s (sandbox.{limit.key}): {cause}")
            await pod.changes(min(_LOOK_AGAIN, deadline - time.monotonic()))
