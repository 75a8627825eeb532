"""A Strands Agent. The part that imports Strands is `python/worker/strands_agent.py`."""

from typing import ClassVar

from longrein.agents.python import InWorker


class Strands(InWorker):
    kind: str = "strands"
    pip_packages: ClassVar[str] = "'strands-agents[openai]'"

    def _function(self) -> str:
        return "longrein_worker.strands_agent:run"
