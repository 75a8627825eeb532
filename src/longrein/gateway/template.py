"""A model's way of writing a conversation: messages to tokens, and sampled tokens to a message."""

import inspect
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from longrein.core.chat import Request, Tool
from longrein.core.episode import Message
from longrein.core.errors import Fault, InputError
from longrein.core.session import CONTEXT_FULL, Refused
from longrein.core.tokens import Tokens
from longrein.gateway import parsing
from longrein.gateway.encoding import Encoder

log = logging.getLogger(__name__)

_OWN_TOOLS = Path(__file__).with_name("tool_template.jinja").read_text().rstrip("\n")
_OWN_MARK = "{#- longrein:"
_QUESTION = {"role": "user", "content": "Go."}
_CALL_ID = "a" * 9
_CALL: dict[str, Any] = {"name": "probe_tool", "arguments": {"text": "a b"}}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "Probes.", "parameters": _PARAMETERS}}


class Overlong(Refused):
    def __init__(self, tokens: int, context: int) -> None:
        # Harnesses know an overflow by the words that OpenAI's API starts it with.
        cause = f"This model's maximum context length is {context} tokens. The prompt has {tokens}."
        super().__init__(cause, CONTEXT_FULL)
        self.tokens = tokens


class ChatTemplate:
    def __init__(self, folder: Path, arguments: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = _load(folder)
        self._variables = _variables(self.tokenizer)
        for name in (arguments or {}).keys() - self._variables:
            log.warning("rollout.template_args: the model's chat template takes no %s, so it is left out.", name)
        self._arguments = arguments or {}
        self._encoder = Encoder(self.tokenizer)
        try:
            stops = [*_configured_stops(folder), *self._turn_end(), self.tokenizer.eos_token_id]
        except (Refused, ValueError) as error:
            raise InputError(f"model: {folder}: {error}") from error
        self.stop_ids = frozenset(stop for stop in stops if stop is not None)
        self._own_response = getattr(self.tokenizer, "response_template", None)
        self._tool_response = self._find_tool_format()
        self.native_tools = _OWN_MARK not in self.tokenizer.get_chat_template(tools=[_TOOL])

    def render(self, request: Request, context: int | None = None) -> Tokens:
        """What a production server would send to the model, except that what users and tools wrote stays text.

        Raises Overlong, without tokenising all of it, if it is far past the context.
        """
        messages = [
            {**message, "content": self._encoder.defuse(message["content"])}
            if message["role"] in ("user", "tool")
            else message
            for message in request.messages
        ]
        text = self._text(messages, request.tools, request.template_args, ask=True)
        if context and (tokens := self._encoder.excess(text, context)):
            raise Overlong(tokens, context)
        return self._encoder.encode(text)

    def write(self, request: Request, reply: Message) -> Tokens:
        """The tokens that the model would sample to give this reply, with the one that ends its turn."""
        prompt = self._text([_QUESTION], request.tools, request.template_args, ask=True)
        if "tool_calls" in reply:
            reply = {**reply, "tool_calls": [{"id": _CALL_ID, **call} for call in reply["tool_calls"]]}
        # With thinking off, the prompt has closed the thought, and a teacher's has no place.
        for message in (reply, {key: value for key, value in reply.items() if key != "reasoning_content"}):
            whole = self._text([_QUESTION, message], request.tools, request.template_args)
            if whole.startswith(prompt):
                ids = self._encoder.encode(whole.removeprefix(prompt))
                if ends := [place for place, id in enumerate(ids.tolist()) if id in self.stop_ids]:
                    return ids[: ends[0] + 1]
        raise Fault("the model's chat template does not write a reply as a continuation of its prompt")

    def stop_text(self, request: Request, reply: Tokens) -> str | None:
        """The first of the request's stop texts in the reply."""
        text = self._decode(reply) if request.stop else ""
        return min((stop for stop in request.stop if stop in text), key=text.index, default=None)

    def parse(self, request: Request, prompt: Tokens, reply: Tokens) -> tuple[Message, bool]:
        """The message, and whether it was cut. A tool call that was cut or does not parse stays text."""
        ended = int(reply[-1]) in self.stop_ids
        text = self._decode(reply[:-1] if ended else reply)
        if stop := self.stop_text(request, reply):
            text, ended = text.partition(stop)[0], True
        prefix, message = self._decode(prompt[-32:]), None
        tools = request.tools if ended and request.may_call_tools else ()
        if self._own_response:
            message = parsing.parse(self.tokenizer, self._own_response, prefix, self._decode(reply), tools)
            if message and (tools or "tool_calls" not in message) and not stop and self.native_tools:
                return message, not ended
        opened = parsing.THINK if prefix.rstrip().endswith(parsing.THINK) else ""
        message = parsing.parse(self.tokenizer, self._tool_response, opened, text, tools) if tools else None
        message = message or parsing.parse(self.tokenizer, parsing.NO_TOOLS, opened, text, ())
        if not message or (message.keys() == {"role", "content"} and message["content"] == text.strip()):
            message = {"role": "assistant", "content": text}  # unstripped, so that the next prompt continues it
        return message, not ended

    def _text(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        arguments: Mapping[str, Any] | None = None,
        *,
        ask: bool = False,
    ) -> str:
        given = {**(arguments or {}), **self._arguments}
        options = {name: value for name, value in given.items() if name in self._variables}
        try:
            render = self.tokenizer.apply_chat_template
            return str(render(messages, list(tools) or None, tokenize=False, add_generation_prompt=ask, **options))
        except Exception as error:  # as a Fault, it would let a policy void its own episode
            raise Refused(f"the model's chat template refuses these messages: {error}") from error

    def _decode(self, ids: Tokens) -> str:
        return str(self.tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False))

    def _turn_end(self) -> list[int]:
        """The control token that closes an assistant's turn. Not every model's config lists it."""
        after = self._text([_QUESTION, {"role": "assistant", "content": "probe"}]).rpartition("probe")[2]
        special = {id for id, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return [int(id) for id in self._encoder.encode(after) if id in special][:1]

    def _find_tool_format(self) -> parsing.ResponseTemplate:
        """The form that reads back a call as the template writes it. Failing that, the template gets our tools."""
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _CALL}],
        }
        try:
            prompt = self._text([_QUESTION], [_TOOL], ask=True)
            whole = self._text([_QUESTION, call], [_TOOL])
        except Refused:
            prompt = whole = ""
        if _CALL["name"] in prompt:
            if self._own_response:
                return parsing.NO_TOOLS
            written = whole.removeprefix(
                prompt.rpartition(parsing.THINK)[0] if parsing.THINK in prompt[-32:] else prompt
            )
            for stop in self.stop_ids:
                written = written.rstrip().removesuffix(self.tokenizer.decode([stop]))
            for form in (parsing.JSON_TOOLS, parsing.XML_TOOLS, parsing.BARE_TOOLS):
                message = parsing.parse(self.tokenizer, form, "", written, [_TOOL]) or {}
                if [call["function"] for call in message.get("tool_calls", ())] == [_CALL]:
                    return form
            log.warning("The model writes tool calls in a form that is not known here, so it is shown longrein's.")
        self.tokenizer.chat_template = _OWN_TOOLS + self.tokenizer.get_chat_template()
        return parsing.JSON_TOOLS


def _load(folder: Path) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"model: cannot load the tokenizer in {folder}: {str(error).splitlines()[0]}") from error
    if not tokenizer.chat_template:
        if (file := folder / "chat_template.jinja").exists():
            raise InputError(f"model: {file} is empty; put it back, or take an earlier checkpoint")
        raise InputError(f"model: {folder} has no chat template; take the model's instruct or chat version")
    return tokenizer


def _variables(tokenizer: Any) -> set[str]:
    """The names that may be set. Requests come from inside sandboxes, so none may reach transformers' own arguments."""
    reserved = {"messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters}
    words = re.findall(r"\w+", tokenizer.get_chat_template(tools=[_TOOL]))
    return {word for word in words if word not in reserved and not word.endswith(("_token", "_tokens", "_mask"))}


def _configured_stops(folder: Path) -> list[int]:
    path = folder / "generation_config.json"
    stops = json.loads(path.read_bytes()).get("eos_token_id", []) if path.exists() else []
    return stops if isinstance(stops, list) else [stops]
