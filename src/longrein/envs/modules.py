"""The modules that a file in the working folder could stand in for, when tests are run with `python -m`."""

RUNNER = frozenset(["pytest", "_pytest", "pluggy", "iniconfig"])
LOADED_BY_RUNNER = frozenset(
    """
    argparse ast base64 bdb bisect bz2 calendar cmd code codeop collections contextlib copy csv dataclasses datetime
    decimal difflib dis email enum fnmatch functools gettext glob hashlib heapq html importlib inspect ipaddress json
    keyword linecache locale logging lzma numbers opcode operator pathlib pdb platform pprint quopri random re readline
    reprlib runpy selectors shlex shutil signal socket string struct subprocess tempfile textwrap threading token
    tokenize traceback types typing unittest urllib uuid warnings weakref xml zipfile
    """.split()  # noqa: SIM905
)
"""What pytest and unittest import from the standard library."""
