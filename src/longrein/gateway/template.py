"""A model's way of writing a conversation: messages to tokens, and sampled tokens to a message."""

import inspect
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from longrein.core.chat import Request, Tool, find_call_markup
from longrein.core.episode import Message
from longrein.core.errors import Fault, InputError
from longrein.core.images import PromptImage, rewritten, with_notes
from longrein.core.session import CONTEXT_FULL, Refused
from longrein.core.settings import as_list
from longrein.core.tokens import Tokens, as_tokens
from longrein.gateway import probe, saved_format
from longrein.gateway.encoding import Encoder
from longrein.gateway.history import Arranger
from longrein.gateway.images import ImageRenderer
from longrein.gateway.limits import THINKING_SWITCHES, template_wishes, warn_ignored
from longrein.gateway.parsing import ToolFormat

log = logging.getLogger(__name__)

_PREFIX_TOKENS = 64
"""A response template needs to see this much of a prompt's end."""
_THOUGHT_END = "</think>"
_TAGGED_THOUGHT = re.compile(rf"\s*(?:<think>|(?!.*<think>))(?P<thought>.*?){_THOUGHT_END}(?P<answer>.*)", re.DOTALL)
"""Where a prompt had opened the thought, a stored reply has only its end."""
_LOSSES = {
    "reasoning_content": "has no place for its thought; switch thinking on in rollout.template_args, or remove it",
    "content": "leaves out some of its text, which may stand beside a tool call or hold a token that ends the reply",
}
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class Overlong(Refused):
    def __init__(self, tokens: int, context: int) -> None:
        # Harnesses know an overflow by the words that OpenAI's API starts it with.
        cause = f"This model's maximum context length is {context} tokens. The prompt has {tokens}."
        super().__init__(cause, CONTEXT_FULL)
        self.tokens = tokens


class ChatTemplate:
    def __init__(
        self,
        folder: Path,
        arguments: Mapping[str, Any] | None = None,
        tool_format: str | Mapping[str, Any] = "auto",
        processor_args: Mapping[str, Any] | None = None,
        *,
        sees_images: bool = False,
    ) -> None:
        self.tokenizer = _load(folder)
        self._variables = _variables(self.tokenizer)
        for name in (arguments or {}).keys() - self._variables:
            log.warning("rollout.template_args: the model's chat template takes no %s, so it is left out.", name)
        self._arguments = arguments or {}
        self._encoder = Encoder(self.tokenizer)
        self._images = ImageRenderer(folder, processor_args or {}, self.tokenizer, self._encoder)
        self.sees_images = sees_images
        """Whether images are shown, or else refused with the architecture's name. If not, each becomes a note."""
        self._special = {id for id, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        try:
            self._generation = _generation_config(folder)
            listed = as_list(self._generation.get("eos_token_id"))
            self._configured_stops = {*listed, self.tokenizer.eos_token_id} - {None}
            if not self._shows_plain_text():
                self.tokenizer.chat_template = probe.prelude("parts") + self.tokenizer.get_chat_template()
            if not self._shows_plain_text():
                raise ValueError("its chat template leaves out a message whose content is a plain text")
            self._study_template()
        except (Refused, ValueError) as error:
            raise InputError(f"model: {folder}: {error}") from error
        self._format = probe.choose_format(self, tool_format)
        self.native_tools = probe.OWN_TOOLS_MARK not in self.tokenizer.get_chat_template(tools=[probe.TOOL])
        self.tool_format = self._format.name
        """The name of the format in which replies are read."""
        self._response_template = self._template_to_save(tool_format)

    def _shows_plain_text(self) -> bool:
        return probe.QUESTION["content"] in self._text([probe.QUESTION, probe.ANSWER])

    def save(self, folder: Path) -> None:
        """Save the tokenizer, with what a server needs to prompt, end and parse replies as they were in training."""
        self.tokenizer.save_pretrained(folder)
        (folder / "chat_template.json").unlink(missing_ok=True)  # A processor would prefer it to the one just saved.
        saved_format.write_generation_config(folder, self._generation, self.stop_ids)
        if self._response_template:
            stops = [self.decode(as_tokens([id])) for id in self.stop_ids]
            saved_format.write_response_template(folder, saved_format.for_servers(self._response_template, stops))

    def _template_to_save(self, given: str | Mapping[str, Any]) -> Mapping[str, Any] | None:
        """The response template of the format in use, unless the tokenizer's own stays right."""
        if not isinstance(given, str):
            return given
        if published := getattr(self.tokenizer, "response_template", None):
            with suppress(ValueError, TypeError):
                if self.reads_back(ToolFormat("published", published)):
                    return None
        return saved_format.built_in(self.tool_format)

    def render(self, request: Request, context: int | None = None) -> Tokens:
        return self.prompt(request, context)[0]

    def prompt(self, request: Request, context: int | None = None) -> tuple[Tokens, Sequence[PromptImage]]:
        """Render the prompt as a production server would, except that what users and tools wrote stays text.

        Raises Overlong, without tokenising all of it, if it is far past the context.
        """
        text, with_images = self._prompt_text(request, context)
        return self._expanded(self._encoder.encode(text), with_images, context)

    async def prompt_off_the_loop(self, request: Request, context: int) -> tuple[Tokens, Sequence[PromptImage]]:
        """The same as `prompt`, with long new text tokenised off the event loop."""
        text, with_images = self._prompt_text(request, context)
        return self._expanded(await self._encoder.encode_off_the_loop(text), with_images, context)

    def _prompt_text(self, request: Request, context: int | None) -> tuple[str, Sequence[Message]]:
        """Also return the messages as they are arranged, if the model sees images in them."""
        messages = [
            {**message, "content": self._shown(message["content"])} if message["role"] in ("user", "tool") else message
            for message in request.messages
        ]
        prefill = messages.pop()["content"] if request.continue_final_message else ""
        shown, tools = self._arranger.arrange(messages), self._tools(request)
        if with_images := shown if self.sees_images and request.images else []:
            tools, prefill = self._images.defused([tools, prefill])
            shown = self._images.for_template(shown)
        text = self._text(shown, tools, self._arguments_for(request), ask=True) + prefill
        if context and (tokens := self._encoder.excess(text, context)):
            raise Overlong(tokens, context)
        return text, with_images

    def _expanded(
        self, ids: Tokens, with_images: Sequence[Message], context: int | None
    ) -> tuple[Tokens, Sequence[PromptImage]]:
        return self._images.expanded(ids, with_images, context) if with_images else (ids, ())

    def check_images(self, request: Request, context: int) -> None:
        """Raise Refused for an image that cannot be shown. It is slow for a new one, and any thread may call it."""
        if self.sees_images:
            self._images.check(request.images, context)

    def _shown(self, content: str) -> str:
        return rewritten(content if self.sees_images else with_notes(content), self._encoder.defuse)

    def write(self, request: Request, reply: Message) -> Tokens:
        """Write a reply as the tokens that the model would sample, with the one that ends its turn."""
        return self._write(self._format, request, reply)

    def turns(self, messages: Sequence[Message]) -> list[Message]:
        """Split each reply that has several calls, if the model makes one call in a reply."""
        return self._arranger.turns(messages)

    def write_whole(self, request: Request, reply: Message) -> tuple[Message, Tokens]:
        """Write a reply so that all it says is in the tokens. Also give the form of it that the template took.

        A thought goes where the model has its own. If it has no such place, it is text between <think> tags.
        Raises Refused with what would be lost.
        """
        for form in self._forms(request, reply):
            ids = self.write(request, form)
            if not (lost := self._lost(request, form, ids)):
                return form, ids
        raise Refused(f"the model's chat template {lost}")

    def find_stop(self, request: Request, prompt: Tokens, reply: Tokens, start: int = 0) -> tuple[int, str] | None:
        """Find the first stop text in what the reply says to the user, and its place in the reply's whole text.

        As at the hosted APIs, one in a thought or in a tool call stops nothing. The first `start` tokens have none.
        """
        if not request.stop:
            return None
        text = self.decode(reply)
        first = max(0, len(self.decode(reply[:start])) - max(map(len, request.stop)))
        starts = re.compile(f"(?={'|'.join(map(re.escape, request.stop))})")
        prefix = self._prefix(request, prompt)
        for place in (found.start() for found in starts.finditer(text, first)):
            for stop in (stop for stop in request.stop if text.startswith(stop, place)):
                if self._format.ends_in_content(prefix, text[:place], stop, _callable(request)):
                    return place, stop
        return None

    def parse(self, request: Request, prompt: Tokens, reply: Tokens) -> tuple[Message, bool]:
        """Give the reply's message, and whether it was cut. A tool call that was cut or does not parse stays text."""
        ended = int(reply[-1]) in self.stop_ids
        text = self.decode(reply[:-1] if ended else reply)
        if stop := self.find_stop(request, prompt, reply):
            text, ended = text[: stop[0]], True
        return self._format.parse(self._prefix(request, prompt), text, _callable(request), ended=ended), not ended

    def has_unparsed_call(self, request: Request, message: Message) -> bool:
        """Whether a reply that could have called a tool holds a call as text, in this model's format or another's."""
        if not (request.tools and request.may_call_tools) or "tool_calls" in message:
            return False
        return self._format.has_markup(message["content"]) or bool(find_call_markup(message["content"]))

    def _prefix(self, request: Request, prompt: Tokens) -> str:
        """Decode the end of the prompt, which may have opened a thought."""
        if request.continue_final_message:  # The agent gets only what follows its prefill.
            prompt = self.render(replace(request, messages=[*request.messages[:-1], {**probe.ANSWER, "content": ""}]))
        return self.decode(prompt[-_PREFIX_TOKENS:])

    def _forms(self, request: Request, reply: Message) -> Iterator[Message]:
        if not reply.get("reasoning_content") and (tagged := _TAGGED_THOUGHT.fullmatch(reply["content"])):
            yield {**reply, "reasoning_content": tagged["thought"].strip(), "content": tagged["answer"].strip()}
        yield reply
        if thought := reply.get("reasoning_content"):
            prefix = self._prefix(request, self.render(request)).rstrip()
            if self._format.thought_end == _THOUGHT_END and not prefix.endswith(_THOUGHT_END):
                text = f"<think>\n{thought.strip()}\n{_THOUGHT_END}\n\n{reply['content']}"
                yield {**{key: value for key, value in reply.items() if key != "reasoning_content"}, "content": text}

    def _lost(self, request: Request, reply: Message, ids: Tokens) -> str | None:
        """Say what of the reply is not in these tokens, if anything."""
        written = self.decode(ids)
        for key, loss in _LOSSES.items():
            said = (reply.get(key) or "").strip()
            # A tokenizer may normalise a text.
            if said not in written and self.decode(self._encoder.encode(said)).strip() not in written:
                return loss
        if not (calls := reply.get("tool_calls")):
            return None
        prompt = self.render(request)
        for call in (call["function"] for call in calls):
            asked = replace(request, tools=[_tool_for(call)], deferred_tools=(), may_call_tools=True, stop=())
            read = self.parse(asked, prompt, ids)[0].get("tool_calls", ())
            if not any(each["function"] == call for each in read):
                return f"cannot write its call of {call['name']} in a form that reads back the same"
        return None

    def _write(self, tool_format: ToolFormat, request: Request, reply: Message) -> Tokens:
        tools = self._tools(request)
        arguments = self._arguments_for(request)

        def text(*messages: Message) -> str:
            return self._text([probe.QUESTION, *messages], tools, arguments, ask=not messages)

        if "tool_calls" in reply:
            reply = {**reply, "tool_calls": [{"id": probe.CALLS[0]["id"], **call} for call in reply["tool_calls"]]}
        reply = self._arranger.reply(self.turns([reply])[0])
        bare = {key: value for key, value in reply.items() if key not in probe.THOUGHT}
        prompt = text()
        thinking = tool_format.opens_thought(self.decode(self.render(request)[-_PREFIX_TOKENS:]))
        # With thinking off, the prompt has closed the thought, and a teacher's has no place.
        whole = next((whole for whole in map(text, (reply, bare)) if whole.startswith(prompt)), None)
        if whole and thinking == tool_format.opens_thought(prompt):
            turn = whole.removeprefix(prompt)
        else:
            # The prompt opens or closes a thought in a way that the template does not repeat for a past reply.
            head = text(probe.ANSWER).rpartition(probe.ANSWER["content"])[0]
            whole = text(bare)
            if not whole.startswith(head := head.rstrip()):
                raise Fault("the model's chat template does not write a reply as a continuation of its prompt")
            thought = reply.get("reasoning_content", "") + tool_format.thought_end if thinking else ""
            turn = thought + whole.removeprefix(head).lstrip()
        end = self._call_end if "tool_calls" in reply else self._turn_end
        ids = [*self._encoder.encode(turn).tolist(), *end, *sorted(self.stop_ids)]
        if not (ends := [place for place, id in enumerate(ids) if id in self.stop_ids]):
            raise Fault("the model has no token that ends a reply")
        return as_tokens(ids[: ends[0] + 1])

    def _arguments_for(self, request: Request) -> dict[str, Any]:
        """Turn what a request asks for into variables of the template. The job's own variables win."""
        # A prefill is no thought.
        arguments: dict[str, Any] = dict.fromkeys(THINKING_SWITCHES, False) if request.continue_final_message else {}
        for field, wanted in template_wishes(request):
            taken = {name: value for name, value in wanted.items() if self._takes(name, value)}
            if not taken:
                warn_ignored(field, "It is ignored, since the model's chat template does not take it.")
            elif any(self._arguments.get(name, value) != value for name, value in taken.items()):
                warn_ignored(field, "It is ignored, since rollout.template_args decides it.")
            arguments |= taken
        return arguments

    def _takes(self, name: str, value: Any) -> bool:
        """Whether the template has this variable. Some refuse the levels of effort that they do not know."""
        try:
            return name in self._variables and bool(self._text([probe.QUESTION], (), {name: value}, ask=True))
        except Refused:
            return False

    def _tools(self, request: Request) -> Sequence[Tool]:
        """The APIs ask only for a tool's name, and some templates fail without the rest."""
        if self._takes_bare_tools:
            return request.tools
        rest = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return [{**tool, "function": {"name": "", **rest, **tool["function"]}} for tool in request.tools]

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

    def decode(self, ids: Tokens, skip_special_tokens: bool = False) -> str:
        return str(
            self.tokenizer.decode(
                ids.tolist(), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
            )
        )

    def prompt_for(self, messages: Sequence[Message], tool: Tool = probe.TOOL) -> str:
        """Apply the bare template to these messages and a tool. The result is empty if the template refuses them."""
        try:
            return self._text(messages, [tool], ask=True)
        except Refused:
            return ""

    def replace_source(self, source: str) -> None:
        """Take another chat template, which is then saved with the tokenizer."""
        self.tokenizer.chat_template = source
        self._study_template()

    def _study_template(self) -> None:
        """Find what the template refuses or drops, and the tokens that end a reply, which not every config lists."""
        self._arranger = Arranger(self.prompt_for)
        self._takes_bare_tools = bool(self.prompt_for([probe.QUESTION], probe.BARE_TOOL))
        answer = {**probe.ANSWER, **probe.THOUGHT}
        said = probe.ANSWER["content"]
        # GLM has no token for the end of a turn: its reply ends with the next role's.
        self._turn_end = (
            self._new_controls(self._text([probe.QUESTION, answer]), said)
            or self._new_controls(self._text([probe.QUESTION, answer, probe.QUESTION]), said)
        )[:1]
        stops = {*self._configured_stops, *self._turn_end}
        _, calls, *results = self._arranger.arrange([probe.QUESTION, probe.TWO_CALLS, *probe.RESULTS])
        text = self.prompt_for([probe.QUESTION, calls, *results]).partition(probe.RESULTS[0]["content"])[0]
        after = self._new_controls(text, probe.VALUES[len(calls["tool_calls"]) - 1])
        self._call_end = ([id for id in after if id in stops] or after)[:1]
        self.stop_ids = frozenset({*stops, *self._call_end})

    def _new_controls(self, text: str, last_words: str) -> list[int]:
        """List the control tokens after a reply's last words, without those that the reply also has before them."""
        before, found, after = text.rpartition(last_words)
        asked = self._text([probe.QUESTION]).rpartition(probe.QUESTION["content"])[2]
        reply = before.rpartition(probe.QUESTION["content"])[2]
        reply = reply.removeprefix(commonprefix([asked, reply]))  # noqa: RUF071 (these are not paths)
        inside = set(self._encoder.encode(reply).tolist())
        return [id for id in self._encoder.encode(after).tolist() if found and id in self._special - inside]

    def reads_back(self, tool_format: ToolFormat) -> bool:
        """Whether the template shows a tool and its result, and the format reads a call as the template writes it."""
        request = Request([probe.QUESTION], [probe.TOOL])
        shown = self.prompt_for([probe.QUESTION, probe.ONE_CALL, probe.RESULTS[0]])
        if not all(part in shown for part in (probe.TOOL["function"]["description"], probe.RESULTS[0]["content"])):
            return False
        try:
            prompt = self.render(request)
            reply = self._write(tool_format, request, probe.ONE_CALL)
        except (Refused, Fault):
            return False
        message = tool_format.parse(self.decode(prompt[-_PREFIX_TOKENS:]), self.decode(reply[:-1]), request.tools)
        return [call["function"] for call in message.get("tool_calls", ())] == [probe.CALLS[0]["function"]]


def _callable(request: Request) -> Sequence[Tool]:
    return [*request.tools, *request.deferred_tools] if request.may_call_tools else ()


def _tool_for(call: Mapping[str, Any]) -> Tool:
    """Make up a tool that takes just these arguments, since some formats need a schema to read their types."""
    properties = {key: {"type": _JSON_TYPES.get(type(value), "null")} for key, value in call["arguments"].items()}
    return {"type": "function", "function": {"name": call["name"], "parameters": {"properties": properties}}}


def _load(folder: Path) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"model: cannot load the tokenizer in {folder}: {str(error).splitlines()[0]}") from error
    if not tokenizer.chat_template:
        if (file := folder / "chat_template.jinja").exists():
            raise InputError(f"model: {file} is empty; put it back, or take an earlier checkpoint")
        raise InputError(f"model: {folder} has no chat template; take the model's instruct or chat version")
    saved_format.restore_response_template(tokenizer)
    return tokenizer


def _variables(tokenizer: Any) -> set[str]:
    """List the template's variables. Requests come from inside sandboxes, so transformers' own are left out."""
    reserved = {"messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters}
    words = re.findall(r"\w+", tokenizer.get_chat_template(tools=[probe.TOOL]))
    return {word for word in words if word not in reserved and not word.endswith(("_token", "_tokens", "_mask"))}


def _generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
