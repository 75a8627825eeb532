"""Public data that is not ours to ship."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("LONGREIN_TEST_DATA") or Path(__file__).parents[2] / "shared/data")


def shared_data(name):
    if not (DATA / name).exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"needs the public data {name}, in the folder that LONGREIN_TEST_DATA names"
        )
    return DATA / name
