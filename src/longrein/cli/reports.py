"""The lines of text that each command prints for its result."""

import json
import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from longrein.core.masking import mask

if TYPE_CHECKING:
    from longrein.core.episode import Departure
    from longrein.jobs.check import CheckResult
    from longrein.jobs.compare import Ranking
    from longrein.jobs.convert import ConvertResult
    from longrein.jobs.doctor import Diagnosis
    from longrein.jobs.evaluate import EvalResult
    from longrein.jobs.prepare import PrepareResult
    from longrein.jobs.train import TrainResult
    from longrein.rollout.scores import Sharing
    from longrein.rollout.uncertainty import Comparison, Interval

_EXAMPLE_CHARACTERS = 600
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_MAX_DEPARTURES, _SETTING_CHARACTERS = 10, 60
_TOO_FEW = "With fewer than six tasks, no difference can be told from chance."


def printable(text: str) -> str:
    """Remove secrets, and the characters with which text from a task or a model could control a terminal."""
    return _CONTROL.sub("\ufffd", mask(text))


def training(result: "TrainResult") -> Iterator[str]:
    from longrein.runs.export import before_and_after

    if len(result.val) > 1:
        first, last = result.val[0], result.val[-1]
        for title, text in (before_and_after(Path(result.out), int(first["step"]), int(last["step"])) or {}).items():
            yield f"\n{title}\n{textwrap.indent(text.strip()[:_EXAMPLE_CHARACTERS], '    ')}"
        yield f"\nHeld-out reward: {first['mean_reward']:.2f} before, {last['mean_reward']:.2f} after."
    if result.tasks_version:
        yield f"The held-out tasks are from {result.tasks_version}."
    yield from (f"Changed after step {change.step}: {change.what}." for change in result.changes)
    yield f"The model after {result.steps} steps is in {result.model}"
    if (best := result.best) and best.step != result.steps:
        yield f"The best checkpoint, with {best.mean_reward:.2f} held-out after {best.step} steps, is in {best.model}"
    elif best:
        yield "It is also the checkpoint with the best held-out reward."
    yield f"See its curves and episodes: longrein view {shlex.quote(result.out)}"


def stopped_training(out: Path) -> str:
    from longrein.runs.folder import RunFolder

    if checkpoint := RunFolder(out).checkpoints.latest():
        return f"Stopped. The same command resumes {out} after step {checkpoint.step}."
    return f"Stopped before the first step had finished. The same command starts {out} again."


def check(result: "CheckResult") -> Iterator[str]:
    """Each task that is not sound gets a row. Its cause and its log get lines of their own, so that neither is cut."""
    unsound = [finding for finding in result.tasks if not finding.is_usable]
    width = max([4, *(len(finding.id) for finding in unsound)])
    if unsound:
        yield f"{'task':{width}}  {'status':15}  reference  idle"
    for finding in unsound:
        reference, idle = ("-" if reward is None else f"{reward:.2f}" for reward in (finding.reference, finding.idle))
        yield f"{finding.id:{width}}  {finding.status:15}  {reference:>9}  {idle:>4}"
        why = finding.detail.splitlines()
        yield from (f"    {line}" for line in (why if len(why) <= 4 else [why[0], "...", *why[-2:]]))
        yield f"    log: {finding.log}\n"
    counts = Counter(finding.status for finding in result.tasks)
    sound = counts.pop("sound", 0)
    others = "".join(f", {count} {status}" for status, count in counts.most_common())
    yield f"{sound} of {len(result.tasks)} tasks are sound{others}."
    if sound + len(unsound) < len(result.tasks):
        yield "The rows with no reference are fit to train on, as far as can be told: an empty reply does not pass."
    if unsound:
        yield f"To leave the others out of a run, add env.check_report={result.report}"


def diagnosis(result: "Diagnosis") -> Iterator[str]:
    for title, checks in (("This machine", result.machine), ("This config", result.config)):
        yield title
        for each in checks:
            yield f"  {'ok' if each.ok else 'no':4}{each.name:12}{each.detail}".replace("\n", "\n" + " " * 18)


def preparation(result: "PrepareResult") -> Iterator[str]:
    facts = {"Tasks ready": str(result.tasks), "Tasks that failed": ", ".join(result.failed), "Model": result.model}
    return (f"{name}: {value}" for name, value in facts.items() if value)


def conversion(result: "ConvertResult") -> list[str]:
    lines = [*result.notes, "", "Not carried over:"]
    for reason in dict.fromkeys(result.left_out.values()):
        lines += [f"  {reason}:", *(f"    {key}" for key, cause in result.left_out.items() if cause == reason)]
    return ["".join(c if c.isprintable() else "?" for c in line) for line in lines]


def evaluation(result: "EvalResult", k: int) -> Iterator[str]:
    rows = [(t.task, _number(t.mean_reward), f"{t.passed}/{t.episodes - t.void}", str(t.void)) for t in result.tasks]
    yield from _table([("task", "reward", "passed", "void"), *rows])
    if result.mean_reward is None:
        yield "No episode was graded"
    else:
        graded = result.episodes - result.void
        yield f"Mean reward {result.mean_reward:.3f} over {graded} episodes{_within(result.mean_reward_interval)}"
        if result.void:
            yield f"With the {result.void} void episodes as 0: {result.mean_reward_voids_as_zero:.3f}"
        hats = "".join(f", pass^{n} {share:.3f}" for n, share in result.pass_hat_k.items() if k > 1)
        yield f"pass@{k} {result.pass_at_k:.3f}{_within(result.pass_at_k_interval)}{hats}"
    for name, part in result.mix.items():
        yield f"{name}: mean reward {_number(part.mean_reward)} over {part.episodes - part.void} episodes"
    if result.tasks_version:
        yield f"The tasks are from {result.tasks_version}"
    if result.usage:
        yield "Used: " + ", ".join(f"{count} {name}" for name, count in result.usage.items())
    if result.unparsed_tool_calls:
        yield f"Tool calls that did not parse, and reached the agent as text: {result.unparsed_tool_calls}"
    if result.refused_requests:
        yield f"Requests that the gateway refused: {result.refused_requests}. `longrein export` shows them."
    if result.tool_errors:
        yield f"Tool calls that raised, and gave the model the error: {result.tool_errors}"
    if result.grader_errors:
        yield f"Episodes on which the grader failed, which did not pass: {result.grader_errors}"
    yield from _sharing(result.prompt_sharing) if result.prompt_sharing else ()
    yield from _departures(result.departures) if result.departures is not None else ()
    if result.tampered:
        yield f"Episodes that tampered with the tests, and scored 0: {result.tampered}"
    yield "Outcomes: " + ", ".join(f"{count} {outcome}" for outcome, count in result.outcomes.items())
    yield f"The episodes are in {result.out}"


def _departures(departures: Sequence["Departure"]) -> Iterator[str]:
    yield f"Episodes that departed from their record: {len(departures)}"
    for each in departures[:_MAX_DEPARTURES]:
        yield f"  {each.task}, sample {each.sample}, call {each.call + 1}: {each.what}"
        yield f"    was {each.was!r}"
        yield f"    now {each.now!r}"
    if len(departures) > _MAX_DEPARTURES:
        yield "  --json lists them all."


def _sharing(sharing: "Sharing") -> Iterator[str]:
    yield f"Of {sharing.prompt_tokens:,} prompt tokens, {sharing.shared:.0%} were in a shared prefix"
    if first := sharing.first_divergence:
        yield f"Prompts that did not extend an earlier call: {sharing.diverging_calls}"
        yield f"  The first is call {first.call + 1} of {first.task}, from token {first.token:,}, after {first.after!r}"
        yield f"  The earlier call has {first.was!r}"
        yield f"  This prompt has      {first.now!r}"


def comparison(result: "Comparison", first: str, second: str) -> Iterator[str]:
    changed = sorted((b - a, task, a, b) for task, (a, b) in result.tasks.items() if a != b)
    rows = [(task, _number(a), _number(b), f"{gain:+.3f}") for gain, task, a, b in changed]
    yield from _table([("task", "first", "second", "change"), *rows]) if rows else ()
    yield f"First   {result.first:.3f}  {first}"
    yield f"Second  {result.second:.3f}  {second}"
    yield f"Difference {result.difference:+.3f}{_within(result.interval)}, p = {_p(result.p_value)}"
    if not result.interval:
        yield _TOO_FEW
    yield f"Of {len(result.tasks)} tasks, the second is better on {result.better} and worse on {result.worse}."
    if result.unmatched:
        yield f"{result.unmatched} tasks are left out, since only one run has a reward for them."


def ranking(result: "Ranking") -> Iterator[str]:
    rows = [("run", "step", "reward", "against the best", "settings")]
    for number, each in enumerate(result.runs):
        against = f"{each.difference:+.3f}{_within(each.interval)}, p = {_p(each.p_value)}" if number else ""
        values = ((key, json.dumps(value, ensure_ascii=False, default=str)) for key, value in each.settings.items())
        settings = " ".join(f"{key}={mask(text)[:_SETTING_CHARACTERS]}" for key, text in values)
        rows.append((each.run, str(each.step), _number(each.mean_reward), against, settings))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    yield f"\nThe runs are ranked on the {result.tasks} tasks that all have."
    if result.unmatched:
        yield f"{result.unmatched} tasks are left out, since only some runs have a reward for them."
    if not result.runs[1].interval:
        yield _TOO_FEW


def _p(value: float) -> str:
    """It is never rounded down to 0.05, which would contradict its interval."""
    return f"{max(value, 0.051) if value > 0.05 else value:.2g}"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    width = max(len(row[0]) for row in rows)
    yield from (name.ljust(width) + "".join(cell.rjust(8) for cell in cells) for name, *cells in rows)
    yield ""


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def _within(interval: "Interval | None") -> str:
    """A bound near 0 keeps its digits, so that it is clear on which side it lies."""
    if not interval:
        return ""
    low, high = (f"{bound:.1e}" if 1e-13 < abs(bound) < 0.0005 else f"{bound:z.3f}" for bound in interval)
    return f" (95% interval {low} to {high})"
