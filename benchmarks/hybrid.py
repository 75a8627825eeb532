"""A hybrid on the agent workload: the learner beside a sequence an episode, and the sampler beside each reply alone.

The model has random weights, and half the width and half the depth of Qwen3.5-0.8B.
"""

import json
import tempfile
from unittest import mock

from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import learner, sampler
from benchmarks.race import Contestant, race
from benchmarks.workload import AGENT, OVERRIDES, overrides

SHAPE = {"vocab_size": 49152, "hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 12}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 1, "linear_num_key_heads": 8, "linear_num_value_heads": 8}


def each_reply_alone(turns):
    """The embedded engine, as it runs an architecture that cannot take the tree."""
    with mock.patch("longrein.models.architecture._TREE_MODELS", ()):
        sampler.embedded(turns)


def measure(repeats):
    pairs = {
        "hybrid_learner": {learner.OURS: (learner.tree, 1), learner.PER_EPISODE: (learner.per_episode, 4)},
        "hybrid_sampler": {learner.OURS: (sampler.embedded, 1), "each reply alone": (each_reply_alone, 4)},
    }
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model("qwen3_5_text", **SHAPE, tie_word_embeddings=True)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        env, ratios = {OVERRIDES: json.dumps([*overrides(), f"model={folder}"])}, {}
        for name, pair in pairs.items():
            contestants = [Contestant(title, run, env=env, stride=stride) for title, (run, stride) in pair.items()]
            ours, peer = race(contestants, {AGENT: None}, repeats)[AGENT].values()
            ratios[name] = peer["seconds"] / ours["seconds"]
    return ratios
