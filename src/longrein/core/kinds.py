"""A section's `kind` names its class: one of ours, or a user's `file.py:Name` or `package.module:Name`."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, ValidationError
from pydantic_core import core_schema

from longrein.core.errors import InputError, explain
from longrein.core.importing import import_source
from longrein.core.settings import ChangedKind, Kind, Settings, is_agent_file, located_in
from longrein.core.validation import ChoosesClass, invalid_keys, validated

_COMMAND_LINE = "longrein.agents.cli:CommandLine"
_SHIPPED_AGENTS = ("opencode", "claude-code", "codex", "mini-swe-agent", "qwen-code", "pi", "openhands", "terminus-2")
BUILT_IN: Mapping[str, Mapping[str, str]] = {
    "env": {
        "terminal": "longrein.envs.terminal:Terminal",
        "swe": "longrein.envs.swe:Swe",
        "tau2": "longrein.envs.tau2:Tau2",
        "dataset": "longrein.envs.dataset:Dataset",
        "gym": "longrein.envs.gym:Gym",
        "verifiers": "longrein.envs.verifiers:Verifiers",
        "remote": "longrein.envs.remote:Remote",
    },
    "agent": {
        "basic": "longrein.agents.basic:Basic",
        "command": "longrein.agents.command:CommandAgent",
        "python": "longrein.agents.python:Python",
        "camel": "longrein.agents.camel:Camel",
        "strands": "longrein.agents.python:Strands",
        **dict.fromkeys(_SHIPPED_AGENTS, _COMMAND_LINE),
    },
    "sandbox": {
        "auto": "longrein.sandboxes.auto:Auto",
        "bubblewrap": "longrein.sandboxes.bubblewrap:Bubblewrap",
        "docker": "longrein.sandboxes.docker:Docker",
        "apptainer": "longrein.sandboxes.apptainer:Apptainer",
    },
    "engine": {
        "embedded": "longrein.engines.embedded:Embedded",
        "vllm": "longrein.engines.vllm:Vllm",
        "sglang": "longrein.engines.sglang:Sglang",
        "openai": "longrein.engines.openai:OpenAI",
        "bedrock": "longrein.engines.bedrock:Bedrock",
        "reference": "longrein.engines.reference:Reference",
        "replay": "longrein.engines.replay:Replay",
    },
    "runner": {
        "local": "longrein.rollout.runner:Local",
        "ray": "longrein.rollout.ray:Ray",
        "agentcore": "longrein.rollout.agentcore:AgentCore",
    },
    "selector": {
        "shuffle": "longrein.algorithms.selectors:Shuffle",
        "difficulty": "longrein.algorithms.selectors:Difficulty",
    },
    "branch": {"none": "longrein.algorithms.branches:NoBranch", "backplay": "longrein.algorithms.branches:Backplay"},
    "filter": {"uniform": "longrein.algorithms.selectors:Uniform"},
    "advantage": {"grpo": "longrein.algorithms.advantages:Grpo"},
    "loss": {
        "ppo": "longrein.algorithms.losses:Ppo",
        "dppo": "longrein.algorithms.losses:Dppo",
        "gspo": "longrein.algorithms.losses:Gspo",
        "cispo": "longrein.algorithms.losses:Cispo",
        "distill": "longrein.algorithms.losses:Distill",
    },
}
"""The first kind of each section is its default. A class is imported only when it is asked for."""


class Unloaded(Settings):
    """A user's class with its keys, before its file has been imported."""

    model_config = ConfigDict(extra="allow")

    kind: Kind


@dataclass(frozen=True)
class Kinds(ChoosesClass):
    """The annotation of a section that has kinds, as in `Annotated[Agent, AGENTS]`. It works at any depth."""

    section: str
    bases: tuple[type[Settings], ...]
    lazy: bool = False
    """Whether a user's class stays Unloaded until `load`, since its file may import torch."""
    default_kind: str | None = None

    @property
    def built_in(self) -> Mapping[str, str]:
        return BUILT_IN[self.section]

    @property
    def default(self) -> str:
        return self.default_kind or next(iter(self.built_in))

    def __get_pydantic_core_schema__(self, *_: Any) -> core_schema.CoreSchema:
        as_its_own_class = core_schema.simple_ser_schema("any")
        return core_schema.no_info_plain_validator_function(self.build, serialization=as_its_own_class)

    def build(self, values: Any) -> Any:
        """Make the section from its keys and values. Raises ValueError."""
        if isinstance(values, (*self.bases, Unloaded)):
            return values
        values = {} if values is None else values
        if not isinstance(values, Mapping):
            raise ValueError(f"expected keys and values, such as `kind: {self.default}`")
        kind = values.get("kind") or self.default
        if self.lazy and isinstance(kind, str) and ":" in kind[1:]:
            return validated(Unloaded, values)
        cls = self.find(kind)
        return validated(cls, {**self.without_leftovers(values, cls.model_fields), "kind": located_in(kind)})

    def load(self, section: Settings, place: str) -> Any:
        """Import the class of a section that is Unloaded, and check its keys. Raises InputError."""
        if not isinstance(section, Unloaded):
            return section
        try:
            return validated(self.find(section.kind), dict(section))
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{'.'.join(map(str, [place, *problem['loc']]))}: {explain(problem)}") from None

    def find(self, kind: Any) -> type[Settings]:
        """Raises a ValidationError for the key `kind`."""
        try:
            return self._import(kind)
        except ValueError as error:
            raise invalid_keys([(("kind",), str(error))]) from None

    def without_leftovers(self, values: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
        """If the command line chose another kind than the file, drop those of the file's keys that are not known."""
        kind = values.get("kind")
        if not isinstance(kind, ChangedKind) or (kind or self.default) == (kind.before or self.default):
            return dict(values)
        return {key: value for key, value in values.items() if key in known or key not in kind.file_keys}

    def _import(self, kind: Any) -> type[Settings]:
        if not isinstance(kind, str):
            raise ValueError(f"expected a name, got {kind!r}")
        is_file = self.section == "agent" and is_agent_file(kind)
        path = _COMMAND_LINE if is_file else self.built_in.get(kind, located_in(kind))
        if ":" not in path[1:]:
            raise ValueError(f"there is no kind {kind!r}; take {', '.join(self.built_in)} or your own file.py:Class")
        source, _, name = path.rpartition(":")
        found = getattr(import_source(source), name, None)
        if not (isinstance(found, type) and issubclass(found, self.bases)):
            raise ValueError(f"{source} has no subclass of {self.bases[0].__name__} named {name!r}")
        if inspect.isabstract(found):
            raise ValueError(f"{name} in {source} lacks the method {min(vars(found)['__abstractmethods__'])}")
        return found


def is_built_in(section: Settings) -> bool:
    """A user's subclass of one of our kinds is not built in."""
    return type(section).__module__.startswith("longrein.")
