"""An engine that says what a test tells it to, and small real tokenizers for real chat templates."""

import asyncio
import re
from contextlib import asynccontextmanager
from functools import cache
from importlib.metadata import distribution

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from longrein.gateway.config import GatewayConfig
from longrein.gateway.responder import SamplingResponder
from longrein.gateway.server import Gateway
from longrein.gateway.template import ChatTemplate
from tests.records import sample

_SPECIAL = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"),
    *("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"),
]
_PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_CONTROL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|</assistant>|<end_of_utterance>")
"""What else a template's own tokenizer would have as a special token."""


def published_template(name):
    """A model's own chat template, from the copies that the trl package ships."""
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


@cache
def _vocabulary():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(["hello\n\nuser\nassistant\nsystem\nthe tool call name arguments"], trainer)
    return tokenizer.to_str()


def write_tokenizer(folder, template, **options):
    backend = Tokenizer.from_str(_vocabulary())
    backend.add_special_tokens(_SPECIAL)
    backend.add_tokens([AddedToken(text, normalized=False) for text in _PLAIN])
    backend.add_special_tokens(sorted(set(_CONTROL.findall(published_template(template))) - set(_SPECIAL)))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|begin_of_text|>", eos_token="<|endoftext|>", **options
    )
    tokenizer.chat_template = published_template(template)
    tokenizer.save_pretrained(folder)
    return tokenizer


class ScriptedEngine:
    """Each reply is a text, a list of ids, an exception to raise, or an async function that gives one of those."""

    def __init__(self, template, replies):
        self._template, self._replies = template, list(replies)
        self.requests = []

    async def generate(self, prompt, sampling):
        self.requests.append((prompt, sampling))
        reply = self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]
        await asyncio.sleep(0)
        if callable(reply):
            reply = await reply()
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, str):
            reply = self._template.tokenizer.encode(reply, add_special_tokens=False)
        return sample([*reply, max(sampling.stop_ids)][: sampling.max_tokens])


@asynccontextmanager
async def scripted_gateway(template: ChatTemplate, replies, context=8192):
    engine = ScriptedEngine(template, replies)
    async with Gateway(SamplingResponder(template, engine, context)).listening(GatewayConfig()) as gateway:
        yield gateway, engine
