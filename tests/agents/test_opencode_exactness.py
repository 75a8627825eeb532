"""A real opencode episode with a subagent and a compaction, from the real engine to the learner's gradient."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from longrein.algorithms.examples import examples
from longrein.core.engine import Model
from longrein.engines.embedded import Embedded
from longrein.envs.terminal import Terminal
from longrein.gateway.config import GatewayConfig
from longrein.gateway.responder import SamplingResponder
from longrein.gateway.server import Gateway
from longrein.gateway.template import ChatTemplate
from longrein.learner.config import LearnerConfig
from longrein.learner.learner import Learner
from longrein.learner.tree import pack
from tests.batches import gradient, set_gradient
from tests.envs.folders import harbor
from tests.episodes import native, play_once
from tests.harnesses import harness
from tests.records import episode
from tests.scripted import write_tokenizer
from tests.tiny import reference_logprobs, write_model

pytestmark = pytest.mark.harnesses

CONTEXT = 7000
SUMMARY = "So far: nothing found."


def next_reply(prompt):
    if "You are the helper." in prompt:
        return "I found nothing." if "<tool_response>" in prompt else native("glob", pattern="*.txt")
    if "<tools>" not in prompt:
        return SUMMARY
    if SUMMARY in prompt:
        return "Finished."
    if "<tool_response>" not in prompt:
        return "<think>\nAsk.\n</think>\n\n" + native(
            "task", description="Look", prompt="Look.", subagent_type="general"
        )
    # opencode sends this call back in another spelling, so the next prompt branches.
    return (
        "Still looking. " * 12
        + f'<tool_call>\n{{"name":"glob", "arguments":{{"pattern":  "{len(prompt)}"}}}}\n</tool_call>'
    )


class Steered:
    """The real engine, made to draw the tokens of `next_reply`. Their logprobs are the model's own."""

    def __init__(self, engine, tokenizer):
        self.engine, self.tokenizer, self.scripts, self.drawn = engine, tokenizer, {}, 0

    async def generate(self, prompt, sampling):
        text = next_reply(self.tokenizer.decode(prompt)) + "<|im_end|>"
        self.scripts[sampling.seed] = self.tokenizer.encode(text, add_special_tokens=False)
        self.drawn += len(self.scripts[sampling.seed])
        return await self.engine.generate(prompt, sampling)

    def draw(self, logits, places):
        """A draft may reach past the script's end."""
        tokens = [self.scripts[reply.sampling.seed][: len(reply.ids) + ahead + 1][-1] for reply, ahead in places]
        return tokens, logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()


async def test_every_sampled_token_is_trained_once_in_its_own_context(tmp_path, monkeypatch):
    size = len(write_tokenizer(tmp_path / "model", "qwen3"))
    write_model("qwen3", tmp_path / "model", vocab_size=size, max_position_embeddings=CONTEXT)
    model, template = Model(tmp_path / "model", size, CONTEXT, "cpu", "fp32"), ChatTemplate(tmp_path / "model")
    agent = harness(
        "opencode",
        tools="glob",
        subagents=True,
        compaction=True,
        prompts={"system": "You lead."},
        config={"agent": {"general": {"prompt": "You are the helper."}}},
        max_calls=30,
    )
    async with Embedded().open(model) as engine:
        steered = Steered(engine, template.tokenizer)
        monkeypatch.setattr("longrein.engines.embedded.engine.sample_tokens", steered.draw)
        async with Gateway(SamplingResponder(template, steered, CONTEXT)).listening(GatewayConfig()) as gateway:
            result, session = await play_once(gateway, Terminal(val=harbor(tmp_path / "task")), agent)

    said = [call.messages[-1]["content"] for call in session.calls]
    assert (result.outcome, said[2], said[-2:]) == ("done", "I found nothing.", [SUMMARY, "Finished."])
    assert "I found nothing." in session.calls[3].messages[-2]["content"]
    assert len(session.calls[-1].prompt) < len(session.calls[-3].prompt)

    batch = examples([[episode(1, session.calls), episode(0, [])]])
    tree, terms = pack(batch)
    assert sorted(terms.index) == list(range(steered.drawn))
    assert len(tree.starts) > 4

    plain = AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32).eval()
    logprobs = []
    for example in batch:
        own = reference_logprobs(plain, example.call.prompt, example.call.reply.ids, vocabulary=size)
        (-example.weight * example.advantage * own).sum().backward()
        logprobs += own.tolist()
    learner = Learner(LearnerConfig(), model)
    assert np.abs(set_gradient(learner, batch) - logprobs).max() < 1e-4
    assert np.abs(np.concatenate([call.reply.logprobs for call in session.calls]) - logprobs).max() < 1e-4
    assert (gradient(learner.network.module) - gradient(plain)).norm() < 1e-4 * gradient(plain).norm()
