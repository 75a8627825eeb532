"""Requests to a cluster's API server. One that is throttled, or meets a passing failure, is made again."""

import asyncio
import json
import logging
import os
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import yaml

from longrein.core.errors import Fault, JobError

log = logging.getLogger(__name__)

T = TypeVar("T")

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
PATIENCE = 600.0
"""For how many seconds a request is made again. Being throttled does not count."""
_TIMEOUT = 70.0
"""The server itself gives up on a request after a minute."""
_AT_ONCE = 32


class Refused(Fault):
    def __init__(self, status: int, body: bytes, headers: Mapping[str, str] | None) -> None:
        said: Any = {}
        with suppress(ValueError):
            said = dict(json.loads(body))
        super().__init__(said.get("message") or f"the API server answered with status {status}")
        self.status = status
        self.reason = said.get("reason")
        wait = (headers or {}).get("Retry-After", "")
        self.retry_after = int(wait) if wait.isdecimal() else 0


class Api:
    def __init__(self, client: Any, namespace: str, log_in: Callable[[], Awaitable[object]]) -> None:
        self.namespace = namespace
        self.pods = f"/api/v1/namespaces/{namespace}/pods"
        self.jobs = f"/apis/batch/v1/namespaces/{namespace}/jobs"
        self.host: str = client.configuration.host
        self._settings = client.configuration
        self._session: aiohttp.ClientSession = client.rest_client.pool_manager
        self._log_in, self._logging_in = log_in, asyncio.Lock()
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._was_throttled = False

    def __str__(self) -> str:
        return f"the namespace {self.namespace} of {self.host}"

    async def request(self, method: str, path: str, body: object = None, *, patience: float = PATIENCE) -> Any:
        async def attempt(options: dict[str, Any]) -> Any:
            options["headers"]["Content-Type"] = f"application/{'merge-patch+json' if method == 'PATCH' else 'json'}"
            data = None if body is None else json.dumps(body)
            async with self._session.request(method, self.host + path, data=data, **options) as response:
                if not response.ok:
                    raise Refused(response.status, await response.read(), response.headers)
                return await response.json()

        return await self._insist(attempt, patience)

    async def create(self, path: str, body: object) -> Any:
        """An attempt that seems to fail may succeed. The object has a name, so it is made once; then this is None."""
        try:
            return await self.request("POST", path, body)
        except Refused as refusal:
            if refusal.reason != "AlreadyExists":
                raise
            return None

    async def delete(self, path: str, *, patience: float) -> None:
        with suppress(Fault, TimeoutError):  # The owner's deadline removes what is left.
            async with asyncio.timeout(patience):
                await self.request("DELETE", path, {"propagationPolicy": "Background"})

    async def exec(self, pod: str, container: str, command: Sequence[str]) -> aiohttp.ClientWebSocketResponse:
        query = [("container", container), *((stream, "true") for stream in ("stdin", "stdout", "stderr"))]
        query += [("command", word) for word in command]

        async def attempt(options: dict[str, Any]) -> Any:
            # The API server passes this version on as it is, so our pings are answered by the node.
            url, protocols = f"{self.host}{self.pods}/{pod}/exec", ["v4.channel.k8s.io"]
            try:
                return await self._session.ws_connect(url, params=query, protocols=protocols, autoping=False, **options)
            except aiohttp.WSServerHandshakeError as error:
                raise Refused(error.status, b"", error.headers) from None

        socket: aiohttp.ClientWebSocketResponse = await self._insist(attempt, 30)
        return socket

    async def watch(self, path: str, selector: str) -> AsyncIterator[Any]:
        """Yield events, beginning with one for each object that there is, until the server ends them."""

        async def attempt(options: dict[str, Any]) -> aiohttp.ClientResponse:
            query = {"watch": "true", "labelSelector": selector, "timeoutSeconds": "600"}
            timeout = aiohttp.ClientTimeout(total=600 + _TIMEOUT)
            response = await self._session.get(self.host + path, params=query, timeout=timeout, **options)
            if not response.ok:
                raise Refused(response.status, await response.read(), response.headers)
            return response

        async with await self._insist(attempt, PATIENCE) as response:
            with suppress(aiohttp.ClientError, TimeoutError, ValueError):
                async for line in response.content:
                    yield json.loads(line)

    async def _insist(self, attempt: Callable[[dict[str, Any]], Awaitable[T]], patience: float) -> T:
        pause, deadline, has_logged_in = 0.25, time.monotonic() + patience, False
        while True:
            token = await self._token()
            options = {"proxy": self._settings.proxy, "server_hostname": self._settings.tls_server_name}
            try:
                async with self._slots, asyncio.timeout(_TIMEOUT):
                    return await attempt({**options, "headers": {"Authorization": token} if token else {}})
            except (OSError, aiohttp.ClientError) as error:
                if time.monotonic() >= deadline:
                    cause = str(error) or "it takes too long"
                    raise Fault(f"the API server at {self.host} does not answer ({cause})") from error
            except Refused as refusal:
                if refusal.status == 401 and not has_logged_in:
                    has_logged_in = True
                    await self._renew(token)
                    continue
                if refusal.status == 429:
                    self._note_throttling()
                    pause, deadline = max(pause, refusal.retry_after), time.monotonic() + patience
                elif (refusal.status < 500 and refusal.reason != "Conflict") or time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(pause * random.SystemRandom().uniform(1, 1.5))
            pause = min(2 * pause, 10)

    async def _token(self) -> str | None:
        token: str | None = await self._settings.get_api_key_with_prefix("BearerToken")
        return token

    async def _renew(self, refused: str | None) -> None:
        """The token that a cloud's plugin gives lasts only minutes."""
        async with self._logging_in:
            if await self._token() == refused:
                try:
                    await self._log_in()
                except Exception as error:
                    raise Fault(f"cannot log in to {self.host} again: {error}") from error

    def _note_throttling(self) -> None:
        if not self._was_throttled:
            self._was_throttled = True
            log.warning("The API server at %s throttles our requests, so episodes wait.", self.host)


@asynccontextmanager
async def open_api(context: str | None, namespace: str | None) -> AsyncIterator[Api]:
    """Log in as the kubeconfig says. Where there is none, log in as the service account of the pod that we run in."""
    from kubernetes_asyncio import client, config

    settings = client.Configuration()
    settings.connection_pool_maxsize = 0  # Each sandbox holds a connection.
    files = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    has_kubeconfig = any(os.path.exists(os.path.expanduser(file)) for file in files.split(os.pathsep))
    if not has_kubeconfig and (context or "KUBERNETES_SERVICE_HOST" not in os.environ):
        raise JobError(f"there is no kubeconfig at {files}: set KUBECONFIG, or run in a pod without sandbox.context")

    async def log_in() -> str:
        if has_kubeconfig:
            loader = await config.load_kube_config(files, context, settings)
            return str((loader.current_context or {})["context"].get("namespace") or "default")
        token, authority = str(SERVICE_ACCOUNT / "token"), str(SERVICE_ACCOUNT / "ca.crt")
        config.load_incluster_config(settings, token_filename=token, cert_filename=authority)
        return (SERVICE_ACCOUNT / "namespace").read_text().strip()

    try:
        default = await log_in()
        opened = client.ApiClient(settings)
    except (config.ConfigException, OSError, ValueError, TypeError, yaml.YAMLError) as error:
        source = files if has_kubeconfig else "this pod's service account"
        raise JobError(f"cannot log in to Kubernetes by {source}: {error}") from error
    async with opened:
        yield Api(opened, namespace or default, log_in)
