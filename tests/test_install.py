"""longrein outside its checkout. The new environment borrows the dependencies of this one."""

import json
import os
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
ALONE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*argv, **options):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit."""
    folder = tmp_path_factory.mktemp("repository")
    git = [
        "git",
        f"--git-dir={folder}/.git",
        f"--work-tree={ROOT}",
        "-c",
        "user.name=test",
        "-c",
        "user.email=t@localhost",
    ]
    run("git", "init", "--quiet", folder)
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--quiet", "--message=All")
    run("git", "checkout", "--quiet", ".", cwd=folder)
    return folder


def installed(folder, source):
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    [packages] = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    run(folder / "venv/bin/python", *PIP, "install", *ALONE, "--ignore-installed", "--no-compile", source)
    assert run(folder / "venv/bin/python", "-c", "import longrein; print(longrein.__file__)", cwd=folder).startswith(
        str(folder)
    )
    return folder / "venv/bin/longrein"


@pytest.mark.product
def test_the_wheel_has_every_file_and_trains_the_starter(repository, tmp_path):
    run(sys.executable, *PIP, "wheel", *ALONE, "--wheel-dir", tmp_path, repository)
    [wheel] = tmp_path.glob("*.whl")
    files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert files == set(run("git", "ls-files", cwd=repository / "src").splitlines())
    brief = ["learner.steps=1", "env.limit=2", "rollout.tasks_per_step=1", "--json"]
    assert json.loads(run(installed(tmp_path, wheel), "train", *brief, cwd=tmp_path))["steps"] == 1
    assert (tmp_path / "runs/starter/reward.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.product
def test_installed_from_a_git_url_it_plays_the_starter_and_completes_commands_and_keys(repository, tmp_path):
    def completed(*words):
        variables = {
            "_LONGREIN_COMPLETE": "complete_bash",
            "COMP_WORDS": " ".join(words),
            "COMP_CWORD": str(len(words) - 1),
        }
        return run(command, env={**os.environ, **variables}, cwd=tmp_path).split()

    command = installed(tmp_path, f"git+{repository.as_uri()}")
    assert "are sound" in run(command, "check", "env.limit=2", cwd=tmp_path)
    assert completed("longrein", "co") == ["compare", "convert"]
    assert completed("longrein", "train", "learner.lo")[:2] == ["learner.lora.alpha=", "learner.lora.rank="]
    assert "  longrein train job.yaml learner.steps=50" in run(command, "train", "--help")
