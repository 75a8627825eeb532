"""Root folders for published instances, built from PyPI's sdists as `environments.json` describes them.

python -m tests.envs.swe.published FOLDER [INSTANCE_ID ...]
"""

import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen

from tests.shared import DATA

PREFIX = "opt/miniconda3/envs/testbed"
PACKAGES = "bash,busybox,coreutils,dash,diffutils,findutils,git,grep,patch,sed"


def run(*argv, **options):
    subprocess.run(list(map(str, argv)), check=True, **options)


def rows():
    return [json.loads(line) for line in (DATA / "swe/instances.jsonl").read_text().splitlines()]


def environments():
    return json.loads((DATA / "swe/environments.json").read_text())


def base_root(folder, python):
    """A small Debian with git, and Python where the published images have it."""
    if not (root := folder / f"base-{python}").exists():
        shutil.rmtree(part := folder / "part", ignore_errors=True)
        run("mmdebstrap", "--quiet", "--variant=extract", f"--include={PACKAGES}", "bookworm", part)
        create = ["create", "--quiet", "--yes", "--always-copy", "--channel=conda-forge", f"python={python}", "pip"]
        run("micromamba", *create, "--prefix", part / PREFIX, "--relocate-prefix", f"/{PREFIX}")
        for unused in ("usr/share/doc", "usr/share/man", "usr/share/locale", "usr/share/perl", "dev"):
            shutil.rmtree(part / unused, ignore_errors=True)
        for name in ("root", "proc", "dev", "sys", "tmp", "var/tmp"):
            (part / name).mkdir(parents=True, exist_ok=True)
        (part / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\n")
        (part / "etc/group").write_text("root:x:0:\n")
        part.rename(root)
    return root


def unpack_sdist(name, target):
    project = name.rpartition("-")[0].lower()
    with urlopen(index := f"https://pypi.org/simple/{project}/") as page:
        link = re.search(rf'href="([^"]*{re.escape(name)}\.tar\.gz)', page.read().decode(), re.IGNORECASE)[1]
    with urlopen(urljoin(index, link)) as download, tarfile.open(fileobj=download, mode="r|gz") as archive:
        archive.extractall(target.parent, filter="data")
    (target.parent / name).rename(target)


def build(folder, row):
    if (root := folder / "images" / row["instance_id"]).exists():
        return
    settings = environments()[row["instance_id"]]
    base = base_root(folder, settings["python"])
    shutil.rmtree(part := folder / "part", ignore_errors=True)
    run("cp", "-al", base, part)
    unpack_sdist(settings["sdist"], testbed := part / "testbed")
    python = part / PREFIX / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--root-user-action=ignore"]
    run(*pip, "--no-deps", *settings["packages"])
    for script in (part / PREFIX / "bin").glob("py*test"):
        script.write_text(script.read_text().replace(str(part), ""))
    (part / PREFIX / f"lib/python{settings['python']}/site-packages/testbed.pth").write_text("/testbed\n")
    if settings["sdist_already_has_the_fix"]:
        for patch in (row["patch"], row["test_patch"]):
            run("patch", "--quiet", "--reverse", "--no-backup-if-mismatch", "-p1", input=patch.encode(), cwd=testbed)
    git = ["git", "-C", testbed, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", settings["sdist"]], ["gc", "-q"]):
        run(*git, *command)
    root.parent.mkdir(exist_ok=True)
    part.rename(root)


if __name__ == "__main__" and DATA.exists():
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for row in rows():
        if row["instance_id"] in sys.argv[2:] or not sys.argv[2:]:
            build(Path(sys.argv[1]).absolute(), row)
