"""The user whom the agent talks to: a user simulator, or the script that goes with the reference solution."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from longrein.core.chat import Request, Tool, tool_call
from longrein.core.episode import Message
from longrein.core.judge import AuxiliaryClient
from longrein.core.session import Refused, derive_seed
from longrein.core.world import Action
from longrein.envs.tau2.scenarios import Scenario

STOP_TOKENS = re.compile("###(STOP|TRANSFER|OUT-OF-SCOPE)###")
_MAX_CALLS = 20
"""The most calls of the simulator's model before it must say something."""

CallTool = Callable[[str, Mapping[str, Any]], Awaitable[str]]
"""This function calls one of the customer's own tools."""


class UserSimulator:
    """A model that plays the customer. In its chat the agent has the role `user`, and only its replies appear."""

    def __init__(
        self, client: AuxiliaryClient, prompt: str, tools: Sequence[Tool], seed: int, stored: Sequence[Message]
    ) -> None:
        """In a replay or a branch, the `stored` replies are given before the model is asked."""
        self.replies: list[Message] = []
        self._client = client
        self._tools = tools
        self._seed = seed
        self._stored = stored
        self._messages: list[Message] = [{"role": "system", "content": prompt}]

    async def answer(self, text: str, call_tool: CallTool) -> str:
        """Answer the agent. Raises Refused if the simulator cannot go on, which the agent's words may have caused."""
        self._messages.append({"role": "user", "content": text})
        for _ in range(_MAX_CALLS):
            reply = await self._next_reply()
            said = str(reply["content"] or "").strip()
            if not (calls := reply.get("tool_calls")):
                said = said or "(says nothing)"
                self._messages.append({"role": "assistant", "content": said})
                return said
            calls = [{**call, "id": f"c{len(self._messages):04}{number:04}"} for number, call in enumerate(calls)]
            self._messages.append({"role": "assistant", "content": said, "tool_calls": calls})
            for call in calls:
                result = await call_tool(call["function"]["name"], call["function"]["arguments"])
                self._messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        raise Refused(f"it called tools {_MAX_CALLS} times in a row, and said nothing")

    async def _next_reply(self) -> Message:
        number = len(self.replies)
        if number < len(self._stored):
            reply = self._stored[number]
        else:
            request = Request(list(self._messages), self._tools)
            reply = (await self._client.ask(request, self._seed, derive_seed(self._seed, "user", number))).message
        self.replies.append(reply)
        return reply


class ScriptedUser:
    """A customer who states the request, takes the user's share of the task's actions when asked, and leaves."""

    def __init__(self, scenario: Scenario) -> None:
        case = scenario.spec.user_scenario.instructions
        if not isinstance(case, str):
            case = "\n".join(filter(None, [case.reason_for_call, case.known_info]))
        self._turns: list[tuple[Sequence[Any], str]] = [([], case)]
        self.replies: list[Message] = []
        """What a simulator's model would have answered, for a branch that starts from the reference."""
        self.reference: list[Action] = []
        for side, run in groupby(scenario.actions, lambda action: action.requestor):
            actions = list(run)
            if side == "assistant":
                self.reference += [Action(action.name, action.arguments) for action in actions]
            else:
                steps = "; ".join(action.get_func_format() for action in actions)
                self.reference.append(Action.reply(f"Please do this: {steps}"))
                self._turns.append((actions, "I have done that."))
        criteria = scenario.spec.evaluation_criteria
        facts = (criteria and criteria.communicate_info) or ()
        self.reference.append(Action.reply(" ".join([*(f"{fact}." for fact in facts), "Goodbye."])))

    async def answer(self, text: str, call_tool: CallTool) -> str:
        actions, said = self._turns.pop(0) if self._turns else ([], "###STOP###")
        for action in actions:
            await call_tool(action.name, action.arguments)
        if calls := [tool_call(action.name, action.arguments) for action in actions]:
            self.replies.append({"role": "assistant", "content": "", "tool_calls": calls})
        self.replies.append({"role": "assistant", "content": said})
        return said
