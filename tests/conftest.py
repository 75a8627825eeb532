import os
import signal
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.engines.contract", "tests.sandboxes.contract", "tests.sandboxes.jobs")
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# Tiny models gain nothing from more threads, and spinning ones starve the sandboxes beside them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Started in the background, pytest would hand an ignored Ctrl-C to the jobs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LONGREIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def no_earlier_secrets(monkeypatch):
    """A process keeps the secrets of every config that it has loaded."""
    monkeypatch.setattr("longrein.core.masking._known", [])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the Model of an architecture in tests/tiny.py, with random weights."""
    from tests.tiny import write_model

    return cache(lambda name: write_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr("longrein.models.kernels._built", lambda: None)


@pytest.fixture
def gpu_path(caplog):
    """Attention takes CUDA's path, on a stand-in for the kernel, and may not fall back on the plain one."""
    from tests.flash import as_on_a_gpu

    with as_on_a_gpu():
        yield
    assert not [record for record in caplog.get_records("call") if "fused attention" in record.message]


@pytest.fixture(params=["compiled", "no_compiler", "gpu_path"])
def each_kernel(request):
    if request.param != "compiled":
        request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def templates(tmp_path_factory):
    """Gives the ChatTemplate of a published template's name, on a small tokenizer."""
    from longrein.gateway.template import ChatTemplate
    from tests.scripted import write_tokenizer

    @cache
    def load(name):
        folder = tmp_path_factory.mktemp(name)
        write_tokenizer(folder, name)
        return ChatTemplate(folder)

    return load


@pytest.fixture(scope="module")
def s3():
    from tests.aws import local_aws

    with local_aws() as client:
        yield client


@pytest.fixture
def played(templates, tmp_path):
    """Plays an agent against scripted replies, by default on the task of making the file `done`."""
    from longrein.envs.terminal import Terminal
    from longrein.sandboxes.bubblewrap import Bubblewrap
    from tests.envs.folders import harbor
    from tests.episodes import play_once
    from tests.scripted import scripted_gateway

    async def played(agent, *replies, template="smollm2", context=8192, files=None, env=None, variables=(), **sandbox):
        env = env or Terminal(val=harbor(tmp_path / "task", files))
        async with scripted_gateway(templates(template), replies, context) as (gateway, _):
            return await play_once(gateway, env, agent, Bubblewrap(env=variables, **sandbox))

    return played


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the Model of an architecture in tests/vision.py, with random weights."""
    from tests.vision import write_vision_model

    return cache(lambda kind: write_vision_model(kind, tmp_path_factory.mktemp(kind)))
