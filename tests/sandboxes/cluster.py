"""The real cluster of `.ci/kubernetes`, as its administrator sees it."""

import asyncio
import json
import os
import signal
import ssl
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPSConnection
from pathlib import Path

from longrein.sandboxes.kubernetes import Kubernetes

ADDRESS = "10.0.2.2"
REGISTRY = f"{ADDRESS}:5000"
SCRIPT = Path(__file__).parents[2] / ".ci/kubernetes"


class ShortLease(Kubernetes):
    lease = 20


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {"KUBECONFIG": str(folder / "trainer"), "SSL_CERT_DIR": str(folder / "trusted")}
        program = Path(os.environ["LONGREIN_TEST_BASE"]).with_name("kubernetes") / "bin/kubectl"
        self.command = [program, f"--kubeconfig={folder / 'admin'}", f"--cache-dir={folder / 'cache'}"]

    def kubectl(self, *arguments, given=None):
        stdin = given and json.dumps(given)
        return subprocess.run(
            [*self.command, *arguments], input=stdin, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    def ours(self, kinds="pods,jobs"):
        return json.loads(self.kubectl("get", kinds, "--selector=longrein.job", "--output=json"))["items"]

    def newest_pod(self):
        pods = [pod["metadata"] for pod in self.ours("pods") if "deletionTimestamp" not in pod["metadata"]]
        return max(pods, key=lambda pod: pod["creationTimestamp"])["name"]

    async def until_none(self, kinds="pods,jobs"):
        async with asyncio.timeout(300):
            while self.ours(kinds):
                await asyncio.sleep(1)

    @contextmanager
    def node_without_power(self):
        node = int((self.folder / "node.pid").read_text())
        os.kill(node, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(node, signal.SIGCONT)

    def stalled_request(self):
        """A connection on which the trainer's account has begun to ask for a pod."""
        token = json.loads((self.folder / "trainer").read_text())["users"][0]["user"]["token"]
        connection = HTTPSConnection(ADDRESS, 6443, context=ssl.create_default_context(cafile=self.folder / "cert"))
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json", "Content-Length": "2"}
        connection.request("POST", "/api/v1/namespaces/sandboxes/pods", headers=headers)
        return closing(connection)

    @contextmanager
    def holding(self, manifest):
        self.kubectl("create", "--filename=-", given=manifest)
        try:
            yield
        finally:
            self.kubectl("delete", "--filename=-", "--wait=false", given=manifest)


@contextmanager
def open_cluster(folder):
    """LONGREIN_TEST_CLUSTER names the folder of one that is running already."""
    if running := os.environ.get("LONGREIN_TEST_CLUSTER"):
        yield Cluster(Path(running))
        return
    with subprocess.Popen([SCRIPT, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        assert script.stdout.readline() == b"ready\n"
        yield Cluster(folder)
