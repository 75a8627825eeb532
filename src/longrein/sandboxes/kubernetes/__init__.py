"""Sandboxes as pods. All that passes between us and a pod goes over one `exec`, so no route need lead back to us."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field

from longrein.core.errors import Fault, JobError
from longrein.core.settings import MayChange
from longrein.sandboxes.commands import allow_many_descriptors
from longrein.sandboxes.kubernetes.api import open_api
from longrein.sandboxes.kubernetes.images import RegistryImages, require_skopeo
from longrein.sandboxes.kubernetes.owner import open_owner
from longrein.sandboxes.kubernetes.pods import Pods
from longrein.sandboxes.kubernetes.runtime import KubernetesRuntime, check_rights
from longrein.sandboxes.remote.images import RemoteConfig
from longrein.sandboxes.scratch import open_scratch
from longrein.system.background import in_background
from longrein.system.extras import require_extra


def _can_be_merged(pod: dict[str, Any]) -> dict[str, Any]:
    for key in ("hostNetwork", "hostPID"):
        if pod.get(key):
            raise ValueError(f"{key} cannot be set, since longrein would take the node's for the sandbox's own")
    containers = pod.get("containers", [])
    if not isinstance(containers, list) or not all(isinstance(each, dict) and "name" in each for each in containers):
        raise ValueError("containers must be a list, each with a name; ours are named files and programs")
    return pod


class Kubernetes(RemoteConfig):
    """The cluster is that of your kubeconfig, or else the one that longrein itself runs in."""

    kind: str = "kubernetes"
    context: MayChange[str | None] = None
    """The kubeconfig's context. The default is its current one."""
    namespace: MayChange[Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")] | None] = None
    """The namespace for the pods. The default is the context's, or that of the pod that longrein runs in."""
    registry: MayChange[Annotated[str, Field(pattern=r"^[\w.-]+(:\d+)?(/[a-z0-9._-]+)+$")] | None] = None
    """The repository to push built images to, such as `registry.example.org/team/sandboxes`. Each becomes a tag."""
    pod: MayChange[Annotated[dict[str, Any], AfterValidator(_can_be_merged)]] = {}
    """What to merge into each pod's `spec`, such as `nodeSelector`, `tolerations` or `imagePullSecrets`."""

    lease: ClassVar[float] = 300
    """For how many seconds the pods outlive a trainer that was killed."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[KubernetesRuntime]:
        require_extra("kubernetes", "kubernetes_asyncio", "sandbox.kind=kubernetes")
        allow_many_descriptors()
        async with AsyncExitStack() as stack:
            api = await stack.enter_async_context(open_api(self.context, self.namespace))
            try:
                require_skopeo()
                await check_rights(api)
                owner = await stack.enter_async_context(open_owner(api, self.lease))
            except Fault as error:
                raise JobError(f"No sandbox starts in {api}: {error}") from error
            pods = Pods(api, owner, self.start_timeout)
            await stack.enter_async_context(in_background(pods.watch()))
            scratch = await stack.enter_async_context(open_scratch(self.scratch, self.kind))
            yield KubernetesRuntime(self, self.pod, api, pods, RegistryImages(self, scratch, self.registry))
