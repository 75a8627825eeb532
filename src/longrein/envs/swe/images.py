"""Finding an instance's image, through the spellings that its id has in images' names."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from longrein.core.errors import Fault
from longrein.core.sandbox import Blueprint, Runtime
from longrein.core.settings import locate
from longrein.envs.swe.instances import Instance

_ID = "{instance_id}"
_SWE_BENCH = "docker.io/swebench/sweb.eval.x86_64.{instance_id}:latest"
_SWE_GYM = "docker.io/xingyaoww/sweb.eval.x86_64.{instance_id}:latest"


def _template(value: Any) -> Any:
    if not isinstance(value, str | Path):
        return value
    if unknown := re.search(r"\{(?!instance_id\})[^}]*\}?", text := str(value)):
        raise ValueError(f"{unknown[0]} is not known here; a template has only {_ID}")
    place = locate(value)
    fixed = Path(str(place).partition(_ID)[0] + "x").parent if _ID in text else place
    is_path = (
        text.startswith(("/", ".", "~"))
        or text.endswith(".sif")
        or (("/" in text or _ID not in text) and fixed.exists())
    )
    return str(place) if is_path and "://" not in text else text


Template = Annotated[str, BeforeValidator(_template)]
"""An absolute path, or else a registry's name."""


async def find_image(instance: Instance, templates: Sequence[str], workspace: str, runtime: Runtime) -> Blueprint:
    """Return the first image that works. A runtime remembers what it has tried, so asking again is quick."""
    tried = []
    for name in dict.fromkeys(_names(instance, templates)):
        if os.path.isabs(name) and not os.path.exists(name):
            tried.append(name)
            continue
        blueprint = Blueprint(name, workdir=workspace, entrypoint=())
        try:
            await runtime.prepare(blueprint)
        except Fault as fault:
            tried.append(f"{name} ({fault})")
        else:
            return blueprint
    raise Fault(f"it has no image. Tried: {', '.join(tried)}")


def _names(instance: Instance, templates: Sequence[str]) -> Iterator[str]:
    in_gym = instance.repository.in_gym
    separators = ["_s_", "__", "_1776_"] if in_gym else ["_1776_", "__", "_s_"]
    spellings = [instance.id.replace("__", separator) for separator in separators]
    lowered = [spelling.lower() for spelling in spellings]
    if not templates:
        yield instance.row.image or (_SWE_GYM if in_gym else _SWE_BENCH).replace(_ID, lowered[0])
    for template in templates:
        if not os.path.isabs(template):  # a registry's names have no capitals
            yield from (template.removeprefix("docker://").replace(_ID, spelling) for spelling in lowered)
        elif _ID in template or not os.path.isdir(template) or os.path.lexists(f"{template}/bin/sh"):
            yield from (template.replace(_ID, spelling) for spelling in [*spellings, *lowered])
        else:
            yield from _in_folder(template, lowered)


def _in_folder(folder: str, spellings: Sequence[str]) -> list[str]:
    """Find the entries whose names contain the id, but not as part of a longer id."""
    pattern = re.compile(rf"(?<![a-z0-9])({'|'.join(map(re.escape, spellings))})(?![a-z0-9])")
    found = sorted(name for name in os.listdir(folder) if pattern.search(name.lower()))
    return [f"{folder}/{name}" for name in found] or [f"{folder}/*{spelling}*" for spelling in spellings]
