"""An episode's Calls as rows. A row holds only what its base, the recent call most like it, does not."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import takewhile
from sqlite3 import Row
from typing import Any

import numpy as np

from longrein.core.chat import dump_json, load_json
from longrein.core.engine import Sample, Unsampled
from longrein.core.episode import Call
from longrein.core.masking import masked
from longrein.core.tokens import RECENT, Prefixes, Tokens, common_prefix
from longrein.runs.images import ImageFolder

_INT, _FLOAT = "<i4", "<f4"


def encode_calls(calls: Sequence[Call], images: ImageFolder) -> Iterator[dict[str, Any]]:
    recent: deque[tuple[int, Tokens]] = deque(maxlen=RECENT)
    for number, call in enumerate(calls):
        # A chat backend's calls may have no tokens. They all tie then, and the latest is the base.
        matches = [(common_prefix(earlier, call.prompt), index) for index, earlier in recent]
        recent.append((number, call.tokens))
        tokens, base = max(matches) if matches else (0, None)
        pairs = zip(calls[base].messages, call.messages, strict=False) if base is not None else ()
        messages = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        same_tools = base is not None and calls[base].tools == call.tools
        yield {
            "number": number,
            "base": base,
            "shared_tokens": tokens,
            "prompt": call.prompt[tokens:].astype(_INT).tobytes(),
            "reply": call.reply.ids.astype(_INT).tobytes(),
            "logprobs": call.reply.logprobs.astype(_FLOAT).tobytes(),
            "versions": call.reply.versions.astype(_INT).tobytes(),
            "temperature": call.temperature,
            "shared_messages": messages,
            "messages": images.dump_messages(call.messages[messages:]),
            "tools": None if same_tools else dump_json(masked(list(call.tools))).decode(),
        }


def decode_calls(rows: Sequence[Row], images: ImageFolder) -> list[Call]:
    calls: list[Call] = []
    prompts = Prefixes()
    for row in rows:
        prompt = np.frombuffer(row["prompt"], _INT)
        messages = images.load_messages(row["messages"])
        if row["base"] is not None:
            prompt = np.concatenate([calls[row["base"]].tokens[: row["shared_tokens"]], prompt])
            messages = [*calls[row["base"]].messages[: row["shared_messages"]], *messages]
        tools = calls[row["base"]].tools if row["tools"] is None else load_json(row["tools"])
        ids = np.frombuffer(row["reply"], _INT)
        versions = np.frombuffer(row["versions"], _INT)
        reply = Sample(ids, np.frombuffer(row["logprobs"], _FLOAT), versions) if row["logprobs"] else Unsampled.of(ids)
        calls.append(Call(prompts.hold(prompt), reply, row["temperature"], messages, tools))
    return calls
