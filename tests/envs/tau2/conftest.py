import pytest

from tests.envs.tau2.talks import stage


@pytest.fixture
async def talk():
    async with stage() as talk:
        yield talk
