"""Episodes and the learner's ranks on a Ray cluster. Only this package imports Ray, which is an extra."""

import importlib.util
import os

from longrein.core.errors import InputError

if not importlib.util.find_spec("ray"):
    raise InputError("a runner of kind ray needs Ray: run `pip install 'longrein[ray]'`")

# Ray would take SIGTERM for a crash, and abort the trainer three seconds into its clean-up.
os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
