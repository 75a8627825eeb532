"""How each repository of SWE-bench and SWE-Gym runs its tests. The commands are those of their own harnesses."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from longrein.envs.swe.patches import changed_files

# Some projects' own settings would run their tests in parallel. Without xdist, the flag is an error.
_SERIAL = "pytest $(python -c 'import xdist' 2>/dev/null && echo -n0) -rA"
_DATA = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")
_SOURCE_FIRST = 'export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"'
"""For an image that installed a copy of the repository, which a patch would not change."""
# An image that is built from a release has neither sympy's bin/test nor, for Sphinx, tox.
_SYMPY = """run_tests() {
    if [ -f bin/test ]; then bin/test -C --verbose "$@"
    else python -c 'import sys, sympy; sys.exit(not sympy.test(*sys.argv[1:], verbose=True, subprocess=False))' "$@"; fi
}"""
_SPHINX = "$(command -v tox >/dev/null && echo tox --current-env -epy39 -v -- || echo pytest -rA)"


@dataclass(frozen=True)
class Repository:
    command: str = "pytest -rA"
    parser: str = "parse_log_pytest"
    """The name of its log parser in swebench."""
    in_gym: bool = False
    activate: str = ""
    """Sets variables, for the agent and for the tests."""
    before_tests: str = ""
    older: Mapping[str, str] = field(default_factory=dict)
    """Other commands, each for the versions that a pattern matches."""

    def test_command(self, version: str, test_patch: str) -> str:
        command = next((to for versions, to in self.older.items() if re.fullmatch(versions, version)), self.command)
        return f"{command} {shlex.join(self.targets(test_patch))}"

    def targets(self, test_patch: str) -> list[str]:
        return [path for path in changed_files(test_patch) if not path.endswith(_DATA)]


class _Django(Repository):
    def targets(self, test_patch: str) -> list[str]:
        paths = super().targets(test_patch)
        return [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in paths]


class _Mypy(Repository):
    def targets(self, test_patch: str) -> list[str]:
        return [" or ".join(re.findall(r"\[case ([^\]]+)\]", test_patch))]


REPOSITORIES = {
    "astropy/astropy": Repository(
        parser="parse_log_astropy", older={r"[01]\..*": "pytest -rA -vv -o console_output_style=classic --tb=no"}
    ),
    "django/django": _Django(
        "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1",
        "parse_log_django",
        activate=f"{_SOURCE_FIRST} PYTHONIOENCODING=utf8",
        before_tests=(
            "locale -a | grep -qi en_US.utf || { sed -i '/en_US.UTF-8/s/^# //' /etc/locale.gen && locale-gen; }; "
            "export LANG=en_US.UTF-8 LC_ALL=en_US.UTF-8 LANGUAGE=en_US:en"
        ),
        older={r"1\.9": "./tests/runtests.py --verbosity 2"},
    ),
    "marshmallow-code/marshmallow": Repository(),
    "matplotlib/matplotlib": Repository(parser="parse_log_matplotlib"),
    "mwaskom/seaborn": Repository("pytest --no-header -rA", "parse_log_seaborn"),
    "pallets/flask": Repository(),
    "psf/requests": Repository(parser="parse_log_requests", activate=_SOURCE_FIRST),
    "pvlib/pvlib-python": Repository(),
    "pydata/xarray": Repository(),
    "pydicom/pydicom": Repository(parser="parse_log_pydicom"),
    "pylint-dev/astroid": Repository(),
    "pylint-dev/pylint": Repository(parser="parse_log_pylint"),
    "pytest-dev/pytest": Repository(),
    "pyvista/pyvista": Repository(),
    "scikit-learn/scikit-learn": Repository(parser="parse_log_scikit"),
    "sphinx-doc/sphinx": Repository(_SPHINX, "parse_log_sphinx"),
    "sqlfluff/sqlfluff": Repository(),
    "sympy/sympy": Repository(
        "PYTHONWARNINGS=ignore::UserWarning,ignore::SyntaxWarning run_tests", "parse_log_sympy", before_tests=_SYMPY
    ),
    "bokeh/bokeh": Repository(_SERIAL, in_gym=True),
    "conan-io/conan": Repository(_SERIAL, in_gym=True, activate=_SOURCE_FIRST),
    "dask/dask": Repository(f"{_SERIAL} --color=no", in_gym=True),
    "facebookresearch/hydra": Repository("pytest -rA --tb=long", in_gym=True),
    "getmoto/moto": Repository(_SERIAL, in_gym=True),
    "hypothesisworks/hypothesis": Repository(f"{_SERIAL} --tb=no --no-header", in_gym=True),
    "iterative/dvc": Repository(in_gym=True),
    "modin-project/modin": Repository(_SERIAL, in_gym=True),
    "pandas-dev/pandas": Repository("pytest -rA --tb=long", in_gym=True),
    "project-monai/monai": Repository(in_gym=True),
    "pydantic/pydantic": Repository(
        "pytest -rA --tb=short -vv -o console_output_style=classic --no-header", "parse_log_pytest_v2", in_gym=True
    ),
    "python/mypy": _Mypy("pytest -rA -k", in_gym=True, older={r"0\..*|1\.[0-6]": f"{_SERIAL} -k"}),
}
