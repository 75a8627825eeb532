import os

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A class that inherits its tests cannot mark them, so it lists words from the names of those that CI runs."""
    for item in items:
        if (words := getattr(item.cls, "in_ci", None)) and not any(word in item.name for word in words):
            item.add_marker("lengthy")


@pytest.fixture(scope="session")
def small_root(tmp_path_factory):
    from tests.sandboxes.roots import write_root

    return write_root(tmp_path_factory.mktemp("root"))


@pytest.fixture(scope="session")
def base_root():
    """A small Debian with Python and busybox, and beside it an archive of it."""
    if "LONGREIN_TEST_BASE" not in os.environ:
        pytest.fail("run this test through `make containers`, which provides an engine and a base image")
    return os.environ["LONGREIN_TEST_BASE"]
