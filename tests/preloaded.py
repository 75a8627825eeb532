"""What tests/forked.py imports once."""

import importlib

for name in (
    "pytest",
    "matplotlib.figure",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "longrein.gateway.responder",
):
    importlib.import_module(name)
for name in ("cli", "jobs.train", "jobs.evaluate", "jobs.loop", "jobs.learners", "engines.embedded.scheduler"):
    importlib.import_module(f"longrein.{name}")
