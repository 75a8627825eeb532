"""The SFT stage, or warm start. Its batches come from a teacher's episodes that passed, or from files."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from longrein.algorithms.config import Algorithm
from longrein.algorithms.examples import marked, sft_examples
from longrein.algorithms.losses import Sft
from longrein.algorithms.selectors import Epochs
from longrein.config.schema import Config
from longrein.core.engine import Unsampled
from longrein.core.episode import Call, Episode, Group, Message
from longrein.core.errors import Fault, InputError
from longrein.core.session import Refused
from longrein.core.task import Grade
from longrein.core.tokens import Prefixes
from longrein.gateway.template import ChatTemplate, Overlong
from longrein.jobs.rounds import training_round
from longrein.jobs.train.demonstrations import Demonstration
from longrein.jobs.train.recipe import Batch, Update
from longrein.rollout.mix import START, Bookmark, TaskRef, bookmark_after, tasks_of_step
from longrein.rollout.scheduler import Scheduler

log = logging.getLogger(__name__)

_UNGRADED = Grade(0.0, False, "skipped")
_FILES = "warm_start.data"
"""The name of the records in a bookmark. No part of a mix can have it."""


@dataclass(frozen=True)
class SftFromTeacher:
    config: Config
    algorithm: Algorithm
    tasks: Sequence[TaskRef]
    scheduler: Scheduler
    """The teacher answers its sessions."""
    group_size: int
    since: Bookmark = START

    async def batch(self, step: int) -> Batch:
        tasks = tasks_of_step(self.tasks, self.config.seed, step, self.config.rollout.tasks_per_step, since=self.since)
        groups = await self.scheduler.play(training_round(self.config, step, tasks, self.group_size))
        self.scheduler.check_voids(groups)
        return _batch(self.config, step, [marked(group, list(filter(self._counts, group))) for group in groups])

    def bookmark(self, step: int) -> Bookmark:
        return bookmark_after(self.tasks, self.config.seed, step, self.config.rollout.tasks_per_step, self.since)

    def _counts(self, episode: Episode) -> bool:
        return episode.reward is not None and episode.passed and not self.algorithm.ignores(episode)


@dataclass(frozen=True)
class SftFromFiles:
    """This stage trains on stored conversations, as the tokens with which the model would have given their replies."""

    config: Config
    demonstrations: Sequence[Demonstration]
    template: ChatTemplate
    context: int
    group_size: int
    since: Bookmark = START

    def check(self) -> None:
        """Render all that the warm start will take, so that a bad record stops the job before its first step."""
        steps = range(self.since.step + 1, self.config.learner.warm_steps + 1)
        for number in sorted({number for step in steps for number in self._numbers(step)}):
            self._calls(self.demonstrations[number])

    async def batch(self, step: int) -> Batch:
        return _batch(self.config, step, await asyncio.to_thread(self._groups, step))

    def bookmark(self, step: int) -> Bookmark:
        return Bookmark(step, {_FILES: self._epochs.place_at(self._position_after(step))})

    def _groups(self, step: int) -> list[Group]:
        taken = [self.demonstrations[number] for number in self._numbers(step)]
        return [
            [Episode(each.place, "train", step, "done", _UNGRADED, self._calls(each), group=group, trained=True)]
            for group, each in enumerate(taken)
        ]

    def _numbers(self, step: int) -> list[int]:
        first, last = self._position_after(step - 1), self._position_after(step)
        return [int(number) for number in self._epochs.take(first, last - first)]

    def _position_after(self, step: int) -> int:
        count = self.config.rollout.tasks_per_step * self.group_size
        return self._epochs.start.position + (step - self.since.step) * count

    @cached_property
    def _epochs(self) -> Epochs:
        numbers = [str(number) for number in range(len(self.demonstrations))]
        return Epochs(numbers, self.config.seed, self.since.place_in(_FILES))

    def _calls(self, demonstration: Demonstration) -> list[Call]:
        try:
            return list(self._rendered(demonstration))
        except (Refused, Fault) as error:
            raise InputError(f"learner.warm_start.data: {demonstration.place}: {error}") from None

    def _rendered(self, demonstration: Demonstration) -> Iterator[Call]:
        prompts = Prefixes()
        for dialogue in demonstration.dialogues:
            messages = list(dialogue.request.messages)
            for place in dialogue.replies:
                for before, reply in self._turns(messages, place):
                    request = replace(dialogue.request, messages=before, continue_final_message=False)
                    self.template.check_images(request, self.context)
                    prompt, images = self.template.prompt(request, self.context)
                    try:
                        written, ids = self.template.write_whole(request, reply)
                    except Refused as refusal:
                        raise Refused(f"message {place + 1}: {refusal}") from None
                    if len(prompt) + len(ids) > self.context:
                        raise Overlong(len(prompt) + len(ids), self.context)
                    said = [*before, written]
                    yield Call(prompts.hold(prompt), Unsampled.of(ids), 1.0, said, request.tools, images=images)
                    if reply is messages[place]:  # Later prompts show it as the model will have given it.
                        messages[place] = written

    def _turns(self, messages: Sequence[Message], place: int) -> Iterator[tuple[list[Message], Message]]:
        """Yield a reply with the messages before it. A model that makes one call at a time gives it in several."""
        results = takewhile(lambda message: message["role"] == "tool", messages[place + 1 :])
        turns = self.template.turns([messages[place], *results])
        for number, turn in enumerate(turns):
            if turn["role"] == "assistant":
                yield [*messages[:place], *turns[:number]], turn


def _batch(config: Config, step: int, groups: Sequence[Group]) -> Batch:
    if not (examples := sft_examples([episode for group in groups for episode in group if episode.trained])):
        log.warning("Step %d has nothing to train on: the teacher passed no episode that counts.", step)
    return Batch(groups, examples, Update(step, Sft(), config.learner.lr_of(step)), prefix="teacher_")
