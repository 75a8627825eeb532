import shlex
import sys

import pytest

from longrein.core.errors import InputError
from longrein.system.extras import install_command, require_extra


def test_the_command_names_this_interpreter_and_the_extras_own_packages():
    assert shlex.split(install_command("swe")) == [
        sys.executable,
        "-m",
        "pip",
        "install",
        "datasets>=3",
        "swebench<6,>=5.0.2",
    ]


def test_a_missing_package_is_named_with_its_key_and_the_command():
    with pytest.raises(InputError, match=r"learner\.lora: this needs the package absent\. .* install 'peft>="):
        require_extra("lora", "absent", "learner.lora")
