"""Timing contestants side by side.

Each has a process of its own, and is frozen while another runs. They take turns, so other load falls on all alike.
"""

import importlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import longrein

RIG = Path(
    os.environ.get("LONGREIN_RIG") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "longrein-rig")
)
_ENOUGH = 30
"""A contestant that has been timed on a case for this many seconds does not repeat it again."""
_QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


@dataclass(frozen=True)
class Contestant:
    name: str
    function: object
    """Takes an iterator of Turns. A turn's time ends when it asks for the next."""
    peer: str | None = None
    """The venv of `install-peer` that it runs in."""
    env: dict = field(default_factory=dict)
    stride: int = 1
    """A slow peer that takes episodes one by one does one in this many. All cost the same, so its time is scaled."""


@dataclass(frozen=True)
class Turn:
    case: str
    seed: int
    """0 in the turn that warms up."""
    stride: int = 1
    notes: dict = field(default_factory=dict)
    """Figures to report beside the time."""


def race(contestants, cases, repeats):
    """Gives the medians by case and name, and prints them. A case's title maps to the names that run it, or None."""
    with ExitStack() as stack:
        runners = {contestant.name: stack.enter_context(_started(contestant)) for contestant in contestants}
        medians = {}
        for case, names in cases.items():
            results = {name: [] for name in names or runners}
            for seed in range(repeats + 1):
                for name, own in results.items():
                    if sum(result["seconds"] for result in own[1:]) < _ENOUGH:
                        own.append(runners[name](case, seed))
            medians[case] = _report(case, {name: own[1:] for name, own in results.items()})
        return medians


def peak_memory():
    """This process's, in bytes. getrusage would count its parent's too."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _report(case, results):
    print(f"  {case}")
    medians = {name: {key: statistics.median(r[key] for r in own) for key in own[0]} for name, own in results.items()}
    ours = next(iter(medians.values()))["seconds"]
    for name, median in medians.items():
        times, seconds = [result["seconds"] for result in results[name]], median["seconds"]
        notes = "".join(f"  {value:.4g} {key}" for key, value in median.items() if key != "seconds")
        print(f"    {name:24}{seconds:7.1f} s ({', '.join(f'{t:.1f}' for t in times)}) {seconds / ours:6.2f} x{notes}")
    return medians


@contextmanager
def _started(contestant):
    python = RIG / contestant.peer / "bin/python" if contestant.peer else sys.executable
    argv = [python, "-m", __name__, contestant.function.__module__, contestant.function.__name__]
    peers = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "1024"} if contestant.peer else {}  # oneDNN's own default
    env, pipe = (
        {**os.environ, **_QUIET, "PYTHONPATH": str(Path(longrein.__file__).parents[1]), **peers, **contestant.env},
        subprocess.PIPE,
    )
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, env=env, text=True, start_new_session=True) as process:

        def run(case, seed):
            os.killpg(process.pid, signal.SIGCONT)
            print(json.dumps([case, seed, contestant.stride]), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                sys.exit(f"{contestant.name} failed.")
            os.killpg(process.pid, signal.SIGSTOP)
            return json.loads(line)

        try:
            yield run
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGCONT)
                process.stdin.close()
                process.wait(20)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _turns(answers):
    for line in sys.stdin:
        turn, began = Turn(*json.loads(line)), time.perf_counter()
        yield turn
        seconds = turn.stride * (time.perf_counter() - began)
        print(json.dumps({"seconds": seconds, **turn.notes}), file=answers, flush=True)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(_turns(answers))
