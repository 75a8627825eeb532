"""A model behind Amazon Bedrock's Converse API."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from longrein.core.auxiliary import AuxiliaryModel
from longrein.core.chat import Request, Responder, Response, Rules, Tool, tool_call
from longrein.core.episode import Message
from longrein.core.errors import Fault
from longrein.core.session import CONTEXT_FULL, Refused, is_context_overflow
from longrein.system.aws import AwsFault, Service, open_service


@contextmanager
def open_bedrock(speaker: AuxiliaryModel, place: str) -> Iterator[Responder]:
    patience: dict[str, Any] = {"timeout": speaker.timeout, "attempts": speaker.attempts}
    with open_service("bedrock-runtime", place, region=speaker.region, url=speaker.base_url, **patience) as service:
        yield _Client(speaker, service)


class _Client(Responder):
    def __init__(self, speaker: AuxiliaryModel, service: Service) -> None:
        self._speaker, self._service = speaker, service

    async def respond(self, request: Request, rules: Rules, seed: int) -> Response:
        body: dict[str, Any] = {
            "modelId": self._speaker.model,
            "system": [{"text": message["content"]} for message in request.messages if message["role"] == "system"],
            "messages": _turns(request.messages),
            "toolConfig": request.tools and {"tools": list(map(_spec, request.tools))},
            "inferenceConfig": {"temperature": rules.temperature, "maxTokens": rules.max_reply_tokens},
            "additionalModelRequestFields": self._speaker.extra,
        }
        try:
            answer = await self._service.call("converse", **{key: value for key, value in body.items() if value})
        except AwsFault as fault:
            if fault.code in ("ValidationException", "ModelErrorException") and is_context_overflow(str(fault)):
                raise Refused(str(fault), CONTEXT_FULL) from None
            raise
        if answer.get("stopReason") == "model_context_window_exceeded":
            raise Refused(f"The reply of {self._speaker.model} met the end of its context.", CONTEXT_FULL)
        try:
            return _incoming(request, answer)
        except LookupError:
            raise Fault(f"{self._speaker.model} on Bedrock gave no message: {answer!r:.300}") from None


def _turns(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Converse wants the roles to alternate, and no empty text. Tools' results are the user's."""
    turns: list[dict[str, Any]] = []
    for message in (message for message in messages if message["role"] != "system"):
        blocks: list[Any] = [{"text": message["content"]}] if message["content"].strip() else []
        if message["role"] == "tool":
            blocks = [{"toolResult": {"toolUseId": message["tool_call_id"], "content": blocks or [{"text": "None"}]}}]
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            blocks.append({"toolUse": {"toolUseId": call["id"], "name": name, "input": arguments}})
        role = "assistant" if message["role"] == "assistant" else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += blocks
    return turns


def _spec(tool: Tool) -> dict[str, Any]:
    name, description, parameters = (tool["function"][key] for key in ("name", "description", "parameters"))
    return {"toolSpec": {"name": name, "description": description, "inputSchema": {"json": parameters}}}


def _incoming(request: Request, answer: Any) -> Response:
    blocks, usage = answer["output"]["message"]["content"], answer["usage"]
    message: dict[str, Any] = {"role": "assistant", "content": "".join(block.get("text", "") for block in blocks)}
    if uses := [block["toolUse"] for block in blocks if "toolUse" in block]:
        message["tool_calls"] = [tool_call(use["name"], use["input"]) for use in uses]
    response = Response.without_tokens(request, message, cut=answer["stopReason"] == "max_tokens")
    return replace(response, prompt_tokens=usage["inputTokens"], reply_tokens=usage["outputTokens"])
