"""A stand-in for a cluster: an API server whose pods start at once, and whose bridges run nothing.

A program prints as many bytes as its last argument says, and ends with status 0. `sleep` runs until it is stopped, and
`cut` prints and then loses the connection. So does `die`, after it has reported that the bridge was killed.
"""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web

from longrein.sandboxes.kubernetes.pod_side.frames import HEADER, Kind, frame

SKOPEO = "#!/bin/sh\necho '{\"config\": {}}'\n"
VALUES = {"describe": {"machine": "x86_64", "own_users": True}, "changes": {}, "get": 0, "spawn": 0}


class StandInCluster:
    def __init__(self):
        self.pods, self.jobs, self.made, self.most = {}, {}, [], 0
        self.quota = None
        self.token = "first"
        self.refusals = []
        """The statuses for the next pods that are asked for. With 504, the pod is made all the same."""
        self.node_answers = True
        self.values = dict(VALUES)
        self._watches = set()

    def app(self):
        @web.middleware
        async def logged_in(request, handler):
            is_known = request.headers["Authorization"] == f"Bearer {self.token}"
            return await handler(request) if is_known else status(401, "Unauthorized")

        async def allow(_):
            return web.json_response({"status": {"allowed": True}})

        pods, jobs = "/api/v1/namespaces/default/pods", "/apis/batch/v1/namespaces/default/jobs"
        app = web.Application(middlewares=[logged_in])
        app.router.add_post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", allow)
        app.router.add_route("*", jobs + "{name:.*}", self._job)
        app.router.add_post(pods, self._create)
        app.router.add_get(pods, self._watch)
        app.router.add_route("*", pods + "/{name}", self._pod)
        app.router.add_get(pods + "/{name}/exec", self._exec)
        return app

    async def _job(self, request):
        body, name = await request.json(), request.match_info["name"][1:]
        if request.method == "POST":
            self.jobs[name := body["metadata"]["name"]] = body
        elif name not in self.jobs:
            return status(404, "NotFound")
        elif request.method == "DELETE":
            del self.jobs[name]
        return web.json_response({"metadata": {"uid": name}})

    async def _create(self, request):
        pod = await request.json()
        name, refusal = pod["metadata"]["name"], self.refusals.pop(0) if self.refusals else None
        if refusal not in (None, 504):
            return status(refusal, "Refused")
        if name in self.pods:
            return status(409, "AlreadyExists")
        if self.quota is not None and len(self.pods) >= self.quota:
            numbers = f"requested: pods=1, used: pods={len(self.pods)}, limited: pods={self.quota}"
            return status(403, "Forbidden", f'pods "{name}" is forbidden: exceeded quota: few, {numbers}')
        self.pods[name] = pod
        self.made.append(pod)
        self.most = max(self.most, len(self.pods))
        self._tell("ADDED", pod)
        pod["spec"]["nodeName"] = "node"
        for state in ("waiting", "waiting", "running"):  # A kubelet reports about this often.
            states = [{"name": each["name"], "state": {state: {}}} for each in pod["spec"]["containers"]]
            pod["status"] = {"containerStatuses": states}
            self._tell("MODIFIED", pod)
        return status(504, "Timeout") if refusal else web.json_response(pod)

    async def _pod(self, request):
        if not (pod := self.pods.get(request.match_info["name"])):
            return status(404, "NotFound")
        if request.method == "DELETE":
            self._tell("DELETED", self.pods.pop(request.match_info["name"]))
        return web.json_response(pod)

    def _tell(self, kind, pod, only=None):
        for events in [only] if only else self._watches:
            events.put_nowait(json.dumps({"type": kind, "object": pod}).encode() + b"\n")

    async def _watch(self, request):
        response, events = web.StreamResponse(), asyncio.Queue()
        await response.prepare(request)
        self._watches.add(events)
        for pod in self.pods.values():
            self._tell("ADDED", pod, events)
        try:
            while True:
                await response.write(await events.get())
        finally:
            self._watches.discard(events)

    async def _exec(self, request):
        if not self.node_answers:
            return status(400, "BadRequest")
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await socket.prepare(request)
        if request.query["command"] == "true":
            return socket
        unread, at_the_end = (await socket.receive_bytes()).partition(b"\n")[2], {}
        while True:
            while len(unread) >= HEADER.size and len(unread) >= HEADER.size + HEADER.unpack_from(unread)[2]:
                number, kind, size = HEADER.unpack_from(unread)
                data, unread = unread[HEADER.size : HEADER.size + size], unread[HEADER.size + size :]
                if kind == Kind.CALL:
                    await self._begin(socket, number, *json.loads(data), at_the_end)
                elif at_the_end.get(number) == kind and not data:
                    del at_the_end[number]
                    await socket.send_bytes(b"\1" + ending(number, {"value": 137}))
            if (message := await socket.receive()).type != web.WSMsgType.BINARY:
                return socket
            unread += message.data[1:]

    async def _begin(self, socket, number, action, arguments, at_the_end):
        argv = arguments.get("spawn", {}).get("argv", ["", 0])
        output = {"tunnel": b"1234\n", "get": b"1\n"}.get(action, b"x" * int(argv[-1]))
        said = frame(number, Kind.OUTPUT, output) if output else b""
        if action in ("tunnel", "put") or argv[0] == "sleep":
            at_the_end[number] = Kind.INPUT if action == "put" else Kind.STOP
        elif argv[0] not in ("cut", "die"):
            said += ending(number, {"value": self.values.get(action)})
        await socket.send_bytes(b"\1" + said)
        if argv[0] == "die":
            await socket.send_bytes(b'\3{"reason": "NonZeroExitCode", "message": "status 137"}')
        if argv[0] in ("cut", "die"):
            await socket.close()


def ending(number, result):
    return (
        frame(number, Kind.RESULT, json.dumps(result).encode())
        + frame(number, Kind.OUTPUT)
        + frame(number, Kind.ERRORS)
    )


def status(code, reason, message=None):
    return web.json_response({"reason": reason, "message": message or reason}, status=code)


def write_client_files(folder, server, token="first", **cluster):
    """Write a kubeconfig, and a stand-in for skopeo. Gives the variables that lead to them."""
    (folder / "skopeo").write_text(SKOPEO)
    (folder / "skopeo").chmod(0o755)
    kubeconfig = {
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": server, **cluster}}],
        "users": [{"name": "it", "user": {"token": token}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    return {"KUBECONFIG": str(folder / "kubeconfig"), "PATH": f"{folder}:/usr/bin:/bin", "LONGREIN_CACHE": str(folder)}


@asynccontextmanager
async def serving(cluster, tls=None):
    """Gives the port."""
    runner = web.AppRunner(cluster.app(), handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls, backlog=1024).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
