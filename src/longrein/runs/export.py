"""Episodes as plain data, in the form that `longrein export` prints."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longrein.core.episode import Call
from longrein.runs.folder import RunFolder


def export(run: Path, messages: bool = False) -> Iterator[dict[str, Any]]:
    with RunFolder(run).reading() as database:
        for episode in database.episodes():
            grade = episode.grade
            yield {
                **{name: getattr(episode, name) for name in ("task", "split", "step", "group", "sample", "outcome")},
                "verdict": grade.verdict if grade else "skipped",
                "passed": grade.passed if grade else None,
                "reward": episode.reward,
                "detail": episode.detail,
                "stderr": episode.stderr,
                "tests": grade.tests if grade else {},
                "test_log": grade.log if grade else "",
                "calls": [
                    {**_content(call, messages), **_sampling(call), "trained": episode.trained}
                    for call in episode.calls
                ],
            }


def _content(call: Call, messages: bool) -> dict[str, Any]:
    if messages:
        return {"messages": call.messages, "tools": call.tools}
    return {"prompt_ids": call.prompt.tolist(), "reply_ids": call.reply.ids.tolist()}


def _sampling(call: Call) -> dict[str, Any]:
    reply = call.reply
    return {"logprobs": reply.logprobs.tolist(), "versions": reply.versions.tolist(), "temperature": call.temperature}
