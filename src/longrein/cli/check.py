"""`longrein check`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from longrein.cli.options import Arguments, DryRun, Json, print_json, read_config

if TYPE_CHECKING:
    from longrein.jobs.check import Checked

Repeat = Annotated[int, typer.Option(min=1, help="Try each task this many times, to find flaky ones.")]


def check(arguments: Arguments = None, repeat: Repeat = 1, as_json: Json = False, dry_run: DryRun = False) -> None:
    """See that each task's reference solution passes, and that doing nothing fails. Loads no model."""
    from longrein.cli.display import display
    from longrein.jobs import check as job
    from longrein.system.running import run_job

    config = read_config(arguments, dry_run, as_json)
    with display() as progress:
        result = run_job(job.check(config, progress, repeat=repeat))
    if as_json:
        print_json(result)
    else:
        _print(result)
    raise typer.Exit(any(finding.status != "sound" for finding in result.tasks))


def _print(result: "Checked") -> None:
    """A row for each task that is not sound. Its cause and its log get lines of their own, so that neither is cut."""
    from longrein.cli.display import printable

    unsound = [finding for finding in result.tasks if finding.status != "sound"]
    width = max([4, *(len(finding.id) for finding in unsound)])
    lines = [f"{'task':{width}}  {'status':15}  reference  idle"] if unsound else []
    for finding in unsound:
        reference, idle = ("-" if reward is None else f"{reward:.2f}" for reward in (finding.reference, finding.idle))
        lines.append(f"{finding.id:{width}}  {finding.status:15}  {reference:>9}  {idle:>4}")
        why = finding.detail.splitlines()
        lines += [f"    {line}" for line in (why if len(why) <= 4 else [why[0], "...", *why[-2:]])]
        lines += [f"    log: {finding.log}", ""]
    counts = Counter(finding.status for finding in unsound)
    others = "".join(f", {count} {status}" for status, count in counts.most_common())
    lines.append(f"{len(result.tasks) - len(unsound)} of {len(result.tasks)} tasks are sound{others}.")
    if unsound:
        lines.append(f"To leave the others out of a run, add env.check_report={result.report}")
    typer.echo(printable("\n".join(lines)))
