"""A Strands Agent. The part that imports Strands is `python/worker/strands_agent.py`."""

from longrein.agents.python import InWorker


class Strands(InWorker):
    kind: str = "strands"

    def _function(self) -> str:
        return "longrein_worker.strands_agent:run"

    def _packages(self) -> str:
        return "'strands-agents[openai]'"
