"""A tool call's name and arguments, as the model wrote them. What cannot be delivered so raises ValueError."""

import ast
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import orjson
from transformers.utils.chat_parsing.content_parsers import parse_content

from longrein.core.chat import Tool, is_too_complex

Function = Mapping[str, Any]
"""`{name, arguments}`"""

_QUOTED = re.compile(r"""(["'])(?:(?!\1)[^\\]|\\.)*+\1?""", re.DOTALL)
_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
}


def read_call(written: Any) -> Function:
    """Models also write `parameters` for `arguments`, and write them as a text: of JSON, or of Python's keywords."""
    if not (isinstance(written, dict) and isinstance(written.get("name"), str)):
        raise ValueError("a call needs a name")
    given = [written[key] for key in ("arguments", "parameters") if key in written]
    if len(given) > 1 or (not given and written.keys() - {"name", "type", "id"}):
        raise ValueError("it is not clear which are the arguments")
    arguments = given[0] if given else {}
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        arguments = parse_content(arguments, "json", {})
    elif isinstance(arguments, str):
        # Some of LFM2's templates write a line break in a string as it is.
        escaped = _QUOTED.sub(lambda found: found[0].replace("\n", "\\n").replace("\r", "\\r"), arguments)
        [call] = parse_content(f"[f({escaped})]", "python-call-list", {})
        arguments = call["arguments"]
    function = {"name": written["name"], "arguments": arguments}
    if not (isinstance(arguments, dict) and _is_json(arguments) and _is_json(function["name"])):
        raise ValueError("the arguments are not a JSON object")
    return function


def with_types(function: Function, tools: Sequence[Tool]) -> Function:
    """For a format that writes 7 and "7" alike: the tool's schema says which was meant."""
    schema = next((t["function"].get("parameters") for t in tools if t["function"]["name"] == function["name"]), None)
    objects = _alternatives(schema, schema)
    arguments = {}
    for key, text in function["arguments"].items():
        declared = [_at(each, "properties", key) or each.get("additionalProperties") for each in objects]
        arguments[key] = _typed(text, _alternatives({"anyOf": declared}, schema))
    return read_call({**function, "arguments": arguments})


def _typed(text: Any, schemas: list[Mapping[str, Any]]) -> Any:
    types: set[str] = set()
    for schema in schemas:
        types.update(name for name in _listed(schema.get("type")) if isinstance(name, str))
        types.update(["null"] if schema.get("nullable") else [], ["object"] if "properties" in schema else [])
        for value in [*_listed(schema.get("enum")), *([schema["const"]] if "const" in schema else [])]:
            if value == text:
                return text
            types.update(_JSON_TYPES.get(type(value), ()))
    if isinstance(text, str) and types - {"string"}:
        # Templates write values with Jinja's `tojson` or with its `string`, which gives Python's literals.
        for read in (lambda text: parse_content(text, "json", {}), ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError), warnings.catch_warnings(action="ignore"):
                value = read(text.strip())
                return value if types & _JSON_TYPES.get(type(value), set()) and _is_json(value) else text
    return text


def _alternatives(schema: Any, root: Any) -> list[Mapping[str, Any]]:
    """The schema, and all that it refers to or combines. References may form a circle."""
    found: dict[int, Mapping[str, Any]] = {}
    pending = [schema]
    while pending:
        if isinstance(each := pending.pop(), dict) and id(each) not in found:
            found[id(each)] = each
            pending += [choice for key in ("anyOf", "oneOf", "allOf") for choice in _listed(each.get(key))]
            if isinstance(reference := each.get("$ref"), str):
                pending.append(_at(root, *reference.split("/")[1:]))
    return list(found.values())


def _at(data: Any, *keys: str) -> Any:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_json(value: Any) -> bool:
    """Python's parsers also take NaN, half characters and endless integers, which no agent's does."""
    try:
        return not is_too_complex(value) and bool(orjson.loads(orjson.dumps(value)) == value)
    except orjson.JSONEncodeError:
        return False
