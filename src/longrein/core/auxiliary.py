"""An auxiliary model is one that an environment talks to, such as a simulated user. It is never trained."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from longrein.core.chat import Responder
from longrein.core.settings import Kind, MayChange, PathOrName, Seconds, Settings, Url


class AuxiliaryModel(Settings):
    kind: Kind = "embedded"
    """A kind of `engine`: `embedded` for a frozen model in this process, `openai`, `bedrock`, or your own class."""
    model: PathOrName | None = None
    """For `embedded`, by default the job's model as it is before training."""
    base_url: MayChange[Url | None] = None
    """For `openai`."""
    api_key_env: str | None = None
    """The variable that holds the key. By default OPENAI_API_KEY, if that is set."""
    region: MayChange[str | None] = None
    """For `bedrock`, which takes boto3's credentials."""
    temperature: NonNegativeFloat = 0.0
    """0 takes the likeliest token."""
    max_tokens: PositiveInt = 1024
    """The most in one reply."""
    extra: dict[str, Any] = {}
    """More fields for each request, or for `embedded` the chat template's variables."""
    timeout: MayChange[Seconds] = 600
    """The time for one request."""
    attempts: MayChange[PositiveInt] = 8
    """How often a request is sent while the API is throttled or down."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.base_url and "kind" not in self.model_fields_set:
            raise ValueError("with a base_url, kind must be given: openai or bedrock")
        return self

    def keys_for(self, engine: type[Settings]) -> dict[str, Any]:
        return self.model_dump(include=set(engine.model_fields), exclude_none=True)


Connect = Callable[[AuxiliaryModel, str], AbstractAsyncContextManager[Responder]]
"""Takes an auxiliary model, and its place in the config for messages."""
