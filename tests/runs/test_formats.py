"""Run folders as each released format wrote them. Add one for a new format, and never change an old one."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import longrein
from longrein.runs.export import export
from longrein.runs.folder import FORMAT, RunFolder


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_run_opens_and_resumes(tmp_path, version):
    run = shutil.copytree(Path(__file__).with_name(f"format-{version}"), tmp_path / "run")
    stored = list(export(run))
    assert [(episode["split"], episode["step"]) for episode in stored] == [
        *[("val", 0)] * 4,
        *[("train", 1)] * 16,
        *[("train", 2)] * 16,
        *[("val", 2)] * 4,
    ]
    for ids, chat in zip(stored, export(run, messages=True), strict=True):
        asked, reply = chat["calls"][0]["messages"]
        assert (asked["content"], reply["content"].count("a") / 8) == (ids["task"], ids["reward"])
        assert ids["calls"][0]["reply_ids"].count(3) / 8 == ids["reward"]  # 3 is the id of `a`

    result = longrein.train(run / "config.yaml", ["learner.steps=3"])
    assert [entry["step"] for entry in result["val"]] == [0, 2, 3]
    assert list(export(run))[: len(stored)] == stored
    optimizer = load_file(RunFolder(run).checkpoints.latest().optimizer)
    assert {float(count) for name, count in optimizer.items() if name.startswith("step/")} == {3}
