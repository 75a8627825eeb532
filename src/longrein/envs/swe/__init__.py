"""SWE-bench and SWE-Gym: fix an issue in a repository, and pass the tests that came with the real fix."""

from longrein.envs.swe.environment import Swe

__all__ = ["Swe"]
