"""Copy-on-write databases, since copying or hashing a whole one takes tenths of a second."""

import json
import pickle
from collections import UserDict
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from pydantic import BaseModel

T = TypeVar("T")


class Table(UserDict[str, Any]):
    """A record is copied when it is first handed out, unless it is only read. The base never changes."""

    def __init__(self, base: Mapping[str, Any]) -> None:
        self._base, self.data, self._own = base, dict(base), set[str]()
        self.reading = False

    def __getitem__(self, key: str) -> Any:
        if not self.reading and key not in self._own:
            self[key] = copied(self.data[key])
        return self.data[key]

    def __setitem__(self, key: str, record: Any) -> None:
        self.data[key] = record
        self._own.add(key)

    def __delitem__(self, key: str) -> None:
        del self.data[key]
        self._own.add(key)

    def changes(self) -> dict[str, str]:
        now = {key: _text(self.data.get(key)) for key in self._own}
        return {key: text for key, text in now.items() if text != _text(self._base.get(key))}


def fork(base: BaseModel) -> BaseModel:
    fields: dict[str, Any] = {name: Table(value) if isinstance(value, dict) else copied(value) for name, value in base}
    return base.model_construct(**fields)


def fingerprint(forked: BaseModel) -> dict[str, str]:
    """Two forks of one base have the same fingerprint exactly if tau2 would give them the same hash."""
    parts: dict[str, str] = {}
    for name, value in forked:
        changes = value.changes() if isinstance(value, Table) else {"": _text(value)}
        parts |= {f"{name} {key}".strip(): text for key, text in changes.items()}
    return parts


def copied(value: T) -> T:
    """Make a deep copy through pickle, which is several times as fast as `deepcopy`."""
    return cast(T, pickle.loads(pickle.dumps(value)))


def _text(value: Any) -> str:
    def plain(part: Any) -> Any:
        return part.model_dump(warnings=False) if isinstance(part, BaseModel) else str(part)

    return json.dumps(value, sort_keys=True, default=plain)
