"""A whole job with images: its warm start and its RL, its run folder, its exports, and a replay of it."""

import json
from pathlib import Path

import aiohttp
import pytest

from longrein.jobs.train.demonstrations import read_demonstrations
from longrein.runs.folder import RunFolder
from longrein.viewer.server import open_viewer
from tests.cli.commands import exported, longrein, metric, result_of
from tests.viewer.browser import browsing
from tests.vision import image

IMAGES = [image(seed) for seed in range(3)]
JOB = """
out: run
env: {kind: dataset, train: train.jsonl, val: val.jsonl, rewards: "rewards.py:length"}
rollout: {tasks_per_step: 2, group_size: 3, max_reply_tokens: 6, processor_args: {do_image_splitting: false}}
learner: {steps: 2, lr: 0.001, warm_start: {data: shown.jsonl, steps: 1}}
precision: fp32
"""


@pytest.fixture(scope="module")
def job(seeing, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    rows = [{"prompt": f"the [image {IMAGES[0].hash}]", "image": f"{n}.png"} for n in range(3)]
    for row, each in zip(rows, IMAGES, strict=True):
        (folder / row["image"]).write_bytes(each.data)
    for name, own in (("train", rows[:2]), ("val", rows[2:]), ("shown", [{**rows[0], "completion": "hello"}])):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, own)))
    (folder / "rewards.py").write_text("def length(completions, **_):\n    return [1 + len(c) for c in completions]")
    (folder / "job.yaml").write_text(f"model: {seeing('idefics3').folder}{JOB}")
    result_of(folder, "train", "job.yaml")
    return folder


def test_each_image_is_trained_on_and_stored_once_and_each_export_names_it(job):
    assert metric(job / "run", "gap")[2] < 1e-4
    assert {p.name: p.read_bytes() for p in (job / "run/images").iterdir()} == {f"{i.hash}.png": i.data for i in IMAGES}
    shown = {(e["split"], e["step"], *call["images"]) for e in exported(job, "run") for call in e["calls"]}
    assert {(1, 0), (2, 0), (2, 1)} == {
        (step, [each.hash for each in IMAGES].index(hash)) for split, step, hash in shown if split == "train"
    }
    part, text = exported(job, "run", "--messages")[0]["calls"][0]["messages"][0]["content"]
    assert (Path(part["path"]).read_bytes(), text["text"][:4]) == (IMAGES[2].data, "the ")

    from harbor.models.trajectories import Trajectory

    (job / "atif.jsonl").write_text(longrein(job, "export", "run", "--atif").stdout)
    Trajectory.model_validate_json((job / "atif.jsonl").read_text().splitlines()[0])
    for source, wanted in (("atif.jsonl", IMAGES), ("run", IMAGES[:2])):
        found = read_demonstrations([job / source], sees_images=True)
        assert {image for each in found for image in each.dialogues[0].request.images} == set(wanted)


def test_a_replayed_call_keeps_its_images(job):
    result = result_of(job, "eval", "job.yaml", "out=again", "engine={kind: replay, run: run}")
    with RunFolder(job / "run").reading() as old, RunFolder(Path(result["out"])).reading() as new:
        [before], [after] = (next(each).calls for each in (old.episodes("val", 2), new.episodes()))
    assert (result["departures"], after.images, after.images[0].image.data) == ([], before.images, IMAGES[2].data)


async def test_the_viewer_serves_a_runs_images_and_nothing_else_under_that_path(job):
    async with open_viewer([job / "run"], "127.0.0.1", 0) as url, aiohttp.ClientSession(url) as client:
        [turn] = (await (await client.get("/api/episode?id=1")).json())["turns"]
        assert turn["messages"][0]["image_hashes"] == [IMAGES[2].hash]
        answer = await client.get(f"/images/{IMAGES[2].hash}")
        assert (answer.content_type, await answer.read()) == ("image/png", IMAGES[2].data)
        for name in ("0" * 64, "..%2Fconfig.yaml", f"{IMAGES[2].hash}?run=other"):
            assert (await client.get(f"/images/{name}")).status == 404


@pytest.mark.product
def test_the_viewer_shows_the_image_in_the_conversation(job):
    with browsing(job, "run") as page:
        page.go("episode?id=1")
        widths = "return [...document.querySelectorAll('.message.user img')].map(image => image.naturalWidth)"
        page.wait(lambda: page.js(widths) == [24])
        assert page.texts(".message.user pre") == [f"the [image: {IMAGES[0].hash}]"]
        assert page.driver.get_log("browser") == []


@pytest.mark.product
def test_init_vision_is_solved_by_its_reference_in_chromium_and_trains_on_the_screenshots(seeing, tmp_path):
    assert longrein(tmp_path, "init", "vision").returncode == 0
    small = ["env.train=2", "env.val=2", "rollout={tasks_per_step: 2, group_size: 2}"]
    small += ["learner={steps: 1, warm_start: {steps: 1}}", f"model={seeing('idefics3').folder}"]
    result_of(tmp_path, "train", "longrein.yaml", *small)
    taught = [episode for episode in exported(tmp_path, "runs/vision") if episode["split"] == "train"]
    assert {(episode["reward"], episode["calls"][0]["trained"]) for episode in taught} == {(1, True)}
    assert len({hash for episode in taught for hash in episode["calls"][0]["images"]}) == 2
