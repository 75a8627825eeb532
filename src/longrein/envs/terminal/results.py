"""Reading what a task's tests found: from their output, or from a reward file."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from longrein.core.errors import Fault
from longrein.envs.pytest_report import Case, is_forced

Statuses = dict[str, str]
"""The status of each test, by its name. Empty if the output holds no result."""

_PASSING = ("passed", "skipped", "xfail")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SUMMARY = re.compile(r"= short test summary info =+$((?s:.*?))(?:^[= ]*\d+ \w.* in [\d.]+s|\Z)", re.MULTILINE)
_RESULT = re.compile(r"^(PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS) (?:\[\d+\] )?(\S.*)$", re.MULTILINE)
_NAME = re.compile(r"[^\s\[]*\[.*?\](?= - |$)|.*?(?= - |$)")  # A parameter in brackets may itself hold " - ".


def share_passed(tests: Mapping[str, str]) -> float:
    """As in Terminal-Bench, a skipped test and an expected failure count as passes."""
    return fmean(status in _PASSING for status in tests.values())


def parse_pytest(output: str) -> Statuses:
    """The summaries that `pytest -rA` prints. A test that is listed twice keeps its failure."""
    tests: Statuses = {}
    for summary in _SUMMARY.findall(_COLOUR.sub("", output).replace("\r\n", "\n")):
        for status, rest in _RESULT.findall(summary):
            name = found[0] if (found := _NAME.match(rest)) else rest
            if tests.get(name, "passed") in _PASSING:
                tests[name] = status.lower()
    return tests


def from_report(cases: Sequence[Case], output: str, tests: Mapping[str, str]) -> Statuses:
    """The statuses in pytest's report, under the names that it printed. A forced skip is a failure."""
    printed, statuses = parse_pytest(output), Statuses()
    names = {_key(name): name for name in printed}
    for case in cases:
        name = names.get((case.owner.rpartition(".")[2], case.name), f"{case.owner}::{case.name}".removeprefix("::"))
        if statuses.get(name, "passed") in _PASSING:
            status = "failed" if is_forced(case, tests) else case.status
            statuses[name] = "xpass" if status == "passed" and printed.get(name) == "xpass" else status
    return statuses


def _key(name: str) -> tuple[str, str]:
    """The module or class that holds a test, and its own name, as the report has them."""
    address, bracket, parameters = name.partition("[")
    owner, _, function = address.rpartition("::")
    return re.split("::|/", owner)[-1].removesuffix(".py"), function + bracket + parameters


def _parse_block(benchmark: str, success: str, output: str) -> Statuses:
    _, start, rest = output.rpartition(f"{benchmark} results starts here")
    block, end, _ = rest.partition(f"{benchmark} results ends here")
    return {"tests": "passed" if block.strip() == success else "failed"} if start and end else {}


def _parse_swelancer(output: str) -> Statuses:
    text = output.lower()
    finished = "swe lancer failure" not in text and "user_tool" in text and "completed" in text
    return {"tests": "passed" if "swe lancer success" in text or finished else "failed"}


PARSERS: Mapping[str, Callable[[str], Statuses]] = {
    "pytest": parse_pytest,
    "swebench": partial(_parse_block, "SWEBench", "PASSED"),
    "sweperf": partial(_parse_block, "SWE-Perf", "PASSED"),
    "mlebench": partial(_parse_block, "MLEBench", "ALL TESTS PASSED"),
    "swelancer": _parse_swelancer,
}


def parse_reward(data: bytes, key: str | None = None) -> float | None:
    """A number, or in a JSON object that of `key`, of `reward` or of the only key. None if there is no number.

    Raises Fault if it is unclear which key counts: that is the task's doing or the config's, and no score.
    """
    try:
        text = data.decode("utf-8-sig").strip()
        reward = float(_pick(json.loads(text), key) if text.startswith("{") else text)
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
    return reward if math.isfinite(reward) else None


def _pick(rewards: Mapping[str, Any], key: str | None) -> Any:
    """`reward` alone is the same as a bare number, so one `key` serves a set of tasks in which only some need it."""
    only = next(iter(rewards)) if len(rewards) == 1 else None
    name = "reward" if only == "reward" else key or only or "reward"
    if rewards and name not in rewards:
        keys = ", ".join(map(repr, rewards))
        raise Fault(f"reward.json has no key {name!r}; set env.reward_key to the one that counts, of {keys:.300}")
    return rewards.get(name)
