"""Episodes and the learner's ranks on a Ray cluster. Only this package imports Ray, which is an extra."""

import importlib.util

from longrein.core.errors import InputError

if not importlib.util.find_spec("ray"):
    raise InputError("a runner of kind ray needs Ray: run `pip install 'longrein[ray]'`")
