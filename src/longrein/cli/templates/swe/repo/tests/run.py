"""Runs the tests, and reports them as `pytest -rA` does. It needs no package."""

import runpy
import sys
import traceback
from pathlib import Path

sys.path.insert(0, ".")
failed = False
for file in sorted(Path("tests").glob("test_*.py")):
    for name, test in runpy.run_path(str(file)).items():
        if name.startswith("test_"):
            try:
                test()
                print(f"PASSED {file}::{name}")
            except Exception:
                traceback.print_exc()
                print(f"FAILED {file}::{name}")
                failed = True
sys.exit(failed)
