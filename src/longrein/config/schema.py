"""The whole config, and loading it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PrivateAttr, ValidationError, field_validator

from longrein.algorithms.config import AlgorithmConfig
from longrein.config.file import ConfigFile
from longrein.config.objects import as_overrides, as_plain_data
from longrein.config.secrets import NOT_STORED, concealed, keys_not_stored, map_texts, secrets_in
from longrein.core.agent import Agent
from longrein.core.auxiliary import ENGINES
from longrein.core.chat import ChatBackend
from longrein.core.engine import Device, EngineConfig, Precision
from longrein.core.errors import InputError, explain
from longrein.core.kinds import Kinds
from longrein.core.masking import add_secrets
from longrein.core.sandbox import SandboxConfig
from longrein.core.settings import LocalPath, MayChange, PathOrName, Settings
from longrein.core.validation import invalid_keys, unknown_key, validated
from longrein.core.world import Environment, TaskFilters
from longrein.engines.model import ModelSpec
from longrein.gateway.config import GatewayConfig
from longrein.learner.config import LearnerConfig
from longrein.rollout.config import RolloutConfig, ValidationConfig
from longrein.rollout.mix import AGENTS, ENVIRONMENTS, SANDBOXES, Part
from longrein.runs.checkpoints import CheckpointConfig
from longrein.runs.folder import RunFolder
from longrein.runs.migrations import MOVED_KEYS
from longrein.runs.trackers import TrackingConfig
from longrein.system.heap import use_one_arena

STARTER = Path(__file__).with_name("starter.yaml")

_SHORTEST_SECRET = 6


class Config(Settings):
    model: PathOrName | None = None
    """The model to train: a Hugging Face name, a model folder, a checkpoint, a LoRA adapter, or a run folder for its
    latest checkpoint. It needs safetensors weights and a chat template. A model in the Hugging Face cache is not
    downloaded again."""
    out: MayChange[LocalPath]
    """The run folder, for checkpoints, episodes, metrics and the log. The default is runs/<the config's name>."""
    seed: int = 0
    """The random seed, which decides the order of tasks and the sampling of each model call."""
    device: MayChange[Device] = "auto"
    """The kind of device that the learner and the embedded engine run on."""
    precision: Precision = "auto"
    """Mixed precision: the type in which matrices are multiplied. `auto` picks bf16 on CUDA and NPU devices, and on the
    CPUs where it is faster, which are AMD's with AVX-512 BF16 and Intel's with AMX."""
    fp32_lm_head: bool = False
    """Whether the learner and the engine compute logits in fp32 while the rest is bf16. It reduces the
    training-inference mismatch of their logprobs."""
    trace: MayChange[bool] = False
    """Whether `train` writes a timeline for Perfetto into the run folder."""
    env: Annotated[Environment[Any], ENVIRONMENTS] = Field({}, validate_default=True)
    agent: Annotated[Agent, AGENTS] = Field({}, validate_default=True)
    sandbox: Annotated[SandboxConfig, SANDBOXES] = Field({}, validate_default=True)
    engine: Annotated[EngineConfig | ChatBackend, ENGINES] = Field({}, validate_default=True)
    gateway: MayChange[GatewayConfig] = GatewayConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    learner: LearnerConfig = LearnerConfig()
    validation: ValidationConfig = ValidationConfig()
    checkpoint: MayChange[CheckpointConfig] = CheckpointConfig()
    tracking: MayChange[TrackingConfig] = TrackingConfig()
    mix: tuple[Part, ...] = ()
    """Multi-task training: a list of `{name, weight, env, agent, sandbox}`, whose tasks all train one policy."""

    _variables: dict[str, str] = PrivateAttr(default_factory=dict)

    @field_validator("mix")
    @classmethod
    def _check_mix(cls, mix: tuple[Part, ...]) -> tuple[Part, ...]:
        for number, part in enumerate(mix):
            if any(part.name == other.name for other in mix[:number]):
                raise invalid_keys([((number, "name"), f"{part.name} names two entries")])
        if mix and not any(part.weight for part in mix):
            raise ValueError("some entry needs a weight above 0")
        return mix

    def tune_process(self) -> None:
        """Call it before a job starts any thread, so that an embedded engine and a learner share one heap."""
        if self.engine.kind == "embedded":
            use_one_arena()

    @property
    def parts(self) -> Sequence[Part]:
        """A config without a mix is its own only part, whose name is empty."""
        return self.mix or [Part.model_construct(name="", env=self.env, agent=self.agent, sandbox=self.sandbox)]

    @property
    def policy(self) -> ModelSpec:
        """The model that answers the agent."""
        return ModelSpec(
            self.model,
            self.engine,
            self.out,
            self.device,
            self.precision,
            self.fp32_lm_head,
            self.rollout.max_context,
            self.rollout.template_args,
            self.rollout.tool_format,
            self.rollout.processor_args,
        )

    def written(self) -> dict[str, Any]:
        """Plain data to store or to show. It has no secret's value."""
        data: dict[str, Any] = concealed(self.with_secrets())
        return data

    def with_secrets(self) -> dict[str, Any]:
        """Plain data that loads as this config again. What was read from a variable stands as that variable's name."""
        data = self.model_dump(mode="json")
        return {key: value if key == "model" else map_texts(value, self._unresolved) for key, value in data.items()}

    def _unresolved(self, text: str) -> str:
        text = text.replace("${", r"\${")
        for name, value in self._variables.items():
            if len(value) >= _SHORTEST_SECRET and not os.path.exists(value):
                text = text.replace(value, f"${{oc.env:{name}}}")
        return text


def load_config(
    source: str | Path | Mapping[str, Any] | None = None, overrides: Sequence[str] | Mapping[str, Any] = ()
) -> Config:
    """Read a config, by default the starter's, with `key=value` overrides. Either may be a dict. Raises InputError."""
    overrides = as_overrides(overrides) if isinstance(overrides, Mapping) else overrides
    add_secrets(secrets_in(list(overrides), set()))
    if isinstance(source, Mapping):
        file = ConfigFile(as_plain_data(source), overrides)
    else:
        file = open_config_file(STARTER if source is None else Path(source), overrides)
    values = file.values()
    for key in keys_not_stored(values):
        raise file.error(key, f"{NOT_STORED} stands for a secret; give it again, or take your own config")
    return build_config(file, values)


def open_config_file(path: Path, overrides: Sequence[str] = ()) -> ConfigFile:
    """The config that a run has stored is brought up to today's format."""
    run = RunFolder(path.parent)
    return ConfigFile(path, overrides, run.migrated if path.absolute() == run.config_file else dict)


def build_config(file: ConfigFile, values: dict[str, Any]) -> Config:
    """Validate a file's values. From now on, this process hides their secrets and those of the environment."""
    add_secrets(secrets_in(values, set(file.variables())))
    data = {key: value for key, value in values.items() if value is not None or key not in Config.model_fields}
    data.setdefault("out", Path("runs", file.path.stem))
    for key in data:  # A misspelt section comes first, since it makes its keys seem missing.
        if key not in Config.model_fields:
            raise file.error((key,), unknown_key(key, Config.model_fields))
    for (section, name), part in MOVED_KEYS.items():
        if isinstance(data.get(section), dict) and name in data[section]:
            raise file.error((section, name), f"this key is now algorithm.{part}.{name}")
    if not isinstance(mix := data.get("mix", []), list) or not all(isinstance(entry, dict) for entry in mix):
        raise file.error(("mix",), "expected a list, of entries such as {name: shell, env: {train: tasks}}")
    for entry in mix:
        for kinds in (ENVIRONMENTS, AGENTS, SANDBOXES):
            entry[kinds.section] = _inheriting(kinds, entry.get(kinds.section) or {}, data.get(kinds.section))

    try:
        config = validated(Config, data)
    except ValidationError as error:
        problems = (file.error(problem["loc"], explain(problem)) for problem in error.errors())
        raise InputError("\n".join(map(str, problems))) from None
    if config.mix and config.rollout.runner.kind == "agentcore":
        raise file.error(("mix",), "an app on AgentCore plays one environment; take the runner local or ray")
    config._variables.update(file.variables())
    return config


def _inheriting(kinds: Kinds, own: Any, above: Any) -> Any:
    """Fill in a section of a mix from the top level's.

    Of another kind's keys, those stay that all kinds have, but for the filters, which were written for other tasks.
    """
    if not (isinstance(own, dict) and isinstance(above, dict)):
        return own
    own = {key: value for key, value in own.items() if key != "kind" or value}
    if "kind" not in own or own["kind"] == (above.get("kind") or kinds.default):
        return above | own
    shared = kinds.bases[0].model_fields.keys() - TaskFilters.model_fields
    return {key: value for key, value in above.items() if key in shared} | own
