"""A real cluster, under the Role of deploy/kubernetes. `.ci/containers` provides its parts, and the base image.

Its node is emulated, so a pod takes seconds. CI leaves out the tests that are marked `lengthy`.
"""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import tarfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from longrein.core.errors import Fault, JobError
from longrein.core.sandbox import HOST, Blueprint, Completed, Compose, Dockerfile
from longrein.envs.terminal import Terminal
from longrein.sandboxes.kubernetes import Kubernetes
from longrein.sandboxes.kubernetes.runtime import KubernetesRuntime
from tests.cli.commands import exported, result_of
from tests.envs.folders import harbor, passes_if, write
from tests.episodes import ASK, command, ending, play_once
from tests.harnesses import settings_of
from tests.sandboxes import internet
from tests.sandboxes.cluster import ADDRESS, REGISTRY, ShortLease, open_cluster
from tests.sandboxes.contract import CAP_NET_ADMIN, CAP_SYS_ADMIN, Contract, bash, until_sleeping
from tests.sandboxes.internet import PORTS, PUBLIC
from tests.sandboxes.jobs import start_job
from tests.sandboxes.machine import eventually
from tests.scripted import scripted_gateway
from tests.shared import shared_data

pytestmark = pytest.mark.containers
lengthy = pytest.mark.lengthy

BASE = f"{REGISTRY}/debian:12"
KEYS = {
    "images": dict.fromkeys([HOST, "debian"], BASE),
    "registry": f"{REGISTRY}/built",
    "test_network": "none",
    "memory": "512MiB",
    "start_timeout": 600,
}
JOB = {"model": "none", "sandbox": {"kind": "kubernetes", **KEYS}, "engine": {"kind": "reference"}}
DEPLOY = Path(__file__).parents[2] / "deploy/kubernetes"


def layer_with(folder, name):
    member = tarfile.TarInfo(name)
    member.type, member.mode = tarfile.DIRTYPE, 0o755
    with tarfile.open(folder / "layer.tar", "w") as layer:
        layer.addfile(member)
    return layer.name


def publish(name, *layers):
    subprocess.run(["skopeo", "copy", "--quiet", ":".join(["tarball", *layers]), f"docker://{name}"], check=True)


@pytest.fixture(scope="module")
def cluster(base_root, tmp_path_factory):
    with open_cluster(tmp_path_factory.mktemp("cluster")) as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.variables.items():
            patch.setenv(name, value)
        publish(BASE, f"{base_root}.tar", layer_with(tmp_path_factory.mktemp("layer"), "app"))
        yield cluster
        assert [left for left in cluster.ours() if "deletionTimestamp" not in left["metadata"]] == []


@pytest.fixture
def configure(cluster):
    return partial(Kubernetes, **KEYS)


@pytest.fixture
def without_a_trial_pod(monkeypatch):
    """A job would spend as long on its trial pod as on the test's own."""
    monkeypatch.setattr(KubernetesRuntime, "probe", lambda _: asyncio.sleep(0))


@pytest.fixture(scope="module")
def nodes_internet(cluster):
    run = [*cluster.command, "run", "internet", "--namespace=default", f"--image={BASE}", "--restart=Never", "--rm"]
    run += ["--privileged", '--overrides={"spec": {"hostNetwork": true}}', "--pod-running-timeout=10m"]
    # What it printed before kubectl has attached would be lost, so it waits for a line.
    run += ["--stdin", "--quiet", "--command", "--", "python3", "-c", f"input()\n{Path(internet.__file__).read_text()}"]
    with subprocess.Popen(run, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as pod:
        pod.stdin.write(b"begin\n")
        assert pod.stdout.readline() == b"ready\n"
        yield PUBLIC, PORTS[0]


@pytest.fixture
def episode(configure, templates, tmp_path, without_a_trial_pod):
    """Plays an agent that calls the model and then runs a script. `meanwhile` is called during that call."""

    async def episode(script, meanwhile=lambda: None, **keys):
        async def reply():
            meanwhile()
            return "Done."

        async with scripted_gateway(templates("smollm2"), [reply]) as (gateway, _):
            env = Terminal(val=harbor(tmp_path / "task"))
            return (await play_once(gateway, env, command(f"touch done; {ASK}{script}"), configure(**keys)))[0]

    return episode


def programs(**changes):
    return {"containers": [{"name": "programs", **changes}]}


@pytest.mark.usefixtures("without_a_trial_pod")
class TestKubernetes(Contract):
    in_ci = ("a_mount", "files_go", "outbound_is", "left_over", "run_gives", "too_much_memory")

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


async def test_a_sandbox_has_no_rights_cannot_reach_its_bridge_and_loses_no_output(configure, cluster):
    async with configure().open() as runtime:
        with pytest.raises(Fault, match="its pod was deleted"):
            async with runtime.start(Blueprint(HOST)) as sandbox:
                status = (await sandbox.run(["cat", "/proc/self/uid_map", "/proc/self/status"])).stdout
                assert status.split()[1] != "0", "root inside is not the node's root"
                assert not int(status.partition("CapBnd:")[2].split()[0], 16) & (
                    1 << CAP_SYS_ADMIN | 1 << CAP_NET_ADMIN
                )
                assert (await sandbox.run(["ls", "/var/run/secrets"])).status == 2
                assert "not permitted" in (await sandbox.run(["unshare", "-U", "true"])).output
                assert "Read-only" in (await bash(sandbox, "echo 1 >/proc/sys/net/ipv4/ip_forward")).output
                assert (await bash(sandbox, "kill -9 -1 1; grep -l 'bridg[e]' /proc/*/cmdline")).status == 1

                async with sandbox.spawn(["sh", "-c", "head -c 3000000 /dev/zero; exit 7"]) as flood:
                    first = await flood.read()
                    assert (await bash(sandbox, "sleep 1; pidof head")).status == 0, "it waits for its reader, alone"
                    assert (len(first + await flood.stdout.read()), await flood.wait()) == (3_000_000, 7)

                running = asyncio.create_task(bash(sandbox, "echo so far; sleep 601"))
                await until_sleeping(sandbox, "601")
                cluster.kubectl("delete", "pod", cluster.newest_pod(), "--wait=false")
                await running
                pytest.fail("a command has returned without its end")


@lengthy
async def test_without_a_user_namespace_the_nodes_kernel_is_still_closed(configure):
    async with configure(pod={"hostUsers": True}).open() as runtime, runtime.start(Blueprint(HOST)) as sandbox:
        assert (await sandbox.run(["cat", "/proc/self/uid_map"])).stdout.split()[:2] == ["0", "0"]
        script = "for file in sys/kernel/core_pattern sysrq-trigger; do : >>/proc/$file; done; umount /proc/sys"
        async with sandbox.isolate(["/tests"]) as tests:
            for side in (sandbox, tests):
                said = (await bash(side, script)).output
                assert (said.count("Read-only"), said.count("not permitted")) == (2, 1), said


async def test_an_episode_whose_pod_is_evicted_is_void(episode, cluster):
    def evict():
        name = cluster.newest_pod()
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        cluster.kubectl("create", f"--raw=/api/v1/namespaces/sandboxes/pods/{name}/eviction", "-f-", given=eviction)

    result = await episode("sleep 600", evict)
    assert (result.outcome, result.detail) == ("void", "the cluster took its pod away: Eviction API: evicting")


async def test_an_episode_whose_pod_the_kernel_kills_for_memory_is_scored(episode):
    memory = {"memory": "100Mi"}
    result = await episode("tail /dev/zero", pod=programs(resources={"requests": memory, "limits": memory}))
    assert ending(result) == ("out_of_memory", 0)
    assert result.detail == "the sandbox ended: it ran out of memory (sandbox.memory)"


async def test_a_node_that_falls_silent_voids_its_sandbox(configure, cluster, monkeypatch):
    monkeypatch.setattr("longrein.sandboxes.kubernetes.pods.STATUS_LAG", 1)
    async with configure().open() as runtime:
        with pytest.raises(Fault, match="its node localhost was lost"), ExitStack() as stack:
            async with runtime.start(Blueprint(HOST)) as sandbox:
                monkeypatch.setattr("longrein.sandboxes.kubernetes.link.PING_INTERVAL", 2)
                [quiet] = await asyncio.gather(sandbox.run(["sleep", "10"]), return_exceptions=True)
                stack.enter_context(cluster.node_without_power())
                await sandbox.run(["true"], timeout=1)
    assert quiet == Completed(0, ""), "a quiet command is no silent node"


async def test_a_start_waits_while_the_api_is_throttled_and_while_the_quota_is_full(configure, cluster, caplog):
    def flow_control(kind, **spec):
        return {
            "apiVersion": "flowcontrol.apiserver.k8s.io/v1",
            "kind": kind,
            "metadata": {"name": "jail"},
            "spec": spec,
        }

    async def start():
        async with runtime.start(Blueprint(HOST)) as sandbox:
            return (await sandbox.run(["echo", "started"])).output

    one_seat = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
    account = {"kind": "ServiceAccount", "serviceAccount": {"name": "longrein", "namespace": "sandboxes"}}
    pods = {"verbs": ["create"], "apiGroups": [""], "resources": ["pods"], "namespaces": ["*"]}
    rules = [{"subjects": [account], "resourceRules": [pods]}]
    level = flow_control("PriorityLevelConfiguration", type="Limited", limited=one_seat)
    schema = flow_control("FlowSchema", matchingPrecedence=2, priorityLevelConfiguration={"name": "jail"}, rules=rules)
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "one"}, "spec": {"hard": {"pods": "1"}}}
    unscheduled = {"schedulingGates": [{"name": "never"}], "containers": [{"name": "none", "image": "none"}]}
    other = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "other"}, "spec": unscheduled}
    async with configure().open() as runtime:
        with ExitStack() as others, cluster.holding(quota):
            cluster.kubectl("wait", "quota/one", "--for=jsonpath={.status.hard.pods}=1")
            await cluster.until_none("pods")
            cluster.kubectl("wait", "quota/one", "--for=jsonpath={.status.used.pods}=0")
            others.enter_context(cluster.holding(other))
            starting = asyncio.create_task(start())
            await eventually(lambda: "exceeded quota: one" in caplog.text)
            with cluster.holding(level), cluster.holding(schema), ExitStack() as stalled:
                for _ in range(60):  # A level keeps one seat. One of these takes it, once the schema is in force.
                    stalled.enter_context(cluster.stalled_request())
                    await asyncio.sleep(1)
                    if "throttles our requests" in caplog.text:
                        break
            assert "throttles our requests" in caplog.text
            assert not starting.done()
            others.close()
            assert await starting == "started\n"


@pytest.mark.usefixtures("without_a_trial_pod")
async def test_an_image_that_cannot_be_pulled_gives_its_cause_and_is_not_tried_again(configure, cluster, tmp_path):
    gone = f"{REGISTRY}/gone:1"
    publish(gone, layer_with(tmp_path, "gone"))
    async with configure().open() as runtime:
        with pytest.raises(Fault, match=r"the image \S+/never:1 cannot be pulled: .*manifest unknown"):
            await runtime.prepare(Blueprint(f"{REGISTRY}/never:1"))
        await runtime.prepare(Blueprint(gone))
        shutil.rmtree(cluster.folder / "images/docker/registry/v2/repositories/gone")
        for _ in range(2):
            with pytest.raises(Fault, match=r"the cluster cannot pull the image \S+/gone@.*not found"):
                await runtime.start(Blueprint(gone)).__aenter__()
    events = json.loads(cluster.kubectl("get", "events", "--field-selector=reason=Pulling", "--output=json"))["items"]
    assert len({event["involvedObject"]["name"] for event in events if "/gone@" in event["message"]}) == 1


async def test_the_cluster_removes_all_that_a_killed_trainer_leaves(cluster):
    with start_job(ShortLease(**KEYS), Blueprint(HOST)) as job:
        name = cluster.newest_pod()
        while cluster.ours("jobs")[0]["spec"]["activeDeadlineSeconds"] <= 2 * ShortLease.lease:
            await asyncio.sleep(1)
        assert cluster.newest_pod() == name, "a living trainer's pods outlast the lease"
        os.killpg(job.pid, signal.SIGKILL)
    await cluster.until_none()


async def test_a_cluster_where_the_network_cannot_be_closed_is_refused_at_the_start(configure):
    async with configure(pod=programs(securityContext={"capabilities": {"add": ["SYS_ADMIN"]}})).open() as runtime:
        with pytest.raises(JobError, match="its network cannot be closed"):
            await runtime.prepare(Blueprint(HOST))


async def test_a_missing_right_a_mistyped_pod_and_a_namespaces_policy_are_named(configure, cluster):
    with pytest.raises(JobError, match=r"namespace default.*may not create pods, .*deploy/kubernetes/role\.yaml"):
        await configure(namespace="default").open().__aenter__()
    async with configure(pod={"nodeSelektor": {}}).open() as runtime:
        with pytest.raises(JobError, match=r'unknown field "spec\.nodeSelektor"'):
            await runtime.prepare(Blueprint(HOST))
    cluster.kubectl("label", "namespace", "sandboxes", "pod-security.kubernetes.io/enforce=baseline")
    try:
        async with configure().open() as runtime:
            with pytest.raises(JobError, match="violates PodSecurity"):
                await runtime.prepare(Blueprint(HOST))
    finally:
        cluster.kubectl("label", "namespace", "sandboxes", "pod-security.kubernetes.io/enforce-")


async def test_the_trainers_job_is_valid_and_its_service_account_logs_in(configure, cluster, tmp_path, monkeypatch):
    cluster.kubectl("create", "--dry-run=server", "--validate=strict", f"--filename={DEPLOY / 'job.yaml'}")
    token, authority = cluster.kubectl("create", "token", "longrein").strip(), (cluster.folder / "cert").read_text()
    account = write(tmp_path, {"token": token, "ca.crt": authority, "namespace": "sandboxes"})
    monkeypatch.setattr("longrein.sandboxes.kubernetes.api.SERVICE_ACCOUNT", account)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", ADDRESS)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
    async with configure().open():
        assert len(cluster.ours("jobs")) == 1
    assert not cluster.ours("jobs")


@lengthy
def test_doctor_starts_a_pod(cluster, tmp_path):
    write(tmp_path, {"job.yaml": json.dumps({**JOB, "env": {"kind": "terminal", "val": str(harbor(tmp_path / "a"))}})})
    [check] = (check for check in result_of(tmp_path, "doctor", "job.yaml")["config"] if check["name"] == "sandbox")
    assert check["ok"]
    assert check["detail"].startswith("a pod starts in the namespace sandboxes")


@lengthy
@pytest.mark.usefixtures("without_a_trial_pod")
async def test_a_dockerfile_is_built_once_and_a_failure_gives_its_cause(configure, cluster, tmp_path, monkeypatch):
    text = 'FROM debian:12\nENV WORD=hello\nWORKDIR /work\nRUN echo built >note\nUSER nobody\nCMD ["sleep", "601"]'
    write(tmp_path, {"good/Dockerfile": text, "bad/Dockerfile": "FROM debian:12\nRUN echo no $((6 * 7)); exit 1"})
    good, bad = (Blueprint(Dockerfile(tmp_path / name / "Dockerfile", tmp_path / name)) for name in ("good", "bad"))
    keys = {"env": ["TOKEN=very-secret"]}
    async with configure(**keys).open() as runtime:
        await runtime.prepare(good)
        with pytest.raises(Fault, match="no 42"):
            await runtime.prepare(bad)
    (write(tmp_path, {"buildah": "#!/bin/sh\nexit 1\n"}) / "buildah").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("LONGREIN_CACHE", str(tmp_path / "another machine"))
    async with configure(**keys).open() as runtime, runtime.start(good) as sandbox:
        image = cluster.kubectl("get", "pod", cluster.newest_pod(), "--output=jsonpath={.spec.containers[0].image}")
        assert (await bash(sandbox, "echo $PWD $WORD $(id -un) $(<note)")).output == "/work hello nobody built\n"
        await until_sleeping(sandbox, "601")
    assert b"very-secret" not in subprocess.check_output(
        ["skopeo", "inspect", "--config", "--raw", f"docker://{image}"]
    )


@pytest.mark.usefixtures("without_a_trial_pod")
async def test_a_compose_task_runs_as_one_pod(configure):
    env = Terminal(val=Path(__file__).with_name("two-services"))
    [task] = env.load("val")
    async with configure().open() as runtime, env.open(task, runtime) as world:
        assert (await bash(world.sandbox, "pidof httpd || ls /shelf")).status == 2, "a service's own are its own"
        for action in await world.reference():
            await world.tools[0].call(action.arguments, 60)
        grade = await world.grade()
    assert (grade.reward, len(grade.tests)) == (1, 4), grade


@lengthy
@pytest.mark.usefixtures("without_a_trial_pod")
async def test_services_start_in_order_and_what_one_pod_cannot_give_is_refused_by_name(configure, tmp_path):
    ordered = """
services:
  main: {volumes: [data:/data], depends_on: {slow: {condition: service_healthy}}}
  slow:
    image: debian
    command: sh -c "sleep 3; echo slow >>/data/order; sleep 600"
    healthcheck: {test: grep slow /data/order}
    volumes: [data:/data]
    depends_on: {first: {condition: service_completed_successfully}}
  first: {image: debian, command: sh -c "sleep 4; echo first >>/etc/order", volumes: [data:/etc]}
volumes: {data: {}}
"""
    refused = "services:\n  db: {image: debian, privileged: true, volumes: [/srv:/srv], networks: [back]}\n"
    write(tmp_path, {"ordered.yaml": ordered, "refused.yaml": refused + "networks: {back: {}}"})
    ordered, refused = (Compose(tmp_path / name, "main") for name in ("ordered.yaml", "refused.yaml"))
    async with configure().open() as runtime:
        with pytest.raises(Fault, match=r"key privileged of the service db, the mount /srv of .*, networks that keep"):
            await runtime.prepare(Blueprint(HOST, compose=refused))
        async with runtime.start(Blueprint(HOST, compose=ordered)) as sandbox:
            assert (await bash(sandbox, "cd /data; cat order; ls passwd")).output == "first\nslow\npasswd\n"


@lengthy
def test_opencode_solves_a_task(cluster, tmp_path):
    agent = {**settings_of("opencode"), "max_calls": 4, "timeout": 1500, "command_timeout": 300}
    job = {**JOB, "agent": agent, "env": {"kind": "terminal", "val": str(harbor(tmp_path / "a"))}}
    write(tmp_path, {"job.yaml": json.dumps(job)})
    result = result_of(tmp_path, "eval", "job.yaml", "validation.group_size=1", "sandbox.memory=1500MiB")
    [episode] = exported(tmp_path, result["out"])
    assert (episode["outcome"], episode["reward"]) == ("done", 1)


@lengthy
def test_check_pays_no_cheat(cluster, tmp_path):
    # With env.hardened=false, a left-over process rewrites the reward during the `sleep`.
    task = harbor(tmp_path / "a", {"tests/test.sh": passes_if("[ -f done ]") + "sleep 1\n"})
    write(tmp_path, {"job.yaml": json.dumps({**JOB, "env": {"kind": "terminal", "val": str(task)}})})
    [found] = result_of(tmp_path, "check", "job.yaml", "--cheats")["tasks"]
    assert (found["status"], found["cheats"]) == ("sound", [])
    assert "the cheat rewrite_reward: reward 0" in Path(found["log"]).read_text()


@lengthy
def test_an_instance_of_swe_bench_is_sound(cluster, tmp_path):
    env = {"kind": "swe", "val": str(shared_data("swe/instances.jsonl")), "only": "sphinx-doc__sphinx-8595"}
    env["image"] = str(Path(os.environ["LONGREIN_TEST_SWE"], "images"))
    write(tmp_path, {"job.yaml": json.dumps({**JOB, "env": env})})
    assert [task["status"] for task in result_of(tmp_path, "check", "job.yaml")["tasks"]] == ["sound"]
