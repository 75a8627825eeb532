"""The names of earlier releases, which programs may still use."""

import sys
from collections.abc import MutableMapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MODULES = {"longrein.core.line": "longrein.core.session", "longrein.core.speaker": "longrein.core.auxiliary"}
NAMES = {
    "Line": "GatewaySession",
    "Switchboard": "SessionFactory",
    "Speaker": "AuxiliaryModel",
    "Teacher": "ChatBackend",
}
ENGINE_KEYS = {"max_batch", "cache", "urls", "replicas", "tensor_parallel", "devices", "args", "env", "python"}
ENGINE_KEYS |= {"folder", "timeout"}
"""A resumed run may change these in a user's own engine, although its fields do not say so."""


def add_old_names(namespace: MutableMapping[str, Any]) -> None:
    namespace.update({old: namespace[new] for old, new in NAMES.items() if new in namespace})


class _OldModules:
    """An import hook. An old module has the names of the one that took its place."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = vars(import_module(MODULES[module.__name__]))
        vars(module).update({name: value for name, value in new.items() if not name.startswith("__")})
        add_old_names(vars(module))


sys.meta_path.append(_OldModules())
