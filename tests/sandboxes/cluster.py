"""The real cluster of `.ci/kubernetes`, as its administrator sees it."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

REGISTRY = "10.0.2.2:5000"
SCRIPT = Path(__file__).parents[2] / ".ci/kubernetes"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {"KUBECONFIG": str(folder / "trainer"), "SSL_CERT_FILE": str(folder / "cert")}
        program = Path(os.environ["LONGREIN_TEST_BASE"]).with_name("kubernetes") / "bin/kubectl"
        self.command = [program, f"--kubeconfig={folder / 'admin'}", f"--cache-dir={folder / 'cache'}"]

    def kubectl(self, *arguments, given=None):
        stdin = given and json.dumps(given)
        return subprocess.run([*self.command, *arguments], input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout

    def ours(self, kinds="pods,jobs"):
        return json.loads(self.kubectl("get", kinds, "--selector=longrein.job", "--output=json"))["items"]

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
