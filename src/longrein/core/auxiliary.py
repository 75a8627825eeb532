"""Another model that an environment talks to, such as a simulated user. It is never recorded or trained."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from longrein.core.chat import Responder
from longrein.core.settings import PathOrName, Seconds, Settings


class AuxiliaryModel(Settings):
    kind: Literal["embedded", "openai", "bedrock"] = "embedded"
    """A frozen model in this process, any Chat Completions API, or the Converse API, which needs `longrein[aws]`."""
    model: PathOrName | None = None
    """For `embedded`, by default the job's model as it is before training."""
    base_url: Annotated[str, Field(pattern=r"^https?://[^/]")] | None = None
    """For `openai`."""
    api_key_env: str | None = None
    """The variable that holds the key. By default OPENAI_API_KEY, if that is set."""
    region: str | None = None
    """For `bedrock`, which takes boto3's credentials."""
    temperature: NonNegativeFloat = 0.0
    """0 takes the likeliest token."""
    max_tokens: PositiveInt = 1024
    """The most in one reply."""
    extra: dict[str, Any] = {}
    """More fields for each request, or for `embedded` the chat template's variables."""
    timeout: Seconds = 600
    """The time for one request."""
    attempts: PositiveInt = 8
    """How often a request is sent while the API is throttled or down."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.base_url and "kind" not in self.model_fields_set:
            raise ValueError("with a base_url, kind must be given: openai or bedrock")
        for key in {"openai": ["base_url", "model"], "bedrock": ["model"]}.get(self.kind, []):
            if not getattr(self, key):
                raise ValueError(f"kind {self.kind} needs a {key}")
        return self


Connect = Callable[[AuxiliaryModel, str], AbstractAsyncContextManager[Responder]]
"""Takes a Speaker, and its place in the config for messages."""
