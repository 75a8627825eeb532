"""A small conversation shows how a chat template treats real ones.

It also chooses the model's tool format: the template writes a call, and the format that reads it back is the one.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from longrein.core.chat import tool_call
from longrein.core.episode import Message
from longrein.core.errors import InputError
from longrein.gateway.parsing import FORMATS, ToolFormat

log = logging.getLogger(__name__)

_PARAMETERS = {
    "type": "object",
    "properties": {"count": {"type": "integer", "description": "N."}, "text": {"type": "string", "description": "T."}},
}
TOOL: dict[str, Any] = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "Probe description.", "parameters": _PARAMETERS},
}
BARE_TOOL = {"type": "function", "function": {"name": "probe_tool"}}
SYSTEM = {"role": "system", "content": "Probe rules."}
QUESTION = {"role": "user", "content": "Probe question."}
THOUGHT = {"reasoning_content": "Probe thought.", "thinking": "Probe thought."}
ANSWER = {"role": "assistant", "content": "Probe answer."}
VALUES = "First value", "Second value"
CALLS = [
    tool_call("probe_tool", {"count": 2, "text": text}, id * 9)  # Mistral's templates want nine characters.
    for text, id in zip(VALUES, "ab", strict=True)
]
RESULTS = [{"role": "tool", "tool_call_id": call["id"], "content": "Probe result."} for call in CALLS]
ONE_CALL: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": CALLS[:1]}
TWO_CALLS: dict[str, Any] = {**ONE_CALL, "tool_calls": CALLS}

OWN_TOOLS_MARK = "{#- longrein:"
"""This mark starts a chat template to which longrein has added its own tools."""
_LFM2_MARK = "List of tools: "
_PRELUDES = Path(__file__).with_name("preludes")
"""A prelude is Jinja that goes before a chat template, to supply what that lacks."""
_KEY = "rollout.tool_format"


class ProbedTemplate(Protocol):
    """The part of a ChatTemplate that is needed here."""

    tokenizer: Any

    def prompt_for(self, messages: Sequence[Message]) -> str: ...

    def reads_back(self, tool_format: ToolFormat) -> bool: ...

    def replace_source(self, source: str) -> None: ...


def prelude(name: str) -> str:
    return (_PRELUDES / f"{name}.jinja").read_text().rstrip("\n")


def choose_format(template: ProbedTemplate, given: str | Mapping[str, Any]) -> ToolFormat:
    """With `auto`, a chat template that has no format that is known gets longrein's tools."""
    if given == "auto":
        return _detect(template)
    if isinstance(given, str) and given not in FORMATS:
        raise InputError(f"{_KEY}: there is no {given}; take one of auto, {', '.join(FORMATS)}")
    chosen = FORMATS[given] if isinstance(given, str) else _checked(_KEY, "the config's response template", given)
    if not template.reads_back(chosen):
        log.warning("%s does not read a tool call as the model's chat template writes it, or that has no tools.", _KEY)
    return chosen


def _detect(template: ProbedTemplate) -> ToolFormat:
    known = next(filter(template.reads_back, FORMATS.values()), None)
    shows_tools = TOOL["function"]["name"] in template.prompt_for([QUESTION])
    if shows_tools and (published := getattr(template.tokenizer, "response_template", None)):
        own = _checked("model", "the tokenizer's response template", published)
        # Where both read the same format, ours is the one that is tested against damaged calls.
        return known if known and template.reads_back(own) else own
    if known:
        return known

    source = template.tokenizer.get_chat_template()

    def works_with(tool_format: str, *preludes: str) -> bool:
        template.replace_source("".join(map(prelude, preludes)) + source)
        return template.reads_back(FORMATS[tool_format])

    if _LFM2_MARK in source and works_with("lfm2", "lfm2"):
        return FORMATS["lfm2"]
    if shows_tools or "tool_calls" in source:
        cause = "writes tool calls in a form that is not known here" if shows_tools else "does not list tools"
        log.warning("The model's chat template %s, so the model is shown longrein's tool format.", cause)
    else:
        log.info("The model's chat template has no tools, so the model is shown longrein's tool format.")
    works = works_with("hermes", "tools")
    if TOOL["function"]["description"] not in template.prompt_for([QUESTION]):  # it has no system role
        works = works_with("hermes", "tools", "no_system")
    if not works:
        log.warning("The model's chat template does not show longrein's tools either, so the model cannot call any.")
    return FORMATS["hermes"]


def _checked(key: str, name: str, response_template: Mapping[str, Any]) -> ToolFormat:
    try:
        return ToolFormat(name, response_template)
    except (ValueError, TypeError) as error:
        raise InputError(f"{key}: {name} is not valid: {error}") from error
