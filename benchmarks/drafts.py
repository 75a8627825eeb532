"""Speculative decoding: a group of four that rewrites a file at temperature 1, with drafts and without.

The other workloads are random ids, whose replies no draft can guess. Both get the same seeds, so only rounding can
make their replies differ.
"""

import asyncio
from pathlib import Path
from unittest import mock

from benchmarks.race import Contestant, race
from benchmarks.workload import model
from longrein.core.chat import Request
from longrein.core.engine import Sampling
from longrein.engines.embedded import Embedded

GROUP, TOKENS = 4, 200
_FILE = Path(__file__).with_name("busy.py")


def with_drafts(turns):
    from longrein.gateway.template import ChatTemplate

    task = f"Rewrite this file with `busy` renamed to `load`.\n\n```python\n{_FILE.read_text()}```"
    prompt = ChatTemplate(model().folder).render(Request([{"role": "user", "content": task}]))

    async def main():
        async with Embedded().open(model()) as engine:
            for turn in turns:
                seeds = range(GROUP * turn.seed, GROUP * (turn.seed + 1))
                await asyncio.gather(*(engine.generate(prompt, Sampling(TOKENS, seed=seed)) for seed in seeds))
                engine.executor.clear()

    asyncio.run(main())


def without(turns):
    with mock.patch("longrein.engines.embedded.executors._LONGEST_DRAFT", 0):
        with_drafts(turns)


def measure(repeats):
    case = "rewriting a file"
    return race([Contestant("with drafts", with_drafts), Contestant("without", without)], {case: None}, repeats)[case]
