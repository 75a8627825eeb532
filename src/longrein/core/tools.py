"""Making Tools whose arguments are checked."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from longrein.core.errors import describe_invalid
from longrein.core.images import Content, as_content
from longrein.core.world import Tool


class Arguments(BaseModel):
    """A tool's arguments. The model reads the class's docstring, and each field's."""

    model_config = ConfigDict(use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False)


ArgumentsT = TypeVar("ArgumentsT", bound=Arguments)


def tool(function: Callable[..., Any]) -> Tool:
    """A function or method as a Tool, described by its name, docstring and annotations.

    It runs in the trainer's own process, so a slow one must be async, and none may run what the model wrote.
    """

    async def act(arguments: Arguments, timeout: float) -> str:
        result = function(**dict(arguments))
        result = as_content(await result if inspect.isawaitable(result) else result)
        return result if isinstance(result, Content) else str(result)

    arguments = _arguments_of(getattr(function, "__func__", function), inspect.ismethod(function))
    return checked_tool(function.__name__, arguments, act)


def checked_tool(
    name: str,
    arguments: type[ArgumentsT],
    act: Callable[[ArgumentsT, float], Awaitable[str]],
    *,
    is_shell: bool = False,
) -> Tool:
    async def call(given: Mapping[str, Any], timeout: float) -> str:
        try:
            checked = arguments.model_validate(given)
        except ValidationError as error:
            return f"Bad arguments. {describe_invalid(error, most=10)}."
        return await act(checked, timeout)

    return Tool(name, *_describe(arguments), call, is_shell)


@lru_cache(maxsize=256)
def _arguments_of(function: Callable[..., Any], is_method: bool) -> type[Arguments]:
    fields: dict[str, Any] = {
        p.name: (str if p.annotation is p.empty else p.annotation, ... if p.default is p.empty else p.default)
        for p in list(inspect.signature(function, eval_str=True).parameters.values())[is_method:]
    }
    return create_model(function.__name__, __base__=Arguments, __doc__=inspect.getdoc(function) or "", **fields)


class _Untitled(GenerateJsonSchema):
    """The model pays for every token of a schema."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@lru_cache(maxsize=256)
def _describe(arguments: type[Arguments]) -> tuple[str, Mapping[str, Any]]:
    schema = arguments.model_json_schema(schema_generator=_Untitled)
    del schema["title"]
    return " ".join(schema.pop("description", "").split()), schema
