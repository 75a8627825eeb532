"""The job of `longrein init vision`, and the same job with blank screenshots, in which there is nothing to read."""

import json
import os
import time
from contextlib import asynccontextmanager
from pathlib import Path

from PIL import Image

import longrein
from benchmarks.learning import run
from benchmarks.learning.curves import interval
from longrein.cli.templates.vision.browser import MiniWob

_JOB = Path(longrein.__file__).with_name("cli") / "templates/vision/longrein.yaml"


class Blank(MiniWob):
    @asynccontextmanager
    async def open(self, task, runtime):
        async with super().open(task, runtime) as visit:
            screenshot, question = visit.opening
            visit.opening = [Image.new("RGB", screenshot.size, "white"), question]
            yield visit


def on_screenshots(folder, seeds):
    """Each run takes one core. Its times are those of the whole command, with its validations."""
    report = {"vision": {}}
    for name, changes in (("vision", []), ("vision_blank", [f"env.kind={__name__}:Blank"])):
        runs = [_timed(folder / f"{name}-{seed}.json", *changes, f"seed={seed}") for seed in range(seeds)]
        report["vision"][name] = runs
        gain, margin = interval([each["curve"][-1]["reward"] - each["curve"][0]["reward"] for each in runs])
        report |= {f"{name}_gain": gain, f"{name}_gain_interval": [gain - margin, gain + margin]}
    return report


def _timed(result, *changes):
    if not result.exists():
        started, spent = time.monotonic(), _cpu_seconds()
        curve = run.curve(result.with_suffix(".curve"), "longrein", _JOB, *changes, threads=1)
        times = {"seconds": time.monotonic() - started, "cpu_seconds": _cpu_seconds() - spent}
        result.write_text(json.dumps({"curve": curve, **times}))
    return json.loads(result.read_text())


def _cpu_seconds():
    return os.times().children_user + os.times().children_system
