"""The real harnesses, as `.ci/harnesses` provides them."""

import os
from pathlib import Path

import pytest

from longrein.config.kinds import find_kind
from longrein.system.cache import cache_folder

NAMES = ("opencode", "camel", "strands")


def settings_of(name):
    if "LONGREIN_TEST_HARNESSES" not in os.environ:
        pytest.fail("run this test through `make harnesses`, which installs them")
    rig = Path(os.environ["LONGREIN_TEST_HARNESSES"])
    if name != "opencode":
        return {"kind": name, "python": str(rig / name / "bin/python")}
    for program in (rig / "npm").iterdir():
        if not (link := cache_folder("npm") / program.name).exists():
            link.symlink_to(program)
    return {"kind": name}


def harness(name, **settings):
    return find_kind("agent", name)(**settings_of(name), **settings)
