"""pytest's own account of a test run, from its JUnit XML report. The code under test can print whatever it likes."""

import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from xml.etree import ElementTree

from longrein.core.sandbox import Sandbox

# Each run of pytest writes its report into one pipe, so that a second run does not overwrite the first. pytest expands
# the variable in the pipe's name only if a test has started it, and so writes such a report elsewhere. It creates its
# log file before it loads any test, which tells a run that was cut short from a script that never got to pytest.
_RECORD = """
pipe="$0/report\\$PYTEST_CURRENT_TEST"
mkdir -m 777 "$0" && mkfifo -m 666 "$pipe" && : >"$0/log" && chmod 666 "$0/log" && echo >"$0/log" || exec "$@"
cat "$pipe" >"$0/reports" & exec 9>"$pipe"
PYTEST_ADDOPTS="$PYTEST_ADDOPTS --junitxml=$pipe -o log_file=$0/log" "$@" 9>&-; status=$?
exec 9>&-; wait $!; exit $status
"""
_MAX_REPORTS = 64 * 2**20
_STOPPED = re.compile(r"^!+ .*\bExit\b", re.MULTILINE)
_PLACE = re.compile(r"([^\s'\"(]+\.py)(?::|', )\d+")


@dataclass(frozen=True)
class Case:
    """One test in a report."""

    owner: str
    """Its module's dotted path, and its class."""
    name: str
    status: str
    place: str = ""
    """The file in which it was skipped."""


@dataclass(frozen=True)
class Recorder:
    folder: str

    @classmethod
    def for_tests(cls, text: str, parent: str) -> "Recorder | None":
        """None unless the tests' text calls pytest and leaves its report to us."""
        wanted = re.search(r"\bpy\.?test\b", text) and not re.search(r"junit|no:logging|log.file", text, re.IGNORECASE)
        return cls(f"{parent}/.{secrets.token_hex(8)}") if wanted else None

    def wrap(self, argv: Sequence[str]) -> list[str]:
        return ["sh", "-c", _RECORD, self.folder, *argv]

    async def read(self, sandbox: Sandbox, output: str) -> list[Case] | None:
        """None if no pytest that got our options has started. Empty if it was made to end before its tests had run."""
        data = await sandbox.get(f"{self.folder}/reports", max_bytes=_MAX_REPORTS)
        if not data:
            return [] if await sandbox.get(f"{self.folder}/log", max_bytes=_MAX_REPORTS) not in (None, b"\n") else None
        with suppress(ElementTree.ParseError):
            # With a root element before it, a report can declare no entities.
            reports = ElementTree.fromstring(b"<all>%s</all>" % re.sub(rb"<\?xml.*?\?>", b"", data))
            if not _STOPPED.search(output):
                return [_case(element) for element in reports.iter("testcase") if element.get("name")]
        return []


def _case(element: ElementTree.Element) -> Case:
    owner, name = element.get("classname", ""), element.get("name", "")
    for tag, status in (("failure", "failed"), ("error", "error")):
        if element.find(tag) is not None:
            return Case(owner, name, status)
    if (skipped := element.find("skipped")) is None:
        return Case(owner, name, "passed")
    if skipped.get("type") == "pytest.xfail" or skipped.get("message") == "expected test failure":
        return Case(owner, name, "xfail")
    return Case(owner, name, "skipped", place[1] if (place := _PLACE.search(skipped.text or "")) else "")


def is_forced(case: Case, tests: Mapping[str, str]) -> bool:
    """Whether the code under test has had a test skipped, or expected to fail. `tests` has their files' texts."""
    files = {PurePosixPath(name).name: text for name, text in tests.items()}
    if not any(f"{part}.py" in files for part in f"{case.owner}.{case.name}".split(".")):
        return False  # The test is a repository's own, and we cannot tell what it may do.
    if case.status == "xfail":
        return not any(re.search("xfail|expectedFailure", text) for text in files.values())
    if case.status != "skipped":
        return False
    in_library = not case.place or re.search(r"/(_pytest|unittest)/", case.place)
    return not any("skip" in text.lower() for text in files.values()) or not (
        in_library or PurePosixPath(case.place).name in files
    )
