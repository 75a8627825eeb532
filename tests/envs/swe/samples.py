"""The instances that `init swe` writes, and variations of them."""

import json
from pathlib import Path

import longrein
from longrein.envs.swe import Swe

TEMPLATE = Path(longrein.__file__).with_name("cli") / "templates/swe"
ROW = {**json.loads((TEMPLATE / "train.jsonl").read_text().splitlines()[0]), "repo_path": str(TEMPLATE / "repo")}
FIX = """sed -i 's/split(" ")/split()/' words.py"""


def listed(folder, *rows):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sample(folder, row=None, **settings):
    return Swe(val=listed(folder, {**ROW, **(row or {})}), **{"image": "host", **settings})
