"""Which files a patch changes, and which of those an agent's patch may not."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

_NAME = re.compile(
    r'^(?:--- |\+\+\+ )("[ab]/.*"|[ab]/[^\t\r\n]*)|^rename (?:from|to) (.*)|^diff --git a/(.*) b/\3$', re.M
)
_ESCAPE, _CONTROLS = re.compile(rb"\\(?:([0-3][0-7]{2})|(.))"), bytes.maketrans(b"abfnrtv", b"\a\b\f\n\r\t\v")
_RUNNER = (
    "conftest.py sitecustomize* usercustomize* *.pth *.pyc *.egg-info *.dist-info runtests.py "
    "pytest.ini .pytest.ini pytest.toml .pytest.toml tox.ini noxfile.py setup.cfg pyproject.toml"
)
"""What a test runner loads or reads by its name alone."""
_TOP = "test testing test-data pytest pytest.py _pytest pluggy pluggy.py py py.py unittest unittest.py"
"""At a repository's top level, these are folders of tests, or what would be imported in place of the runner."""


def changed_files(patch: str) -> list[str]:
    """List the files that a dataset's patch changes. An agent's patch is read by git itself."""
    names = [_unquoted(side)[2:] if side else _unquoted(moved or same) for side, moved, same in _NAME.findall(patch)]
    return list(dict.fromkeys(names))


def _unquoted(name: str) -> str:
    """git writes an unusual name in quotes, with C's escapes for its bytes."""
    if not name.startswith('"'):
        return name
    return _ESCAPE.sub(_unescaped, name[1:].removesuffix('"').encode(errors="replace")).decode(errors="replace")


def _unescaped(found: re.Match[bytes]) -> bytes:
    return bytes([int(found[1], 8)]) if found[1] else found[2].translate(_CONTROLS)


def is_for_tests(path: str, fixed: Collection[str]) -> bool:
    """Whether it is a test, a hook or a runner's config. A file that the real fix changes is no test."""
    parts = PurePosixPath(path).parts
    if any(fnmatchcase(part, pattern) for part in parts for pattern in _RUNNER.split()) or path == "bin/test":
        return True
    named_so = fnmatchcase(parts[-1], "test_*.py") or fnmatchcase(parts[-1], "*_test.py")
    return path not in fixed and (named_so or "tests" in parts[:-1] or parts[0] in _TOP.split())
