"""What a real cluster does too rarely or too slowly to test there, against a stand-in."""

import asyncio

import pytest

from longrein.core.errors import Fault, JobError
from longrein.core.sandbox import HOST, Blueprint, Dockerfile, Limits, SandboxLost
from longrein.sandboxes.kubernetes import Kubernetes
from tests.envs.folders import write
from tests.sandboxes.stand_in_cluster import StandInCluster, serving, write_client_files

ON_HOST = Blueprint(HOST)


@pytest.fixture
async def cluster(tmp_path, monkeypatch):
    monkeypatch.setattr("longrein.sandboxes.kubernetes.room.PAUSE", 0.01)
    monkeypatch.setattr("longrein.sandboxes.kubernetes.pods.STATUS_LAG", 0.05)
    cluster = StandInCluster()
    async with serving(cluster) as port:
        cluster.url = f"http://127.0.0.1:{port}"
        for name, value in write_client_files(tmp_path, cluster.url).items():
            monkeypatch.setenv(name, value)
        yield cluster
    assert (cluster.pods, cluster.jobs) == ({}, {})


async def test_a_pod_is_made_once_though_its_requests_are_throttled_or_time_out(cluster):
    cluster.refusals = [429, 504]
    async with Kubernetes().open() as runtime, runtime.start(ON_HOST) as sandbox:
        assert (await sandbox.run(["print", "3"])).output == "xxx"
    assert (len(cluster.made), cluster.refusals) == (1, [])


async def test_a_token_that_has_expired_is_read_again(cluster, tmp_path):
    async with Kubernetes().open() as runtime:
        cluster.token = "second"
        with pytest.raises(Fault, match="Unauthorized"):
            await runtime.start(ON_HOST).__aenter__()
        write_client_files(tmp_path, cluster.url, "second")
        async with runtime.start(ON_HOST):
            assert len(cluster.pods) == 1


async def test_a_job_whose_owner_has_expired_makes_a_new_one(cluster, monkeypatch):
    monkeypatch.setattr(Kubernetes, "lease", 0.5)
    async with Kubernetes().open() as runtime:
        cluster.jobs.clear()
        await asyncio.sleep(0.1)
        async with runtime.start(ON_HOST):
            assert [owner["name"] for owner in cluster.made[0]["metadata"]["ownerReferences"]] == list(cluster.jobs)


async def test_output_that_was_cut_short_voids_the_episode_even_if_its_error_is_swallowed(cluster):
    async with Kubernetes().open() as runtime:
        with pytest.raises(Fault, match="its node node was lost"):
            async with runtime.start(ON_HOST) as sandbox:
                [error] = await asyncio.gather(sandbox.run(["cut", "5"]), return_exceptions=True)
    assert isinstance(error, Fault)


@pytest.mark.parametrize(("node_answers", "error"), [(True, SandboxLost), (False, Fault)])
async def test_a_killed_bridge_is_the_policys_doing_only_on_a_node_that_still_answers(cluster, node_answers, error):
    async with Kubernetes().open() as runtime:
        with pytest.raises(error):
            async with runtime.start(ON_HOST) as sandbox:
                cluster.node_answers = node_answers
                await sandbox.run(["die", "0"])


@pytest.mark.parametrize("pod", [{"hostNetwork": True}, {"hostPID": True}, {"containers": [{"image": "a"}]}])
def test_a_pod_that_would_share_the_nodes_network_or_replace_our_containers_is_refused(pod):
    with pytest.raises(ValueError, match=f"{next(iter(pod))} (cannot|must)"):
        Kubernetes(pod=pod)


async def test_episodes_that_each_need_a_second_sandbox_get_through_a_full_quota(cluster):
    async def episode():
        async with runtime.start(ON_HOST):
            while cluster.most < cluster.quota:
                await asyncio.sleep(0.01)
            async with runtime.start(ON_HOST):
                return "graded"

    cluster.quota = 3
    async with Kubernetes(start_timeout=1).open() as runtime:
        results = await asyncio.gather(*(episode() for _ in range(9)), return_exceptions=True)
    [void] = [result for result in results if result != "graded"]
    assert "lower rollout.concurrency" in str(void)


async def test_a_quota_that_can_never_hold_a_pod_is_refused_at_once(cluster):
    cluster.quota = 0
    async with Kubernetes().open() as runtime:
        with pytest.raises(JobError, match=r"exceeded quota.*limited: pods=0"):
            await runtime.prepare(ON_HOST)


async def test_a_cluster_that_drops_the_user_namespace_is_refused_unless_that_is_asked_for(cluster):
    cluster.values["describe"] = {"machine": "x86_64", "own_users": False}
    async with Kubernetes().open() as runtime:
        with pytest.raises(JobError, match="ignored `hostUsers: false`"):
            await runtime.prepare(ON_HOST)
    async with Kubernetes(pod={"hostUsers": True}).open() as runtime:
        await runtime.prepare(ON_HOST)


async def test_a_pod_has_the_tasks_limits_and_what_the_config_merges_in(cluster):
    programs = {"name": "programs", "resources": {"requests": {"memory": "1Mi", "ephemeral-storage": None}}}
    pod = {"nodeSelector": {"pool": "spot"}, "containers": [programs]}
    blueprint = Blueprint(HOST, limits=Limits(cpus=1.5, memory=2**29, disk=2**20))
    async with Kubernetes(pod=pod).open() as runtime, runtime.start(blueprint):
        spec = cluster.made[0]["spec"]
    files, programs = (container["resources"] for container in spec["containers"])
    assert (spec["nodeSelector"], files["limits"]["ephemeral-storage"]) == ({"pool": "spot"}, str(2**20))
    assert programs["requests"] == {"cpu": "1500m", "memory": "1Mi"}
    assert (programs["limits"]["cpu"], programs["limits"]["memory"]) == ("1500m", str(2**30))


async def test_a_dockerfile_needs_a_registry(cluster, tmp_path):
    context = write(tmp_path / "task", {"Dockerfile": "FROM debian:12"})
    async with Kubernetes().open() as runtime:
        with pytest.raises(Fault, match=r"task/Dockerfile has to be built.*sandbox\.registry"):
            await runtime.prepare(Blueprint(Dockerfile(context / "Dockerfile", context)))


@pytest.mark.parametrize(
    ("text", "context", "cause"),
    [
        (None, None, "there is no kubeconfig at"),
        ("{", None, "cannot log in to Kubernetes by"),
        ("", None, "cannot log in to Kubernetes by"),
        ("[]", None, "cannot log in to Kubernetes by"),
        ("words", None, "cannot log in to Kubernetes by"),
        (..., "other", "with name other"),
    ],
)
async def test_a_kubeconfig_that_is_of_no_use_is_named(cluster, tmp_path, monkeypatch, text, context, cause):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    if text is not ...:
        (tmp_path / "kubeconfig").unlink() if text is None else (tmp_path / "kubeconfig").write_text(text)
    with pytest.raises(JobError, match=cause) as refusal:
        await Kubernetes(context=context).open().__aenter__()
    assert str(tmp_path / "kubeconfig") in str(refusal.value)
