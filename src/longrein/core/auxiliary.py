"""An auxiliary model is one that an environment talks to, such as a simulated user. It is never trained."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from longrein.core.chat import Responder
from longrein.core.settings import Kind, MayChange, PathOrName, Seconds, Settings, Url


class AuxiliaryModel(Settings):
    kind: Kind = "embedded"
    """The engine kind: `embedded` for a frozen model in this process, `openai`, `bedrock`, or your own class."""
    model: PathOrName | None = None
    """The model's name or folder. For `embedded`, the default is the job's model as it is before training."""
    base_url: MayChange[Url | None] = None
    """The base URL of the API, which `openai` requires."""
    api_key_env: str | None = None
    """The environment variable that holds the API key. The default is OPENAI_API_KEY, if that is set."""
    region: MayChange[str | None] = None
    """The AWS region for `bedrock`, which uses boto3's credentials."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. 0 is greedy decoding."""
    max_tokens: PositiveInt = 1024
    """The most tokens in one reply."""
    extra: dict[str, Any] = {}
    """Extra fields for each request. For `embedded`, these are the chat template's keyword arguments."""
    timeout: MayChange[Seconds] = 600
    """The time limit for one request, in seconds."""
    attempts: MayChange[PositiveInt] = 8
    """The most times that a request is sent while the API is throttled or down."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.base_url and "kind" not in self.model_fields_set:
            raise ValueError("with a base_url, kind must be given: openai or bedrock")
        return self

    def keys_for(self, engine: type[Settings]) -> dict[str, Any]:
        return self.model_dump(include=set(engine.model_fields), exclude_none=True)


Connect = Callable[[AuxiliaryModel, str], AbstractAsyncContextManager[Responder]]
"""Takes an auxiliary model, and its place in the config for messages."""
