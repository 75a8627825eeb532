"""Reading rows, and finding their images and test commands."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from pydantic import ValidationError

from longrein.core.errors import Fault, InputError
from longrein.core.world import Broken
from longrein.envs.swe import Swe
from longrein.envs.swe.images import find_image
from longrein.envs.swe.instances import read_instances
from longrein.envs.swe.patches import changed_files
from longrein.envs.swe.repositories import REPOSITORIES
from tests.envs.swe.samples import ROW, listed
from tests.shared import shared_data

AS_TEXT = {**ROW, "FAIL_TO_PASS": json.dumps(ROW["FAIL_TO_PASS"]), "PASS_TO_PASS": repr(ROW["PASS_TO_PASS"])}


def load(source):
    return Swe(val=source).load("val")


@pytest.mark.parametrize(
    "row",
    [
        AS_TEXT,
        {"instance": ROW},
        {"responses_create_params": {"input": [], "metadata": {"instance_dict": json.dumps(AS_TEXT)}}},
    ],
)
def test_every_layout_gives_the_same_instance(row, tmp_path):
    assert load(listed(tmp_path, row)) == load(listed(tmp_path, ROW))


def test_json_parquet_and_a_dataset_give_the_same_instances(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    row = {key: value for key, value in ROW.items() if key != "repo_path"}
    (tmp_path / "rows.json").write_text(json.dumps([row], indent=2))
    (tmp_path / "set").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "set/test.parquet")
    for source in (tmp_path / "rows.json", tmp_path / "set/test.parquet", f"hf:{tmp_path}/set:test"):
        assert load(source) == load(listed(tmp_path, row))
    with pytest.raises(InputError, match=r"env\.val: hf:.*set:dev: cannot be loaded: .*dev"):
        load(f"hf:{tmp_path}/set:dev")


def test_nemo_gyms_own_rows_load():
    path = shared_data("swe/nemo-gym-layouts.jsonl")
    assert list(read_instances(str(path))) == load(path) * 3  # one instance, in three layouts
    assert load(path)[0].row.patch


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"test_patch": None}, "test_patch"),
        ({"test_command": None}, "the repository sample/words is not one of"),
        ({"FAIL_TO_PASS": "[unclosed"}, "FAIL_TO_PASS"),
        ({"base_commit": "--upload-pack=x"}, "base_commit"),
        ({"repo_path": "absent"}, "absent is no folder"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line_and_the_others_load(change, cause, tmp_path):
    good, bad = load(listed(tmp_path, ROW, {**ROW, "instance_id": "other", **change}))
    assert (good.id, type(bad), bad.id) == (ROW["instance_id"], Broken, "other")
    assert bad.cause.startswith(f"{tmp_path}/rows.jsonl, line 2: ")
    assert cause in bad.cause


def test_a_repeated_row_counts_once_and_two_rows_cannot_share_an_id(tmp_path):
    assert len(load(listed(tmp_path, ROW, ROW))) == 1
    with pytest.raises(InputError, match=r"line 1 and .*line 2"):
        load(listed(tmp_path, ROW, {**ROW, "patch": "other"}))


class NoRegistry:
    async def prepare(self, blueprint):
        if not blueprint.image.startswith("/"):
            raise Fault("not found")


async def image_of(folder, repo="django/django", id="django__Django-12", **settings):
    env = Swe(val=listed(folder, {**ROW, "repo": repo, "instance_id": id}), **settings)
    return (await find_image(env.load("val")[0], env.image, "/testbed", NoRegistry())).image


@pytest.mark.parametrize("name", ["django__Django-12", "django_1776_django-12", "django_s_django-12"])
async def test_an_image_is_found_by_each_spelling_in_a_template_or_a_folder(name, tmp_path):
    for stem in (name, f"{name}3"):
        (tmp_path / f"sweb.{stem}.sif").touch()
    for image in (["/absent/{instance_id}.sif", f"{tmp_path}/sweb.{{instance_id}}.sif"], tmp_path):
        assert await image_of(tmp_path, image=image) == f"{tmp_path}/sweb.{name}.sif"


async def test_a_missing_image_is_reported_with_the_names_tried(tmp_path):
    with pytest.raises(Fault, match=r"swebench/sweb\.eval\.x86_64\.django_1776_django-12:latest \(not found\)"):
        await image_of(tmp_path)
    with pytest.raises(Fault, match=r"xingyaoww/sweb\.eval\.x86_64\.project-monai_s_monai-1:latest"):
        await image_of(tmp_path, "Project-MONAI/MONAI", "Project-MONAI__MONAI-1")
    with pytest.raises(Fault, match=r"/absent/django__Django-12\.sif, .* lab/django_s_django-12 "):
        await image_of(tmp_path, image=["/absent/{instance_id}.sif", "docker://lab/{instance_id}"])
    with pytest.raises(ValidationError, match=r"\{id\} is not known"):
        Swe(image="{id}.sif")


def test_a_patch_names_its_new_moved_and_quoted_files():
    patch = (
        "diff --git a/new b/new\nnew file mode 100644\n"
        "diff --git a/old b/moved\nrename from old\nrename to moved\n"
        '--- "a/caf\\303\\251.py"\n+++ /dev/null\n--- a/a b.py\t\n+++ b/a b.py\t\n'
    )
    assert changed_files(patch) == ["new", "old", "moved", "café.py", "a b.py"]


def test_a_test_command_names_the_tests_as_its_runner_wants_them():
    patch = "+++ b/tests/auth/test_a.py\n+[case testOne]\n+[case testTwo]\n+++ b/tests/data.json\n+++ b/$(x).py\n"
    commands = {repo: REPOSITORIES[repo].test_command("3.0", patch) for repo in REPOSITORIES}
    assert commands["pallets/flask"] == "pytest -rA tests/auth/test_a.py '$(x).py'"
    assert commands["django/django"].endswith("--parallel 1 auth.test_a '$(x)'")
    assert commands["python/mypy"] == "pytest -rA -k 'testOne or testTwo'"


def test_swebench_has_the_parser_of_every_repository():
    from swebench.harness.log_parsers import PARSER_REGISTRY

    assert {repository.parser for repository in REPOSITORIES.values()} <= set(PARSER_REGISTRY)
