"""The fault suite has a quick form, and a long one for `make soak`, which sets LONGREIN_SOAK to a seed."""

import os

SEED = int(os.environ.get("LONGREIN_SOAK") or 0)


def sized(quick, long):
    return long if os.environ.get("LONGREIN_SOAK") else quick
