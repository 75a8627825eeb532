"""Your own environment and your own agent. The task: look up a customer's order, and say what is in it."""

import random
from contextlib import asynccontextmanager
from dataclasses import dataclass

from longrein.core.tools import tool
from longrein.core.world import Action, Environment, Grade, Task, World

ITEMS = ["lamp", "kettle", "chair", "radio", "mirror", "pillow", "ladder", "clock"]


def run(message, session):
    """The agent. It runs in a process of its own, once for each user message. Any client library works here."""
    session.messages.append({"role": "user", "content": message})
    while True:
        reply = session.complete(session.messages, tools=session.schemas)
        session.messages.append(reply)
        if not reply.get("tool_calls"):
            return reply["content"]
        for call in reply["tool_calls"]:
            result = session.call(call["function"]["name"], call["function"]["arguments"])
            session.messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


@dataclass(frozen=True)
class Order(Task):
    number: int
    item: str


class Desk(World):
    """What one episode acts on."""

    def __init__(self, order):
        self.order, self.answer = order, ""
        self.opening = f"What is in my order {order.number}?"
        self.tools = [tool(self.look_up)]

    def look_up(self, number: int):
        """Say what an order holds."""
        return self.order.item if number == self.order.number else "There is no such order."

    async def respond(self, text):
        self.answer = text
        return  # or the user's next message

    async def grade(self):
        right = [item for item in ITEMS if item in self.answer.lower()] == [self.order.item]
        return Grade(reward=float(right), passed=right)

    async def reference(self):
        """Optional. `check` and the warm start play it."""
        return [Action("look_up", {"number": self.order.number}), Action.reply(f"It holds a {self.order.item}.")]


class Shop(Environment):
    orders: int = 16  # Each field is a key of the `env` section.

    def load(self, split):
        numbers = range(100, 900) if split == "train" else range(900, 1000)
        draw = random.Random(split)
        return [Order(f"order-{n}", n, draw.choice(ITEMS)) for n in draw.sample(numbers, self.orders)]

    @asynccontextmanager
    async def open(self, task, runtime):
        yield Desk(task)
