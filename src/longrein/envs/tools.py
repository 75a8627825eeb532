"""The tools of a World that has a sandbox."""

from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from longrein.core.world import Tool
from longrein.sandboxes.shell import Shell


class Arguments(BaseModel):
    """A tool's arguments. The model reads the class's docstring, and each field's."""

    model_config = ConfigDict(use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class Bash(Arguments):
    """Run a command in a bash shell that keeps its folder and variables from one call to the next."""

    command: str
    """The command to run."""


def bash_tool(shell: Shell) -> Tool:
    async def bash(call: Bash, timeout: float) -> str:
        done = await shell.run(call.command, timeout=timeout)
        if done.status == 0:
            return done.output or "(no output)"
        ending = f"stopped after {timeout:g} seconds" if done.status is None else f"exit status {done.status}"
        return f"{done.output.rstrip()}\n({ending})".lstrip("\n")

    return _tool(Bash, bash)


ArgumentsT = TypeVar("ArgumentsT", bound=Arguments)


def _tool(arguments: type[ArgumentsT], act: Callable[[ArgumentsT, float], Awaitable[str]]) -> Tool:
    async def call(given: Mapping[str, Any], timeout: float) -> str:
        try:
            checked = arguments.model_validate(given)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc'])) or 'arguments'}: {e['msg']}" for e in error.errors())
            return f"Bad arguments. {'; '.join(problems)}."
        return await act(checked, timeout)

    return Tool(arguments.__name__.lower(), *_describe(arguments), call)


@cache
def _describe(arguments: type[Arguments]) -> tuple[str, Mapping[str, Any]]:
    """The description and the JSON schema, without pydantic's titles: the model pays for every token of them."""
    schema = arguments.model_json_schema()
    for part in (schema, *schema["properties"].values()):
        del part["title"]
    return " ".join(schema.pop("description").split()), schema
