"""Tasks that an agent solves in a shell, in the formats of Harbor and Terminal-Bench 1.0."""

from longrein.envs.terminal.environment import Terminal

__all__ = ["Terminal"]
