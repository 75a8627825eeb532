"""`longrein eval`."""

import typer

from longrein.cli.options import Arguments, DryRun, Json, print_json, read_config


def evaluate(arguments: Arguments = None, as_json: Json = False, dry_run: DryRun = False) -> None:
    """Play the `val` tasks without learning. For a trained model, add model=RUN."""
    config = read_config(arguments, dry_run, as_json)

    from longrein.cli.display import display
    from longrein.jobs import evaluate as job
    from longrein.jobs.running import run_job

    with display() as progress:
        result = run_job(job.evaluate(config, progress))
    if as_json:
        print_json(result)
        return
    k = config.validation.group_size
    if result.mean_reward is None:
        typer.echo("No episode was graded")
    else:
        typer.echo(f"Mean reward {result.mean_reward:.3f} over {result.episodes - result.void} episodes")
        if result.void:
            typer.echo(f"With the {result.void} void episodes as 0: {result.mean_reward_voids_as_zero:.3f}")
        hats = "".join(f", pass^{n} {share:.3f}" for n, share in result.pass_hat_k.items() if k > 1)
        typer.echo(f"pass@{k} {result.pass_at_k:.3f}{hats}")
    for name, part in result.mix.items():
        reward = "none" if part.mean_reward is None else f"{part.mean_reward:.3f}"
        typer.echo(f"{name}: mean reward {reward} over {part.episodes - part.void} episodes")
    if result.usage:
        typer.echo("Used: " + ", ".join(f"{count} {name}" for name, count in result.usage.items()))
    typer.echo("Outcomes: " + ", ".join(f"{count} {outcome}" for outcome, count in result.outcomes.items()))
    typer.echo(f"The episodes are in {result.out}")
