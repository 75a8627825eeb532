"""What `longrein export` prints: episodes as plain data, as SWE-bench's predictions, or as Harbor's trajectories."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from longrein.core.episode import Call, Episode, Message
from longrein.core.errors import InputError
from longrein.core.images import Image, images_in, with_notes, with_parts
from longrein.core.version import __version__
from longrein.runs.conversation import conversation
from longrein.runs.folder import RunFolder
from longrein.runs.images import ImageFolder

Json = dict[str, Any]


def export(run: Path, messages: bool = False) -> Iterator[Json]:
    with RunFolder(run).reading() as database:
        shown = partial(_with_paths, database.images)
        for episode in database.episodes():
            grade = episode.grade
            yield {
                **{name: getattr(episode, name) for name in ("task", "split", "step", "group", "sample", "outcome")},
                "verdict": grade.verdict if grade else "skipped",
                "passed": None if episode.reward is None else episode.passed,
                "reward": episode.reward,
                "reward_parts": grade.parts if grade else {},
                "turn_rewards": grade.turn_rewards if grade else (),
                "advantage": episode.advantage,
                "no_signal": episode.no_signal,
                "cut_replies": [number for number, call in enumerate(episode.calls) if call.cut],
                "unanswered": shown(episode.unanswered),
                "detail": episode.detail,
                "stderr": episode.stderr,
                "tests": grade.tests if grade else {},
                "test_log": grade.log if grade else "",
                "patch": grade.patch if grade else None,
                "usage": episode.usage,
                "unparsed_tool_calls": episode.unparsed_tool_calls,
                "refused_requests": list(map(asdict, episode.refused)),
                "tool_errors": episode.tool_errors,
                "other_calls": [{**vars(other), "messages": shown(other.messages)} for other in episode.other_calls],
                "parent": _parent(episode),
                "departure": episode.departure and asdict(episode.departure),
                "calls": [
                    _content(call, shown if messages else None)
                    | _sampling(call)
                    | {"replayed": call.replayed, "trained": episode.trained and not call.replayed}
                    for call in episode.calls
                ],
            }


def predictions(run: Path, sample: int = 0) -> list[dict[str, str]]:
    """Build SWE-bench's predictions: a patch for each task of the latest validation, empty if it was void."""
    folder = RunFolder(run)
    with folder.reading() as database:
        episodes = database.episodes("val", database.last_step("val"))
        patches = {e.task: e.grade.patch if e.grade else None for e in episodes if e.sample == sample}
    if all(patch is None for patch in patches.values()):
        raise InputError(
            f"{run}: no held-out episode with the sample number {sample} has a patch; `eval` prints its own run"
        )
    name = f"longrein-{folder.path.name}"
    return [
        {"instance_id": task, "model_name_or_path": name, "model_patch": patch or ""} for task, patch in patches.items()
    ]


def export_atif(run: Path) -> Iterator[Json]:
    """Give each episode that made a call as an ATIF trajectory, which embeds its other branches, such as subagents."""
    folder = RunFolder(run)
    with folder.reading() as database:
        for episode in (episode for episode in database.episodes() if episode.calls):
            name = f"{folder.path.name}-{episode.split}-{episode.step}-{episode.group}-{episode.sample}"
            chains = enumerate(_chains(episode.calls))
            main, *others = (_trajectory(chain, f"{name}-{n}", database.images) for n, chain in chains)
            embedded = {"subagent_trajectories": others} if others else {}
            yield {**main, "session_id": name, **embedded, "extra": _about(episode)}


def _parent(episode: Episode) -> Json | None:
    if not (parent := episode.parent):
        return None
    return {"step": parent.step, "task": episode.task, "sample": parent.sample, "calls": parent.calls}


def _content(call: Call, shown: Callable[[Sequence[Message]], list[Message]] | None) -> Json:
    images = [each.image for each in call.images] or images_in(*(message.get("content") for message in call.messages))
    hashes = {"images": [image.hash for image in images]}
    if shown:
        return {"messages": shown(call.messages), "tools": call.tools, **hashes}
    return {"prompt_ids": call.prompt.tolist(), "reply_ids": call.reply.ids.tolist(), **hashes}


def _with_paths(images: ImageFolder, messages: Sequence[Message]) -> list[Message]:
    """An image becomes a part that names its file, as transformers takes it."""

    def part(image: Image) -> Json:
        return {"type": "image", "path": str(images.path_of(image.hash))}

    return [{**m, "content": with_parts(m["content"], part)} if images_in(m.get("content")) else m for m in messages]


def _sampling(call: Call) -> Json:
    reply = call.reply
    return {"logprobs": reply.logprobs.tolist(), "versions": reply.versions.tolist(), "temperature": call.temperature}


def _about(episode: Episode) -> Json:
    about = {name: getattr(episode, name) for name in ("task", "split", "step", "outcome", "reward")}
    return {**about, "passed": episode.passed, "verdict": episode.grade and episode.grade.verdict}


def _chains(calls: Sequence[Call]) -> list[list[Call]]:
    """A trajectory has one list of tools, so a branch whose tools change gives several chains of calls."""
    chains: dict[tuple[int, str], list[Call]] = {}
    _, turns = conversation(calls)
    for turn in turns:
        call = calls[turn.call]
        chains.setdefault((turn.branch, json.dumps(call.tools, sort_keys=True)), []).append(call)
    return list(chains.values())


def _trajectory(chain: Sequence[Call], name: str, images: ImageFolder) -> Json:
    def part(image: Image) -> Json:
        return {"type": "image", "source": {"media_type": image.media_type, "path": str(images.path_of(image.hash))}}

    own = {len(call.messages) - 1: call for call in chain}
    last = chain[-1]
    steps: list[Json] = []
    for place, message in enumerate(last.messages):
        role = message["role"]
        text = with_parts(message.get("content") or "", part)
        if role == "assistant":
            steps.append(_reply(message, own.get(place), place))
        elif role == "tool" and steps and steps[-1]["source"] == "agent":
            known = any(call["tool_call_id"] == message.get("tool_call_id") for call in steps[-1].get("tool_calls", ()))
            result = {"content": text, **({"source_call_id": message["tool_call_id"]} if known else {})}
            steps[-1].setdefault("observation", {"results": []})["results"].append(result)
        else:
            steps.append({"source": "system" if role == "system" else "user", "message": text})
    return {
        "schema_version": "ATIF-v1.7",
        "trajectory_id": name,
        "agent": {"name": "longrein", "version": __version__, "tool_definitions": list(last.tools)},
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
    }


def _reply(message: Message, call: Call | None, place: int) -> Json:
    """`call` is the one that gave this message. Without one, the message is context that the agent put there."""
    step: Json = {"source": "agent", "message": message.get("content") or ""}
    if reasoning := (call.messages[-1] if call else message).get("reasoning_content"):
        step["reasoning_content"] = reasoning
    for number, each in enumerate(message.get("tool_calls", ())):
        function = each["function"]
        id = each.get("id") or f"{place:06}{number:03}"
        entry = {"tool_call_id": id, "function_name": function["name"], "arguments": function["arguments"]}
        step.setdefault("tool_calls", []).append(entry)
    if call is None:
        return {**step, "is_copied_context": True}
    counts = {"prompt_tokens": len(call.prompt), "completion_tokens": len(call.reply.ids)}
    sampled = {"completion_token_ids": call.reply.ids.tolist(), "logprobs": call.reply.logprobs.tolist()}
    return {**step, "metrics": {key: value for key, value in (counts | sampled).items() if value}}


def before_and_after(run: Path, first: int, last: int) -> dict[str, str] | None:
    """Texts under their titles, for the episode whose reward rose most between two validations."""
    with RunFolder(run).reading() as database:
        before, after = (
            {
                (episode.task, episode.sample): (episode.grade.reward, _opening(episode))
                for episode in database.episodes("val", step)
                if episode.grade and episode.calls
            }
            for step in (first, last)
        )
    key = max(sorted(before.keys() & after.keys()), key=lambda key: after[key][0] - before[key][0], default=None)
    if key is None:
        return None
    (old_reward, (task, old)), (new_reward, (_, new)) = before[key], after[key]
    return {
        f"Held-out task {key[0]}": task,
        f"Before (reward {old_reward:g})": old,
        f"After (reward {new_reward:g})": new,
    }


def _opening(episode: Episode) -> tuple[str, str]:
    """What the model was first asked, and its reply."""
    *_, asked, reply = episode.calls[0].messages
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in reply.get("tool_calls", ())]
    return with_notes(asked["content"]), "\n".join([reply["content"], *calls])
