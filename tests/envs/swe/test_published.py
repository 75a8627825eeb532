"""Real instances of SWE-bench and SWE-Gym, on the images that `.ci/containers` builds."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.cli.commands import exported, result_of
from tests.envs.swe.published import rows
from tests.harnesses import settings_of
from tests.shared import shared_data

pytestmark = pytest.mark.containers


@pytest.fixture(scope="session")
def roots():
    shared_data("swe")
    return Path(os.environ["LONGREIN_TEST_SWE"], "images")


@pytest.fixture(scope="session")
def sifs(roots):
    """Named as the published images are."""
    (folder := roots.with_name("sifs")).mkdir(exist_ok=True)
    for root in roots.iterdir():
        if not (sif := folder / f"sweb.eval.x86_64.{root.name.replace('__', '_s_')}.sif").exists():
            quick = ["--mksquashfs-args", "-comp lz4"]
            subprocess.run(["apptainer", "--silent", "build", *quick, sif, root], check=True)
    return folder


def job(roots, kind, image):
    only = ",".join(root.name for root in roots.iterdir())
    env = ["env.kind=swe", f"env.val={shared_data('swe/instances.jsonl')}", "env.train=null", f"env.only=[{only}]"]
    return [*env, f"env.image={image}", f"sandbox.kind={kind}", "sandbox.test_network=none"]


def resolved_says_swebench(row, log, folder):
    from swebench.harness.grading import get_eval_report
    from swebench.harness.utils import make_test_spec

    parser = {"sympy/sympy": "parse_log_sympy", "sphinx-doc/sphinx": "parse_log_sphinx"}.get(row["repo"])
    own = {"image": "", "eval_script": "", "eval_type": "pass_and_fail", "log_parser": parser or "parse_log_pytest"}
    (folder / "log").write_text(log)
    prediction = {"instance_id": row["instance_id"], "model_patch": ""}
    report = get_eval_report(make_test_spec(row | own), prediction, str(folder / "log"), True)[row["instance_id"]]
    assert report["tests_status"]
    return report["resolved"]


@pytest.mark.parametrize("kind", ["bubblewrap", "apptainer"])
def test_they_are_sound_and_swebench_agrees_on_every_log(kind, roots, request, tmp_path):
    image = request.getfixturevalue("sifs") if kind == "apptainer" else roots
    tasks = result_of(tmp_path, "check", *job(roots, kind, image))["tasks"]
    assert {task["id"]: task["status"] for task in tasks} == {root.name: "sound" for root in roots.iterdir()}
    for task in tasks:
        (row,) = (row for row in rows() if row["instance_id"] == task["id"])
        logs = Path(task["log"]).read_text().split("######## doing nothing")
        assert [resolved_says_swebench(row, log, tmp_path) for log in logs] == [True, False]


def test_opencode_resolves_one_inside_apptainer(roots, sifs, tmp_path):
    agent = [f"agent.kind={settings_of('opencode')['kind']}", "agent.max_calls=3", "agent.command_timeout=60"]
    once = ["engine.kind=reference", "validation.limit=1", "validation.group_size=1"]
    result = result_of(tmp_path, "eval", *job(roots, "apptainer", sifs), *agent, *once)
    (episode,) = exported(tmp_path, result["out"])
    (files,) = (row["patch"].count("diff --git") for row in rows() if row["instance_id"] == episode["task"])
    assert (episode["outcome"], episode["reward"], episode["patch"].count("diff --git")) == ("done", 1, files)
