"""tau2-bench: customer service under a policy, with another model as the customer."""

from longrein.envs.tau2.environment import Tau2

__all__ = ["Tau2"]
