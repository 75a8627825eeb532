"""Agent skills: folders with a SKILL.md, which the system prompt lists so that any agent can read them."""

from contextlib import suppress

import yaml

from longrein.core.errors import Fault
from longrein.core.sandbox import Sandbox

_LIST = 'cd "$0" && for file in "$PWD"/*/SKILL.md; do [ ! -f "$file" ] || echo "$file"; done'
_HEADING = "You have these skills. Before you do what one is for, read its file and follow it."


async def describe_skills(folder: str, sandbox: Sandbox) -> str:
    found = await sandbox.run(["sh", "-c", _LIST, folder], timeout=60)
    if found.status != 0:
        raise Fault(f"its skills_dir, {folder}, is no folder in its sandbox")
    lines = []
    for path in found.stdout.splitlines():
        about = {"name": path.split("/")[-2], "description": ""}
        with suppress(yaml.YAMLError, ValueError, TypeError, IndexError):  # Its front matter is optional.
            about |= yaml.safe_load((await sandbox.get(path, max_bytes=2**20) or b"").split(b"---")[1])
        lines.append(f"- {about['name']} ({path}): {about['description']}".strip().removesuffix(":"))
    return "\n".join([_HEADING, *lines]) if lines else ""
