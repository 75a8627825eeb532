"""An agent file: the YAML that says how a command-line agent is fetched, configured and run.

Its texts are Jinja templates. They are rendered once, so what a task or a user wrote stays text.
"""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, Self

import jinja2
import yaml
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import Field, PrivateAttr, ValidationError

from longrein.agents.cli.package import Package
from longrein.core.errors import InputError, describe_invalid
from longrein.core.settings import OneOrMany, Settings
from longrein.core.validation import for_type
from longrein.system import yaml_text
from longrein.system.files import read_text

SHIPPED = Path(__file__).with_name("shipped")
Version = Annotated[str, Field(pattern=r"^\d[\w.-]*$")]

_PACKAGE_VARIABLES = {"version", "arch"}
_LAUNCH_VARIABLES = _PACKAGE_VARIABLES | {
    *("package", "home", "base_url", "api_key", "model", "context", "max_reply_tokens", "command_timeout"),
    *("system_prompt", "instructions", "tools", "mcp_url", "mcp_tools", "subagents", "compaction", "message", "resume"),
    "sees_images",
}
_RESULT_VARIABLES = {"status", "stdout", "events"}
_VARIABLES = {
    "package": _PACKAGE_VARIABLES,
    "config": _LAUNCH_VARIABLES,
    **dict.fromkeys(["command", "env", "files"], _LAUNCH_VARIABLES | {"config"}),
    **dict.fromkeys(["reply", "succeeded"], _RESULT_VARIABLES),
    "reference": {"command", "command_timeout"},
}
"""What the templates under each key may read."""

_JINJA = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
_ONE_EXPRESSION = re.compile(r"\{\{((?:(?!\}\}).)*)\}\}", re.DOTALL)
_CONDITION_KEYS = {"if", "then", "else"}


class ReferenceScript(Settings):
    """How `engine.kind: reference` plays an agent that does not simply call a shell tool and then answer."""

    command: Any = None
    """The reply that runs `command`, if the agent reads its commands from the model's text."""
    last_commands: OneOrMany[str] = ()
    last_replies: OneOrMany[Any] = ()


class AgentFile(Settings):
    version: Version
    package: Package = Package()
    scripts: OneOrMany[str] = ()
    command: Annotated[list[Any], Field(min_length=1)]
    env: dict[str, Any] = {}
    config: dict[str, Any] = {}
    files: dict[str, Any] = {}
    reply: str = "{{ stdout }}"
    succeeded: str = "{{ status == 0 }}"
    reference: ReferenceScript = ReferenceScript()

    _path: Path = PrivateAttr()
    _scripts: dict[str, str] = PrivateAttr()

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_text(path, max_mib=1)
        try:
            data = yaml_text.load(text)
            yaml_text.check_duplicate_keys(yaml.compose(text, yaml_text.Loader))
        except (yaml.YAMLError, ValueError) as error:
            raise yaml_text.invalid(path, text, error) from None
        if not isinstance(data, dict):
            raise InputError(f"{path}: expected keys and values, such as `version` and `command`")
        try:
            file = cls.model_validate(for_type(data, cls))
            file._check_variables()
        except ValueError as error:
            cause = describe_invalid(error) if isinstance(error, ValidationError) else error
            raise InputError(f"{path}: {cause}") from None
        file._path = path
        file._scripts = {Path(name).name: read_text(path.parent / name) for name in file.scripts}
        return file

    @property
    def name(self) -> str:
        return self._path.stem

    @property
    def script_texts(self) -> Mapping[str, str]:
        return self._scripts

    @cached_property
    def variables(self) -> set[str]:
        """Return the variables that the templates read. They show what the agent can be given."""
        return {name for name, _ in _variables_in(self._templates)}

    def render(self, key: str, variables: Mapping[str, Any]) -> Any:
        try:
            return render_templates(self._templates[key], variables)
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise InputError(f"{self._path}: {key}: {error}") from None

    @cached_property
    def _templates(self) -> dict[str, Any]:
        return self.model_dump(include=set(_VARIABLES))

    def _check_variables(self) -> None:
        for key, known in _VARIABLES.items():
            for name, place in _variables_in(self._templates[key], key):
                if name not in known:
                    raise ValueError(f"{place}: there is no variable {name} here; take {', '.join(sorted(known))}")


def render_templates(data: Any, variables: Mapping[str, Any]) -> Any:
    """Render each text in the data. One that is a single `{{ expression }}` gives its value, of whatever type.

    `{if, then, else}` gives one of its branches. A null is left out, and a list inside a list is spliced in.
    """
    if isinstance(data, str):
        return _compiled(data)(variables)
    if isinstance(data, list | tuple):
        items = [render_templates(item, variables) for item in data]
        return [each for item in items for each in (item if isinstance(item, list) else [item]) if each is not None]
    if not isinstance(data, dict):
        return data
    if _is_condition(data):
        return render_templates(
            data.get("then" if render_templates(_as_template(data["if"]), variables) else "else"), variables
        )
    values = {render_templates(key, variables): render_templates(value, variables) for key, value in data.items()}
    return {key: value for key, value in values.items() if value is not None}


def _variables_in(data: Any, place: str = "") -> Iterator[tuple[str, str]]:
    """Yield each variable that the templates read, with its place.

    Raises ValueError for a template that is not valid.
    """
    if isinstance(data, str):
        try:
            yield from ((name, place) for name in sorted(meta.find_undeclared_variables(_JINJA.parse(data))))
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"{place}: not a valid template: {error.message}") from None
    elif isinstance(data, dict):
        for key, value in data.items():
            template = _as_template(value) if key == "if" and _is_condition(data) else value
            for each in (key, template):
                yield from _variables_in(each, f"{place}.{key}".lstrip("."))
    elif isinstance(data, list | tuple):
        for index, item in enumerate(data):
            yield from _variables_in(item, f"{place}.{index}")


def as_text(value: Any) -> str:
    """Return a value as a command's argument, a variable or a file. Anything but a text is written as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _is_condition(data: Mapping[str, Any]) -> bool:
    return "if" in data and data.keys() <= _CONDITION_KEYS


def _as_template(expression: Any) -> str:
    return f"{{{{ {expression} }}}}"


@lru_cache(maxsize=1024)
def _compiled(text: str) -> Any:
    if whole := _ONE_EXPRESSION.fullmatch(text):
        return _JINJA.compile_expression(whole[1])
    return _JINJA.from_string(text).render
