"""Backplay against plain GRPO on the lake. Prefixes come from earlier groups, so both play a few lakes often."""

from benchmarks.learning.curves import interval, relative_cost

_BACKPLAY = "algorithm.branch.kind=backplay"
_OWN = ["env.train=16", "env.val=200", "learner.steps=12", "validation.every=4"]
_COLD = ["env.train=8", "env.val=200", "validation.every=15"]

WARM = {"grpo": _OWN, "backplay": [*_OWN, _BACKPLAY, "algorithm.branch.reference=false"]}
"""These start from the lake's warm start, and backplay has only the run's own successes."""
COLD = {"cold grpo": _COLD, "cold backplay": [*_COLD, _BACKPLAY]}
"""These start from the published model, which hardly ever wins, and backplay has the reference solutions."""


def report(curves):
    found = {}
    for unit in ("tokens", "seconds"):
        found[f"branch_{unit}"], *found[f"branch_{unit}_interval"] = relative_cost(
            curves["backplay"], curves["grpo"], unit, paired=True
        )
    pairs = zip(curves["backplay"], curves["grpo"], strict=True)
    return found | {"branch_difference": interval([ours[-1]["reward"] - plain[-1]["reward"] for ours, plain in pairs])}
