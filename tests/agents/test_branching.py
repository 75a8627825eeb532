"""Real agents, started from the middle of an episode. LONGREIN_TEST_BRANCHES=5 plays five at each fork."""

import os

import pytest

from longrein.engines.reference import Reference
from longrein.envs.terminal import Terminal
from longrein.gateway.config import GatewayConfig
from longrein.gateway.server import Gateway
from tests.envs.folders import harbor, passes_if
from tests.episodes import branching
from tests.harnesses import COMMAND_LINE, harness

pytestmark = pytest.mark.harnesses

SIZE = int(os.environ.get("LONGREIN_TEST_BRANCHES", "0"))
TASK = {
    "solution/solve.sh": "# longrein: one line a turn\n" + "".join(f"printf {n} >>log; cat log\n" for n in range(4)),
    "tests/test.sh": passes_if('[ "$(cat log)" = 0123 ]'),
}


@pytest.mark.parametrize("name", [*COMMAND_LINE, "camel", "strands"])
async def test_it_reaches_the_fork_with_each_command_run_once(name, tmp_path, record_property):
    env, agent = Terminal(val=harbor(tmp_path, TASK)), harness(name, command_timeout=2 if name == "terminus-2" else 60)
    async with (
        Reference().open() as backend,
        Gateway(backend).listening(GatewayConfig()) as gateway,
        branching(gateway, env, agent) as group,
    ):
        [parent] = await group()
        assert parent.passed, parent.stderr
        branches = [
            each for calls in ((1, 2, 3, 4) if SIZE else (3,)) for each in await group(parent, calls, SIZE or 1)
        ]
    record_property("departures", [each.departure for each in branches if each.departure])
    assert [(each.missed_fork, each.passed) for each in branches] == [(False, True)] * len(branches)
