"""A Strands Agent with its stock OpenAIModel, and the World's tools."""

import base64
from typing import Any

import openai.resources.chat  # noqa: F401  # the client imports this lazily, which each fork would pay for
from strands import Agent
from strands.models.openai import OpenAIModel
from strands.tools.tools import PythonAgentTool

from .session import Session


def run(message: str, session: Session) -> str:
    if "agent" not in session.state:
        # The client must not give up on a reply that waits its turn in the engine.
        client = {"base_url": session.base_url, "api_key": session.api_key, "timeout": None}
        session.state["agent"] = Agent(
            model=OpenAIModel(client_args=client, model_id=session.model),
            tools=[_tool(session, schema["function"]) for schema in session.schemas],
            system_prompt=session.system or None,
            **{"callback_handler": None, **session.options},
        )
    return str(session.state["agent"](message)).removesuffix("\n")


def _block(part: dict[str, Any]) -> dict[str, Any]:
    if "text" in part:
        return {"text": part["text"]}
    head, _, data = part["image_url"]["url"].partition(";base64,")
    return {"image": {"format": head.partition("/")[2], "source": {"bytes": base64.b64decode(data)}}}


def _tool(session: Session, function: dict[str, Any]) -> Any:
    async def call(use: Any, /, **_: Any) -> Any:
        content = await session.acall(function["name"], use["input"])
        blocks = [{"text": content}] if isinstance(content, str) else list(map(_block, content))
        return {"toolUseId": use["toolUseId"], "status": "success", "content": blocks}

    name = function["name"]
    schema = {"json": function["parameters"]}
    return PythonAgentTool(name, {"name": name, "description": function["description"], "inputSchema": schema}, call)
