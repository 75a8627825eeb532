"""Reading `learner.warm_start.data`: chat messages, ATIF trajectories, and the episodes of a run."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longrein.core.chat import Request
from longrein.core.episode import UNPARSED
from longrein.core.errors import InputError
from longrein.core.images import parts_of
from longrein.core.session import Refused
from longrein.envs.files import validate
from longrein.envs.loading import first_few
from longrein.envs.row_images import with_images
from longrein.envs.rows import Row, nested, read_rows
from longrein.gateway.dialects import chat_completions
from longrein.jobs.train.demonstrations import chats
from longrein.jobs.train.demonstrations.trajectories import Trajectory, as_terminus_spoke
from longrein.rollout.mix import TaskRef
from longrein.runs.folder import RunFolder
from longrein.runs.inputs import Hasher, read_inputs

log = logging.getLogger(__name__)

_KEY = "learner.warm_start.data"
_DISTINCTIVE = 40
"""A task's statement of this many characters is also known inside a longer prompt."""


@dataclass(frozen=True)
class Dialogue:
    request: Request
    """The request has all its messages, and its tools."""
    replies: Sequence[int]
    """The places of the messages to train on."""


@dataclass(frozen=True)
class Demonstration:
    """One record. It has a dialogue for the agent, and one for each subagent."""

    place: str
    dialogues: Sequence[Dialogue]
    task: str | None = None
    """The id of its task, if it names one."""
    task_hash: str | None = None


def read_demonstrations(
    sources: Sequence[Path], train: Sequence[TaskRef] = (), val: Sequence[TaskRef] = (), sees_images: bool = False
) -> list[Demonstration]:
    """Read all records, but for those that are marked as not to be imitated, and those of the held-out tasks."""
    try:
        found = [demonstration for source in sources for demonstration in _read(source, sees_images)]
    except InputError as error:
        raise InputError(f"{_KEY}: {error}") from None
    held_out = _HeldOut(train, val, sees_images)
    for reason, is_out in (
        ("are marked as not to be trained on", lambda each: not any(part.replies for part in each.dialogues)),
        ("show held-out tasks of env.val", held_out.has),
    ):
        verdicts = list(map(is_out, found))
        if all(verdicts):
            raise InputError(f"{_KEY}: all its {len(found)} records {reason}, so there is nothing to train on")
        if places := [each.place for each, is_left_out in zip(found, verdicts, strict=True) if is_left_out]:
            log.warning("%s: these records %s, and are left out: %s.", _KEY, reason, first_few(places))
        found = [each for each, is_left_out in zip(found, verdicts, strict=True) if not is_left_out]
    return found


class _HeldOut:
    """Knows a held-out task by its hash, its id or its statement. What a training task has too is no sign."""

    def __init__(self, train: Sequence[TaskRef], val: Sequence[TaskRef], sees_images: bool) -> None:
        hasher = Hasher()
        self._hashes = {hasher.of(ref.task) for ref in val} - {hasher.of(ref.task) for ref in train}
        self._ids = _ids(val) - _ids(train)
        self._trained = _statements(train, sees_images)
        self._statements = _statements(val, sees_images) - self._trained
        self._distinctive = [statement for statement in self._statements if len(statement) >= _DISTINCTIVE]

    def has(self, demonstration: Demonstration) -> bool:
        if demonstration.task_hash in self._hashes or demonstration.task in self._ids:
            return True
        for dialogue in demonstration.dialogues:
            before_reply = dialogue.request.messages[: dialogue.replies[0]] if dialogue.replies else ()
            asked = {message["content"].strip() for message in before_reply if message["role"] == "user"}
            if asked & self._statements:
                return True
            if any(statement in text for text in asked - self._trained for statement in self._distinctive):
                return True
        return False


def _ids(tasks: Sequence[TaskRef]) -> set[str]:
    return {str(id) for ref in tasks for id in (ref.id, ref.task.id)}


def _statements(tasks: Sequence[TaskRef], sees_images: bool) -> set[str]:
    """The tasks of the built-in environments have the text that the agent is given."""
    texts = [text for ref in tasks if isinstance(text := getattr(ref.task, "statement", None), str)]
    if not sees_images:
        texts = ["".join(part for part in parts_of(text) if isinstance(part, str)) for text in texts]
    return {text.strip() for text in texts} - {""}


def _read(source: Path, sees_images: bool) -> list[Demonstration]:
    if not source.is_dir():
        return [_of_row(row, sees_images) for row in read_rows(source, (*chats.COLUMNS, "completion", "steps"))]
    if run := RunFolder(source).find_run():
        found = list(_of_run(run))
    else:
        found = [each for file in sorted(source.rglob("trajectory*.json")) for each in _read(file, sees_images)]
    if not found:
        raise InputError(f"{source} is neither a run with an episode that passed, nor has it a trajectory.json")
    return found


def _of_row(row: Row, sees_images: bool) -> Demonstration:
    cells = row.cells
    try:
        if chats.is_rejected(row):
            return Demonstration(row.place, [])
        if "steps" in cells:
            trajectory = validate(Trajectory, {name: nested(cell) for name, cell in cells.items()}, row.place)
            found = [
                (name, *chats.without_padding(messages, tools, row.is_padded))
                for name, messages, tools in trajectory.chats()
            ]
        else:
            found = [(str(cells.get("agent")), *chats.read_chat(row))]
        if sees_images:
            found = [(name, with_images(messages, row), tools) for name, messages, tools in found]
        dialogues = [_dialogue(*each, sees_images) for each in found]
    except InputError:
        raise
    except (Refused, ValueError) as error:
        raise InputError(f"{row.place}: {error}") from None
    if not any(message["role"] == "assistant" for _, messages, _ in found for message in messages[1:]):
        raise InputError(f"{row.place}: no message of the assistant follows another, so there is nothing to train on")
    about = cells["extra"] if isinstance(cells.get("extra"), dict) else cells
    task = next((str(about[key]) for key in ("task", "task_name", "task_id", "instance_id") if key in about), None)
    return Demonstration(row.place, dialogues, task)


def _dialogue(agent: str, messages: list[dict[str, Any]], tools: list[dict[str, Any]], sees_images: bool) -> Dialogue:
    """Raises Refused for what the gateway would refuse."""
    if agent.startswith("terminus-2"):
        messages, tools = as_terminus_spoke(messages), []
    request = chat_completions.read_request({"messages": messages, "tools": tools}, sees_images)
    wanted = (message["role"] == "assistant" and message["weight"] for message in messages)
    return Dialogue(request, [place for place, is_wanted in enumerate(wanted) if is_wanted and place])


def _of_run(run: RunFolder) -> Iterator[Demonstration]:
    """Yield the episodes that passed. A training run's validations are left out, since their tasks are held out."""
    inputs = read_inputs(run.path)
    with run.reading() as database:
        for episode in database.episodes("train" if run.job() == "train" else None):
            calls = (call for call in episode.calls if len(call.messages) > 1 and UNPARSED not in call.messages[-1])
            dialogues = [Dialogue(Request(call.messages, call.tools), [len(call.messages) - 1]) for call in calls]
            if dialogues and (episode.passed or run.job() == "serve"):
                digest = inputs.tasks.get(episode.split, {}).get(episode.task) if inputs else None
                yield Demonstration(f"{run.path}, step {episode.step}, {episode.task}", dialogues, episode.task, digest)
