"""The long agent workloads, as sequences from a root to a leaf. Lengths are in tokens.

In `append`, each prompt extends the last. In `comb`, each turn's reasoning is dropped from the history, so each turn is
a leaf. `unshared` is as many tokens as `append` has distinct ones, in sequences that share nothing.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from longrein.core.engine import Unsampled
from longrein.core.episode import Call
from longrein.core.tokens import as_tokens


@dataclass(frozen=True)
class Long:
    tasks: int = 4
    episodes: int = 8
    turns: int = 20
    system: int = 8000
    task: int = 900
    answer: int = 300
    observation: int = 740
    reasoning: int = 500
    spread: float = 0
    """By what share each text's length varies, and by half of it an episode's turns."""

    def sequences(self, kind, vocabulary):
        """Each is a list of calls that continue each other. `kind` is append, comb or unshared."""
        rng, found = np.random.default_rng(0), []

        def varied(count, spread):
            return round(count * rng.uniform(1 - spread, 1 + spread)) if spread else count

        def text(length):
            return as_tokens(rng.integers(0, vocabulary, varied(length, self.spread)))

        system, tasks = text(self.system), [text(self.task) for _ in range(self.tasks)]
        for task, _ in product(tasks, range(self.episodes)):
            prompt, calls = np.concatenate([system, task]), []
            if kind == "unshared":
                prompt = text((self.system // self.tasks + self.task) // self.episodes)
            for _ in range(varied(self.turns, self.spread / 2)):
                answer = text(self.answer)
                reply = np.concatenate([text(self.reasoning), answer]) if kind == "comb" else answer
                calls.append(Call(prompt, Unsampled.of(reply), 1.0))
                prompt = np.concatenate([prompt, answer, text(self.observation)])
            found += [[call] for call in calls] if kind == "comb" else [calls]
        return found
