"""A multi-turn environment of a user's own, which a tiny random model passes now and then: each reply must be even."""

from contextlib import asynccontextmanager
from typing import ClassVar

from longrein.core.world import Action, Environment, Grade, Task, World


class Climb(World):
    def __init__(self, opening, height):
        self.opening, self.height, self.climbed = opening, height, 0

    async def respond(self, text):
        if sum(text.encode()) % 2:
            return None
        self.climbed += 1
        return f"Stair {self.climbed}." if self.climbed < self.height else None

    async def reference(self):
        return [Action.reply("bd")] * self.height

    async def grade(self):
        return Grade(float(self.climbed == self.height), self.climbed == self.height)


class Stairs(Environment):
    height: int = 4

    needs_sandbox: ClassVar[bool] = False

    def load(self, split):
        return [Task(f"{split}-{number}") for number in range(2)]

    @asynccontextmanager
    async def open(self, task, runtime):
        yield Climb(task.id, self.height)
