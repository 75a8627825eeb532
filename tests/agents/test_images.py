"""Stock agents read an image with their own tools, and the call that follows is trained on."""

import numpy as np
import pytest

from longrein.algorithms.examples import Example
from longrein.envs.terminal import Terminal
from longrein.learner.config import LearnerConfig
from longrein.learner.learner import Learner
from tests.batches import set_gradient
from tests.envs.folders import harbor
from tests.envs.test_images import Galleries, Gallery, seeds_in
from tests.episodes import ending, native, play_once
from tests.harnesses import harness
from tests.learner.test_images import assert_same, gradients
from tests.scripted import scripted_gateway
from tests.vision import Plain, image, template_of

pytestmark = pytest.mark.harnesses
SMALL = image(1, 4, 3)
WRITE = f"echo {SMALL.base64} | base64 -d >a.png; touch done"
REPLIES = {
    "claude-code": [native("Bash", command=WRITE), native("Read", file_path="/app/a.png")],
    "codex": [native("exec_command", cmd=WRITE), native("view_image", path="/app/a.png")],
    "opencode": [native("bash", command=WRITE, description="Write."), native("read", filePath="/app/a.png")],
    "pi": [native("bash", command=WRITE), native("read", path="/app/a.png")],
    "qwen-code": [native("run_shell_command", command=WRITE), native("read_file", file_path="/app/a.png")],
}


@pytest.mark.parametrize("name", REPLIES)
async def test_it_reads_an_image_file_and_that_call_is_trained_on(name, seeing, tmp_path):
    model = seeing("idefics3")
    async with scripted_gateway(template_of(model), [*REPLIES[name], "Done."], 10**6) as (gateway, _):
        agent = harness(name, prompts={"system": "Be brief."})
        result, session = await play_once(gateway, Terminal(val=harbor(tmp_path / "task")), agent)
    last = session.calls[-1]
    assert (*ending(result), session.refused) == ("done", 1, []), session.endpoint.stderr.text()
    assert [each.image.size() for each in last.images] == [(4, 3)], last.messages[-2]
    if name == "pi":  # Its prompt is the shortest.
        batch = [Example(call, 1.0, 1.0) for call in session.calls]
        learner, (logprobs, gradient) = Learner(LearnerConfig(), model), Plain(model).expected(batch)
        assert (last.images[0].image, np.abs(set_gradient(learner, batch) - logprobs).max() < 1e-4) == (SMALL, True)
        assert_same(gradients(learner), gradient)


@pytest.mark.parametrize(("name", "tool"), [("claude-code", "mcp__world__look"), ("strands", "look")])
async def test_it_is_shown_the_image_that_a_worlds_tool_returns(name, tool, seeing, monkeypatch):
    def with_only_a_tool(self, first, init=Gallery.__init__):
        init(self, first)
        self.opening, self.answers = "Look.", [None]

    monkeypatch.setattr(Gallery, "__init__", with_only_a_tool)
    async with scripted_gateway(template_of(seeing("idefics3")), [native(tool), "Done."], 10**6) as (gateway, _):
        result, session = await play_once(gateway, Galleries(), harness(name))
    assert (ending(result), seeds_in(session.calls[-1])) == (("done", 1), [2])
