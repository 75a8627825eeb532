import json

import pytest

from longrein.core.errors import Fault
from longrein.core.sandbox import Dockerfile
from longrein.sandboxes.bubblewrap import Bubblewrap
from longrein.sandboxes.images.dockerfile import Rewritten
from longrein.sandboxes.images.recipe import Recipes


def lines(source, **args):
    rewritten = Rewritten(source, "Dockerfile", args)
    return rewritten.text([f"<{image}>" for image in rewritten.images]).splitlines()[1:]


def test_images_are_told_from_stages():
    source = """
        ARG TAG=3 REGISTRY
        ARG BASE=python:${TAG}-slim
        from --platform=$BUILDPLATFORM $BASE as Tools
        FROM tools
        FROM ${REGISTRY:-example.test}/a:1
        COPY --link --from=TOOLS a b
        COPY --from=0 a b
        COPY --chown=1 --from=example.test/uv:1 /uv /bin/
        RUN --mount=type=bind,from=busybox,target=/b grep --from=x
        FROM scratch
    """
    assert lines(source, TAG="4")[2:] == [
        "FROM <python:4-slim> AS tools",
        "FROM tools",
        "FROM <example.test/a:1>",
        "COPY --from=tools a b",
        "COPY --from=0 a b",
        "COPY --chown=1 --from=<example.test/uv:1> /uv /bin/",
        "RUN --mount=type=bind,from=<busybox>,target=/b grep --from=x",
        "FROM scratch",
    ]


def test_lines_are_joined_as_docker_joins_them():
    assert lines("FROM a\nRUN x \\  \n# note\n\n  y\\\nz\nRUN last \\")[1:] == ["RUN x   yz", "RUN last"]
    assert lines("# syntax=x\n# escape=`\nFROM a\nRUN x `\n y\\\nRUN z")[1:] == ["RUN x  y\\", "RUN z"]


def test_a_heredoc_is_text_and_not_instructions():
    body = 'FROM users\n# kept\n\n"é" \\\n'
    _, _, run, after = lines(f'FROM a\nSHELL ["bash", "-c"]\nRUN cat <<-"SQL" >f\n\t{body}\tSQL\nUSER x')
    assert json.loads(run.removeprefix("RUN")) == ["bash", "-c", f'cat <<-"SQL" >f\n{body}SQL\n']
    assert after == "USER x"


@pytest.mark.parametrize("command", ["echo '<<E'", 'echo "a <<E"', "cat <<<E", "echo $((1 << n))"])
def test_what_only_looks_like_a_heredoc_is_left_alone(command):
    assert lines(f"FROM a\nRUN {command}\nE") == ["FROM <a>", f"RUN {command}", "E "]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_it_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    source = "FROM a\nRUN <<E\necho é\nE\n"
    (tmp_path / "Dockerfile").write_text(source, encoding=encoding, newline=newline)
    recipe = Recipes(Bubblewrap(), tmp_path).of(Dockerfile(tmp_path / "Dockerfile", tmp_path))
    assert recipe.text == Rewritten(source, "Dockerfile", {}).text(["docker.io/a"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("# nothing\n", "Dockerfile: it has no FROM line"),
        ("\nFROM $UNSET\n", "Dockerfile:2: expected FROM IMAGE"),
        ("FROM a b\n", "Dockerfile:1: expected FROM IMAGE"),
        ("FROM a\nCOPY <<E\nE\n", "Dockerfile:2: COPY has no destination"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(source, message):
    with pytest.raises(Fault, match=message):
        lines(source)
