"""A real cluster, under the Role of deploy/kubernetes. `.ci/containers` provides its parts, and the base image."""

import asyncio
import json
import os
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest

from longrein.core.sandbox import HOST, Blueprint
from longrein.sandboxes.kubernetes import Kubernetes
from longrein.sandboxes.kubernetes.runtime import KubernetesRuntime
from tests.sandboxes import internet
from tests.sandboxes.cluster import REGISTRY, open_cluster
from tests.sandboxes.contract import Contract
from tests.sandboxes.internet import PORTS, PUBLIC
from tests.sandboxes.machine import own_internet

pytestmark = pytest.mark.containers

BASE = f"{REGISTRY}/debian:12"


@pytest.fixture(scope="module")
def cluster(base_root, tmp_path_factory):
    with open_cluster(tmp_path_factory.mktemp("cluster")) as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.variables.items():
            patch.setenv(name, value)
        subprocess.run(["skopeo", "copy", "--quiet", f"tarball:{base_root}.tar", f"docker://{BASE}"], check=True)
        yield cluster


@pytest.fixture
def configure(cluster):
    return partial(Kubernetes, images=dict.fromkeys([HOST, "debian"], BASE), registry=f"{REGISTRY}/built", test_network="none", memory="512MiB")


@pytest.fixture(scope="module")
def nodes_internet(cluster):
    run = ["run", f"internet-{os.getpid()}", f"--image={BASE}", "--privileged", "--stdin", "--quiet", "--restart=Never", "--pod-running-timeout=10m"]
    on_the_node = json.dumps({"spec": {"hostNetwork": True}})
    program = ["python3", "-c", f"input()\n__name__ = '__main__'\n{Path(internet.__file__).read_text()}"]
    with subprocess.Popen([*cluster.command, *run, f"--overrides={on_the_node}", "--command", "--", *program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as pod:
        pod.stdin.write(b"begin\n")  # What it prints before kubectl has attached would be lost.
        assert pod.stdout.readline() == b"ready\n"
        yield PUBLIC, PORTS[0]


class TestKubernetes(Contract):
    @pytest.fixture(autouse=True)
    def without_a_trial_pod(self, monkeypatch):
        """Each of these tests is a job, and would spend as long on its trial pod as on its own."""
        monkeypatch.setattr(KubernetesRuntime, "probe", lambda _: asyncio.sleep(0))

    @pytest.fixture
    def image(self):
        return HOST

    @pytest.fixture
    def brief(self):
        return 3

    @pytest.fixture
    def several_users(self):
        return True

    @pytest.fixture
    def outside(self, nodes_internet):
        return nodes_internet
