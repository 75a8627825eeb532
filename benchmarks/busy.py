"""The steps of the `step` benchmark on a quiet machine, and the same steps beside one process that never rests."""

import subprocess
import sys

from benchmarks import step
from benchmarks.race import Contestant, race


def beside_a_busy_process(turns):
    """That process is in the contestant's group, so it is frozen during the other's turns."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            step.longrein(turns)
        finally:
            busy.kill()


def measure(repeats):
    case = "one GRPO step"
    contestants = [Contestant("beside a busy process", beside_a_busy_process), Contestant("quiet", step.longrein)]
    return race(contestants, {case: None}, repeats)[case]
