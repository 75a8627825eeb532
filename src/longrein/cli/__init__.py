"""The `longrein` command. Commands import their jobs when they run, so that `--help` is instant."""

from longrein.cli.app import main

__all__ = ["main"]
