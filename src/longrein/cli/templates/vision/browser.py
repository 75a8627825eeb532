"""MiniWoB's web pages in Chromium. The model gets only a screenshot, which has the task, and says what to click."""

import asyncio
import logging
import os
import shutil
from contextlib import asynccontextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache

import gymnasium
import miniwob
from miniwob.action import ActionTypes
from miniwob.reward import get_raw_reward
from PIL import Image
from pydantic import PrivateAttr

from longrein.core.errors import Fault, InputError
from longrein.core.world import Action, Environment, Grade, Task, World

logging.getLogger().addHandler(logging.NullHandler())  # or MiniWoB would have each line of the log printed twice


class Browser:
    """One Chromium serves all episodes in turn. A page depends only on its seed, so each action loads it again."""

    def __init__(self, page):
        for variable, program in (("MINIWOB_CHROME_BINARY", "chromium"), ("MINIWOB_CHROMEDRIVER", "chromedriver")):
            if not os.environ.setdefault(variable, shutil.which(program) or ""):
                raise InputError(f"there is no program {program}; install it, or give its path as {variable}")
        gymnasium.register_envs(miniwob)
        self.env = gymnasium.make(f"miniwob/{page}-v1", reward_processor=get_raw_reward, disable_env_checker=True)
        self.turn = asyncio.Lock()
        self.look, self.click = cache(self.look), cache(self.click)

    async def do(self, action, *arguments):
        async with self.turn:
            try:
                return await asyncio.to_thread(action, *arguments)
            except Exception as error:
                raise Fault(f"the browser failed: {error}") from error

    def look(self, seed):
        """Give the page's screenshot, the number of each element by its text, and the text that the task names."""
        seen, _ = self.env.reset(seed=seed)
        elements = {each["text"]: each["ref"] for each in seen["dom_elements"] if each["ref"] > 0}
        return Image.fromarray(seen["screenshot"]), elements, dict(seen["fields"]).get("target")

    def click(self, seed, element):
        """Say whether the page pays for this click."""
        self.env.reset(seed=seed, options={"record_screenshots": False})
        _, reward, *_ = self.env.step(self.env.unwrapped.create_action(ActionTypes.CLICK_ELEMENT, ref=element))
        self.env.unwrapped.set_record_screenshots(True)
        return reward > 0


def plain(text):
    return text.strip(' .,"\n').lower()


@dataclass(frozen=True)
class Page(Task):
    seed: int


class Visit(World):
    def __init__(self, browser, seed, question, screenshot, elements, target):
        self.browser, self.seed, self.elements, self.target = browser, seed, elements, target
        self.opening = [screenshot, question]
        self.passed = False

    async def respond(self, text):
        """Click the element that has this text, or else one that differs only in its case or its punctuation."""
        alike = [label for label in self.elements if plain(label) == plain(text)]
        if label := next(iter(get_close_matches(text.strip(), alike, cutoff=0)), None):
            self.passed = await self.browser.do(self.browser.click, self.seed, self.elements[label])

    async def grade(self):
        return Grade(reward=float(self.passed), passed=self.passed)

    async def reference(self):
        return [Action.reply(self.target)] if self.target else None


class MiniWob(Environment):
    page: str = "click-link"  # Any page that one click on a text solves, such as click-button or identify-shape.
    question: str = "Which link should be clicked?\nAnswer briefly."
    train: int = 1000
    val: int = 100

    needs_sandbox = False
    _browser: Browser | None = PrivateAttr(default=None)

    def load(self, split):
        seeds = range(self.train) if split == "train" else range(10**9, 10**9 + self.val)
        return [Page(f"page-{seed}", seed) for seed in seeds]

    @asynccontextmanager
    async def ready(self, connect):
        ready = self.model_copy()
        ready._browser = await asyncio.to_thread(Browser, self.page)
        try:
            yield ready
        finally:
            ready._browser.env.close()

    @asynccontextmanager
    async def open(self, task, runtime):
        seen = await self._browser.do(self._browser.look, task.seed)
        yield Visit(self._browser, task.seed, self.question, *seen)
