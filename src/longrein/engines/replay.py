"""The engine `replay` answers each call with the reply that a stored episode got, so that `eval` can grade it again."""

import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from longrein.core.chat import ChatBackend, Request, Responder, Response, Rules
from longrein.core.errors import Fault, InputError
from longrein.core.settings import LocalPath
from longrein.envs.loading import first_few
from longrein.rollout.mix import TaskRef
from longrein.rollout.playback import Playback
from longrein.rollout.scheduler import Round
from longrein.runs.database import Database
from longrein.runs.folder import RunFolder
from longrein.runs.tokenizer import find_tokenizer, has_response_template

log = logging.getLogger(__name__)


class Replay(ChatBackend):
    kind: str = "replay"
    run: LocalPath
    """The folder of the training run or the eval whose episodes are played again. It is only read."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Responder]:
        with self._folder.reading() as database:
            yield _StoredModel(self._folder, database, self._folder.stored_config())

    def pinned(self) -> "Replay":
        """A folder of evals stands for its latest, which is about to be the replay itself."""
        return self.model_copy(update={"run": self._folder.path})

    def recorded(self, tasks: Sequence[TaskRef]) -> list[TaskRef]:
        """Keep the tasks that the run has played."""
        with self._folder.reading() as database:
            latest = database.latest_episodes()
        if len(missing := [str(task.id) for task in tasks if str(task.id) not in latest]) == len(tasks):
            raise InputError(f"engine.run: {self.run} has no episode of any task of env.val")
        if missing:
            log.warning("%s has no episode of these tasks, which are left out: %s", self.run, first_few(missing))
        return [task for task in tasks if str(task.id) in latest]

    def round_of(self, round: Round) -> Round:
        """Each task gets the episodes of its latest validation, or else training step, with all their calls."""
        rules = replace(round.rules, seed=self._folder.stored_config().get("seed", 0))
        with self._folder.reading() as database:
            latest = database.latest_episodes()
            records = {task.id: [database.episode(row["id"]) for row in latest[str(task.id)]] for task in round.tasks}

        async def playbacks(task: TaskRef) -> list[Playback]:
            return [
                Playback.of(record, len(record.calls), replace(rules, progress=(record.step, rules.progress[1])))
                for record in records[task.id]
            ]

        return replace(round, playbacks=playbacks)

    @property
    def _folder(self) -> RunFolder:
        try:
            return RunFolder(self.run).readable()
        except InputError as error:
            raise InputError(f"engine.run: {error}") from None


class _StoredModel(Responder):
    """What agents and graders are told of the model that the run had. Its replies come from the playbacks."""

    def __init__(self, run: RunFolder, database: Database, config: Mapping[str, Any]) -> None:
        self.native_tools = bool(database.select("SELECT 1 FROM calls WHERE tools != '[]' LIMIT 1"))
        self.sees_images = database.images.exists()
        self.context = config.get("rollout", {}).get("max_context")
        if database.select("SELECT 1 FROM calls WHERE length(reply) LIMIT 1") and (tokenizer := find_tokenizer(run)):
            self.decode = lambda ids, skip_special_tokens=False: tokenizer.decode(list(ids), skip_special_tokens)
            self.has_response_template = has_response_template(run)

    async def respond(self, request: Request, rules: Rules, seed: int) -> Response:
        raise Fault("the engine replay serves only `longrein eval`")
