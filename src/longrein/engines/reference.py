"""A chat backend that needs no model. It replays each task's reference solution through the agent's own tools."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from longrein.core.chat import ChatBackend, Request, Responder, Response, Rules, tool_call
from longrein.core.episode import Message
from longrein.core.errors import Fault
from longrein.core.world import REPLY, Action

_SHELL_TOOL = re.compile("bash|shell|terminal|command|exec|run", re.IGNORECASE)
_SHELL_KEYS = ("command", "cmd", "script")
_FILLERS = {"string": "run", "integer": 60, "number": 60, "boolean": True, "array": [], "object": {}}


class Reference(ChatBackend):
    kind: str = "reference"

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Responder]:
        yield _ReferenceResponder()


class _ReferenceResponder(Responder):
    needs_reference = True
    sees_images = True

    async def respond(self, request: Request, rules: Rules, seed: int) -> Response:
        # An agent that has tools leaves them out when it only wants text, such as a summary.
        with_tools = sum(bool(call.tools) for call in request.earlier)
        number = with_tools if request.tools or with_tools else len(request.earlier)
        if with_tools and not request.tools:
            message = _say("The work is under way.")
        elif number < len(rules.reference):
            message = _as_message(rules.reference[number], request, rules.tool_names)
        else:
            message = _say("Done.")
        return Response.without_tokens(request, message)


def _say(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _as_message(action: Action, request: Request, renamed: Mapping[str, str]) -> Message:
    if action.tool == REPLY:
        return _say(action.arguments["text"])
    if action.tool == "bash" and not request.tools:
        return _say(f"```bash\n{action.arguments['command']}\n```")
    original_names = {new: old for old, new in renamed.items()}
    tools = [*request.tools, *request.deferred_tools]
    offered = {original_names.get(tool["function"]["name"], tool["function"]["name"]): tool for tool in tools}
    # An MCP client puts its name for the server in front.
    for name in sorted(offered, key=lambda name: (name != action.tool, not name.endswith(f"_{action.tool}"))):
        function = offered[name]["function"]
        schema = function.get("parameters") or {}
        if (arguments := _arguments_for(action, name, schema.get("properties") or {})) is not None:
            return {**_say(""), "tool_calls": [tool_call(function["name"], _with_required(arguments, schema))]}
    raise Fault(f"the reference calls {action.tool}, and the agent's tools are: {', '.join(offered) or 'none'}")


def _arguments_for(action: Action, name: str, properties: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The action's arguments for this tool, if it can do the action."""
    if action.tool != "bash":
        return action.arguments if name == action.tool or name.endswith(f"_{action.tool}") else None
    keys = [key for key in _SHELL_KEYS if key in properties] or list(properties)
    if not (_SHELL_TOOL.search(name) and keys and (keys[0] in _SHELL_KEYS or len(keys) == 1)):
        return None
    command = action.arguments["command"]
    return {keys[0]: ["bash", "-c", command] if _type(properties[keys[0]]) == "array" else command}


def _with_required(arguments: Mapping[str, Any], schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """With a plain value for whatever else the tool requires, such as a description."""
    properties = schema.get("properties") or {}
    missing = {key: properties.get(key) for key in schema.get("required") or () if key not in arguments}
    return {**arguments, **{key: _FILLERS.get(_type(kind)) for key, kind in missing.items()}}


def _type(schema: Any) -> str:
    return str(schema.get("type")) if isinstance(schema, dict) else ""
