"""One episode, with its conversation and its tokens."""

from collections.abc import Iterator
from dataclasses import replace

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from longrein.core.engine import Sample
from longrein.core.episode import Episode
from longrein.runs.conversation import conversation
from longrein.runs.database import Database
from longrein.runs.folder import RunFolder
from longrein.runs.images import with_hashes
from longrein.runs.tokenizer import find_tokenizer
from longrein.viewer.episodes import summaries
from longrein.viewer.queries import Json


def whole_episode(run: RunFolder, database: Database, id: int) -> Json:
    summary = summaries(database, [id])
    if not summary:
        raise ValueError(f"there is no episode {id}")
    episode = database.episode(id)
    tokenizer = find_tokenizer(run)
    branches, turns = conversation(episode.calls)
    turns = [replace(turn, messages=list(map(with_hashes, turn.messages))) for turn in turns]
    calls = [
        {"prompt": len(call.prompt), "pieces": list(_pieces(call.reply, tokenizer)), "versions": call.reply.versions}
        | {"cut": call.cut, "replayed": call.replayed}
        for call in episode.calls
    ]
    names = ("detail", "stderr", "grade", "unanswered", "refused", "advantage", "no_signal", "tool_errors")
    texts = {name: getattr(episode, name) for name in (*names, "other_calls", "departure")}
    texts["parent"] = _parent(database, id, episode)
    texts["unanswered"] = list(map(with_hashes, episode.unanswered))
    texts["other_calls"] = [replace(o, messages=list(map(with_hashes, o.messages))) for o in episode.other_calls]
    tools = episode.calls[0].tools if episode.calls else []
    return {"summary": summary[0], **texts, "branches": branches, "turns": turns, "calls": calls, "tools": tools}


def _parent(database: Database, id: int, episode: Episode) -> Json | None:
    """The reference solution has no `id`, nor has a replay's parent, which lies in another run."""
    if not (parent := episode.parent):
        return None
    query = "SELECT MAX(id) FROM episodes WHERE split = 'train' AND (step, group_index, sample) = (?, ?, ?) AND id < ?"
    [(stored,)] = database.select(query, parent.step, parent.group, parent.sample, id)
    return {"id": stored, "step": parent.step, "calls": parent.calls, "missed_fork": episode.missed_fork}


def _pieces(reply: Sample, tokenizer: Tokenizer | None) -> Iterator[tuple[str, list[float]]]:
    """Yield a reply's pieces of text with their logprobs. Tokens that make a character only together are one piece."""
    stream = DecodeStream(skip_special_tokens=False)
    pending: list[float] = []
    for id, logprob in zip(reply.ids.tolist(), reply.logprobs.tolist(), strict=False):
        pending.append(logprob)
        text = stream.step(tokenizer, id) if tokenizer else f"{id} "
        if text is not None:
            yield text, pending
            pending = []
    if pending:
        yield "\ufffd", pending
