"""`longrein init`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from longrein.core.errors import InputError

_TEMPLATES = Path(__file__).with_name("templates")


def init(
    kind: Annotated[
        str, typer.Argument(metavar="KIND", help="The job: agent, terminal, swe, tau2, dataset, gym, vision or custom.")
    ],
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="The folder to write to.")] = Path(),
) -> None:
    """Write a longrein.yaml and sample tasks that are ready to run. No file is ever overwritten."""
    kinds = sorted(path.name for path in _TEMPLATES.iterdir() if path.is_dir())
    if kind not in kinds:
        raise InputError(f"there is no template for {kind!r}; take {', '.join(kinds)}")
    template = _TEMPLATES / kind
    files = {folder / path.relative_to(template): path for path in sorted(template.rglob("*")) if _is_source(path)}
    for target in files:
        blocked = (path for path in target.parents if os.path.lexists(path) and not path.is_dir())
        if in_the_way := target if os.path.lexists(target) else next(blocked, None):
            raise InputError(f"{in_the_way} exists already, so nothing was written; name another folder")
    for target, source in files.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            file.write(source.read_bytes())
    config = shlex.quote(str(folder / "longrein.yaml"))
    typer.echo(f"Wrote {config} and its sample tasks. Next:")
    if (requirements := folder / "requirements.txt") in files:
        typer.echo(f"  pip install -r {shlex.quote(str(requirements))}")
    for command in ("check", "eval", "train"):
        typer.echo(f"  longrein {command} {config}")


def _is_source(path: Path) -> bool:
    return path.is_file() and path.suffix != ".pyc"  # pip compiles what it installs
