"""Reading the files that describe tasks, however they were saved. A failure is an InputError that names the place."""

import codecs
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from longrein.core.errors import InputError
from longrein.system.yaml_text import for_type, invalid, load


class Foreign(BaseModel):
    """Part of a file whose format others define. Keys that we have no use for are let through."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_absent(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


ForeignT = TypeVar("ForeignT", bound=BaseModel)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    """A file's text, with no byte order mark and with Unix line ends."""
    data = read_bytes(path)
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_yaml(path: Path) -> Any:
    """Numbers and booleans stay as they were typed, until `validate` knows their fields."""
    text = read_text(path)
    try:
        return load(text)
    except (yaml.YAMLError, ValueError) as error:  # ValueError is for a number of thousands of digits.
        raise invalid(path, text, error) from None


def read_toml(path: Path) -> Any:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None


def validate(model: type[ForeignT], data: Any, place: Path | str) -> ForeignT:
    if not isinstance(data, dict):
        raise InputError(f"{place}: expected keys with values, found {'nothing' if data is None else repr(data)[:40]}")
    try:
        return model.model_validate(for_type(data, model))
    except ValidationError as error:
        first = error.errors()[0]
        found = "" if first["type"] == "missing" else f" (found {first['input']!r:.60})"
        raise InputError(f"{place}: {'.'.join(map(str, first['loc']))}: {first['msg']}{found}") from None
