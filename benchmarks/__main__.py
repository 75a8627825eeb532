"""longrein beside its peers. `make bench` installs them, and runs this."""

import argparse
import json
import os
import platform
import sys
import time
from pathlib import Path

from benchmarks import (
    busy,
    drafts,
    gateway,
    growth,
    hybrid,
    learner,
    load,
    matmul,
    sampler,
    sandbox,
    staleness,
    step,
    turns,
)
from benchmarks.workload import AGENT, LONG, OVERRIDES, UNSHARED, model
from longrein.models.device import describe
from longrein.system.cpu import usable_cores


def ratios(medians, names):
    """The peers' times over ours."""
    ours, *peers = (median["seconds"] for median in medians.values())
    return {name: peer / ours for name, peer in zip(names, peers, strict=True)}


def sampler_ratios(repeats):
    cases, names = sampler.measure(repeats), {AGENT: "sampler", UNSHARED: "sampler_unshared", LONG: "sampler_long"}
    return {name: ratios(cases[case], [name])[name] for case, name in names.items()}


def learner_ratios(repeats):
    return ratios(learner.measure(repeats), ["learner_per_episode", "learner_per_call"])


def matmul_share(repeats):
    ours, large = matmul.measure(repeats).values()
    return {"learner_matmul_share": large["seconds"] / ours["seconds"]}


BENCHMARKS = {
    "sampler": sampler_ratios,
    "drafts": lambda repeats: ratios(drafts.measure(repeats), ["drafts"]),
    "learner": learner_ratios,
    "matmul": matmul_share,
    "hybrid": hybrid.measure,
    "step": lambda repeats: ratios(step.measure(repeats), ["step"]),
    "busy": lambda repeats: ratios(busy.measure(repeats), ["busy"]),
    "gateway": lambda repeats: ratios(gateway.measure(repeats), ["gateway"]),
    "load": lambda repeats: {"gateway_calls": load.measure()},
    "turns": lambda repeats: {"gateway_turns": turns.measure()},
    "sandbox": lambda repeats: {"sandbox": sandbox.measure(100 * repeats)},
    "async": lambda repeats: {"async": staleness.measure(repeats)},
    "growth": lambda repeats: growth.measure() or {},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"some of {', '.join(BENCHMARKS)}; and model=, device= or precision=")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="a file for the ratios")
    arguments = parser.parse_args()
    names = [word for word in arguments.words if "=" not in word]
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)}")
    os.environ[OVERRIDES] = json.dumps([word for word in arguments.words if "=" in word])
    sys.stdout.reconfigure(line_buffering=True)

    device = describe(model().device, model().precision)
    print(f"{usable_cores()} {platform.machine()} cores, {device}")
    found, began = {}, time.monotonic()
    for name in names or BENCHMARKS:
        print(f"{name}, from minute {(time.monotonic() - began) / 60:.0f}")
        found |= {key: round(ratio, 3) for key, ratio in BENCHMARKS[name](arguments.repeats).items()}
        if arguments.json:
            arguments.json.write_text(json.dumps(found, indent=2) + "\n")
    print(
        "The peer's time over ours, and calls a second:",
        ", ".join(f"{key} {ratio:.2f}" for key, ratio in found.items()),
    )
    print(f"It took {(time.monotonic() - began) / 60:.0f} minutes.")


if __name__ == "__main__":
    main()
