"""longrein beside its peers. `make bench` installs them, and runs this."""

import argparse
import json
import os
import platform
import sys
import time
from pathlib import Path

import torch

from benchmarks import busy, gateway, growth, hybrid, learner, sampler, sandbox, staleness, step
from benchmarks.workload import AGENT, LONG, OVERRIDES, SHAPES, UNSHARED, forward_flops, model, precision
from longrein.models.device import describe
from longrein.system.cpu import usable_cores


def matmul_rate():
    """FLOPs a second, at the best of ten large products."""
    device, dtype = precision()
    matrix, times = torch.randn(2048, 2048, device=device, dtype=dtype), []
    for _ in range(10):
        began = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(times)


def ratios(medians, names):
    """The peers' times over ours."""
    ours, *peers = (median["seconds"] for median in medians.values())
    return {name: peer / ours for name, peer in zip(names, peers, strict=True)}


def matmul_share(medians, passes):
    """Our rate on the agent workload over a large matmul's, if the work comes to this many forward passes."""
    rate, peak = passes * forward_flops(SHAPES[AGENT]) / medians[learner.OURS]["seconds"], matmul_rate()
    print(f"  on {AGENT}: {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of a large matmul's {peak / 1e9:.0f}")
    return rate / peak


def sampler_ratios(repeats):
    cases, names = sampler.measure(repeats), {AGENT: "sampler", UNSHARED: "sampler_unshared", LONG: "sampler_long"}
    matmul_share(cases[AGENT], passes=1)
    return {name: ratios(cases[case], [name])[name] for case, name in names.items()}


def learner_ratios(repeats):
    medians = learner.measure(repeats)
    share = matmul_share(medians, passes=3)
    return ratios(medians, ["learner_per_episode", "learner_per_call"]) | {"learner_matmul_share": share}


BENCHMARKS = {
    "sampler": sampler_ratios,
    "learner": learner_ratios,
    "hybrid": hybrid.measure,
    "step": lambda repeats: ratios(step.measure(repeats), ["step"]),
    "busy": lambda repeats: ratios(busy.measure(repeats), ["busy"]),
    "gateway": lambda repeats: ratios(gateway.measure(repeats), ["gateway"]),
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
    print(f"{usable_cores()} {platform.machine()} cores, {device}: {matmul_rate() / 1e9:.0f} GFLOP/s")
    found, began = {}, time.monotonic()
    for name in names or BENCHMARKS:
        print(f"{name}, from minute {(time.monotonic() - began) / 60:.0f}")
        found |= {key: round(ratio, 3) for key, ratio in BENCHMARKS[name](arguments.repeats).items()}
        if arguments.json:
            arguments.json.write_text(json.dumps(found, indent=2) + "\n")
    print("The peer's time over ours:", ", ".join(f"{key} {ratio:.2f}" for key, ratio in found.items()))
    print(f"It took {(time.monotonic() - began) / 60:.0f} minutes.")


if __name__ == "__main__":
    main()
