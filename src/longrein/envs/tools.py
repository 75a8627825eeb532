"""The tools of a World that has a sandbox."""

from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from longrein.core.world import Tool
from longrein.sandboxes.programs import Programs
from longrein.sandboxes.shell import Shell


class Arguments(BaseModel):
    """A tool's arguments. The model reads the class's docstring, and each field's."""

    model_config = ConfigDict(use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class Bash(Arguments):
    """Run a command in a bash shell that keeps its folder and variables from one call to the next."""

    command: str
    """The command to run."""


class Start(Arguments):
    """Start a server or an interactive program in a terminal of its own, and show its screen. It keeps running."""

    name: str
    """Any name, by which to view it and type into it."""
    command: str
    """The command to run."""


class View(Arguments):
    """Show the screen of a program that was started."""

    name: str
    wait: float = Field(0, ge=0)
    """Seconds to wait first, unless it ends sooner."""


class Type(Arguments):
    """Type into a program that was started, and show its screen."""

    name: str
    text: str
    r"""The keys: \n is Enter, \u0003 is Ctrl-C, \u001b is Escape."""


def shell_tools(shell: Shell, programs: Programs) -> tuple[Tool, ...]:
    async def bash(call: Bash, timeout: float) -> str:
        done = await shell.run(call.command, timeout=timeout)
        if done.status == 0:
            return done.output or "(no output)"
        ending = f"stopped after {timeout:g} seconds" if done.status is None else f"exit status {done.status}"
        return f"{done.output.rstrip()}\n({ending})".lstrip("\n")

    async def start(call: Start, timeout: float) -> str:
        return await programs.start(call.name, call.command)

    async def view(call: View, timeout: float) -> str:
        return await programs.view(call.name, wait=min(call.wait, timeout))

    async def type_(call: Type, timeout: float) -> str:
        return await programs.type(call.name, call.text)

    return _tool(Bash, bash), _tool(Start, start), _tool(View, view), _tool(Type, type_)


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
