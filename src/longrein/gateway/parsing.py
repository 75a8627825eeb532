"""From a reply's text to a message, through transformers' response templates."""

from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from longrein.core.chat import Tool, is_too_complex
from longrein.core.episode import Message

ResponseTemplate = Mapping[str, Any]

THINK = "<think>"


def _template(**tool_calls: Any) -> ResponseTemplate:
    fields = {
        "reasoning_content": {"open_pattern": rf"^\s*{THINK}", "close": "</think>"},
        "content": {"repeats": True, "join": "\n"},
        **({"tool_calls": {"repeats": True, **tool_calls}} if tool_calls else {}),
    }
    # Only an opening <think> carries over from the prompt, and `parse` passes nothing else.
    return {"start_anchor_pattern": "^", "fields": fields}


NO_TOOLS = _template()
JSON_TOOLS = _template(
    open="<tool_call>", close="</tool_call>", content="json", transform={"type": "function", "function": "{content}"}
)
"""Qwen 2.5 and 3, and our own template."""
XML_TOOLS = _template(
    open_pattern=r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    close_pattern=r"</function>\s*</tool_call>",
    content="xml-inline",
    content_args={"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    transform={"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
)
"""Qwen3-Coder."""
BARE_TOOLS = _template(
    open_pattern=r'^\s*(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*"parameters":',
    close_pattern=r"\}\s*\Z",
    content="json",
    transform={"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
)
"""Llama 3: the whole reply is one JSON object."""


def parse(tokenizer: Any, template: ResponseTemplate, prefix: str, text: str, tools: Sequence[Tool]) -> Message | None:
    """The assistant's message, or None if the text does not fit the template."""
    try:
        parsed = tokenizer.parse_response(text, template, prefix=prefix, tools=list(tools) or None)
        calls = [_checked(call["function"]) for call in parsed.get("tool_calls") or ()]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    message = {"role": "assistant", "content": (parsed.get("content") or "").strip()}
    if (reasoning := parsed.get("reasoning_content", parsed.get("thinking"))) is not None:
        message["reasoning_content"] = reasoning
    return {**message, "tool_calls": calls} if calls else message


def _checked(function: Any) -> Mapping[str, Any]:
    name, arguments = function["name"], function.get("arguments", {})
    if not (isinstance(name, str) and isinstance(arguments, dict)) or is_too_complex(arguments):
        raise TypeError("not a function call")
    # Python's parser takes NaN and half characters, which no agent's does.
    return {"type": "function", "function": orjson.loads(orjson.dumps({"name": name, "arguments": arguments}))}
