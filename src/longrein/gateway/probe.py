"""A small conversation. What a chat template makes of it shows how the template treats real ones."""

from typing import Any

from longrein.core.chat import tool_call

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
