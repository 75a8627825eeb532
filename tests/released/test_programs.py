import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import write_chat_model


@pytest.mark.parametrize("release", ["c8c52f1"])
@pytest.mark.integration
def test_a_program_that_was_written_against_a_release_still_runs(tmp_path, release):
    write_chat_model(tmp_path / "model")
    program = [sys.executable, Path(__file__).with_name(f"{release}.py"), tmp_path / "model"]
    done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [1, 2, "sound"]
