"""A whole job from files as people save them."""

import pytest

import longrein
from longrein.config.schema import load_config
from tests.envs.folders import HOST_TABLE, harbor, passes_if


def on_windows(text, encoding="utf-8-sig"):
    return text.replace("\n", "\r\n").encode(encoding)


def test_a_job_saved_on_windows_in_a_folder_with_spaces_and_accents(tmp_path):
    files = {"task.toml": HOST_TABLE, "instruction.md": "Fais-le, s'il te plaît.\n"}
    files |= {"tests/test.sh": passes_if("[ -f done ]"), "solution/solve.sh": "#!/bin/bash\n\ntouch done\n"}
    folder = tmp_path / "mes tâches"
    harbor(folder / "la première", {name: on_windows(text) for name, text in files.items()})
    (folder / "Liste.CSV").write_bytes(on_windows("\nTask Name;Task Path\n\n007;la première\n\n", "utf-16"))
    config = "out: l'été\nenv:\n  val: Liste.CSV\n\nengine: {kind: reference}\nlearner: {lr: 1e-5}\n"
    (job := folder / "job.yaml").write_bytes(on_windows(config))

    [task] = longrein.evaluate(job)["tasks"]
    assert (task["task"], task["mean_reward"], load_config(job).learner.lr) == ("007", 1, 1e-5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("seed: 1\nout: é".encode("cp1252"), "line 2: not UTF-8"),
        (b"env:\n\tkind: swe", "line 2 has a tab"),
        ("model:\xa0a\nseed: 1".encode(), "line 1 has a no-break space"),
    ],
)
def test_what_cannot_be_read_for_sure_is_named(tmp_path, data, message):
    (tmp_path / "job.yaml").write_bytes(data)
    with pytest.raises(longrein.InputError, match=message):
        load_config(tmp_path / "job.yaml")
