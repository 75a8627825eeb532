"""The C kernels against torch in fp64, with the vectors of both AVX2 and AVX-512."""

import os
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch

from longrein.models import kernels
from longrein.models.blocks import Span
from longrein.models.device import describe
from longrein.models.kernels.flash import Flash, _segments
from longrein.models.kernels.linear import Linear
from longrein.system.compiler import compiled

FOLDER = Path(kernels.__file__).parent
needs_gcc = pytest.mark.skipif(
    not kernels.has_avx2() or not (shutil.which("cc") or "CI" in os.environ),
    reason="the kernels need a compiler and an x86 CPU with AVX2",
)


@pytest.fixture(scope="module", params=[pytest.param(lanes, marks=needs_gcc) for lanes in (8, 16)])
def built(request):
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", f"cc -DLANES={request.param}")
        library = compiled(FOLDER)
        assert library.tile_size() == 3 * request.param
        patch.setattr(kernels, "_built", lambda: library)
        torch.set_num_threads(2)
        yield
    torch.set_num_threads(threads)


def random_spans(rng, most_new):
    """Branches of a tree in any order, whose slots are consecutive or scattered. Also gives the number of slots."""
    paths, used = [np.arange(0)], 0
    for _ in range(rng.integers(1, 9)):
        parent, length = paths[rng.integers(len(paths))], int(rng.integers(1, 150))
        own = used + (np.arange(length) if rng.integers(2) else rng.permutation(length))
        paths.append(np.concatenate([parent[: rng.integers(len(parent) // 2, len(parent) + 1)], own]))
        used += length
    return [Span(path, int(rng.integers(1, min(most_new, len(path)) + 1))) for path in paths[1:]], used


def plain_attention(spans, queries, keys, values, scale, window):
    outputs = []
    for span, own in zip(spans, queries.split([span.new for span in spans], 1), strict=True):
        distances = torch.from_numpy(span.positions[:, None] - np.arange(len(span.path)))
        mask = (distances >= 0) & (distances < (window or len(span.path)))
        inputs = own, keys[:, span.path], values[:, span.path]
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*inputs, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)


@pytest.mark.parametrize("seed", range(40))
def test_attention_and_its_gradient_on_random_trees(built, seed):
    rng, _ = np.random.default_rng(seed), torch.manual_seed(seed)
    spans, stored = random_spans(rng, rng.choice([1, 100]))
    key_heads, group, size = (int(rng.choice(each)) for each in ([1, 2, 3], [1, 3, 8], [6, 16, 40, 64, 80, 128]))
    window, dtype = [None, None, 1, 70][seed % 4], torch.bfloat16 if seed % 3 == 0 else torch.float32
    queries, at_output = torch.randn(2, sum(span.new for span in spans), key_heads * group, size).to(dtype)
    inputs = [queries.transpose(0, 1), *torch.randn(2, key_heads, stored, size).to(dtype)]
    leaves = [part.double().requires_grad_() for part in inputs]
    expected = plain_attention(spans, *leaves, 0.3, window)
    expected.backward(at_output.double())

    flash = Flash([span.path for span in spans], [span.new for span in spans])
    results = flash.forward(inputs, 0.3, window)
    at_queries, at_stored = flash.backward(inputs, 0.3, window, results, at_output)
    for found, wanted in zip([results[0], at_queries, *at_stored], [expected, *(x.grad for x in leaves)], strict=True):
        torch.testing.assert_close(found.double(), wanted, atol=1e-4, rtol=1e-5)


def test_huge_scores_do_not_overflow_and_slots_off_the_paths_do_not_count(built):
    torch.manual_seed(0)
    spans, (queries, keys, values) = [Span(np.arange(3, 90), 87)], torch.randn(3, 2, 100, 16)
    keys[:, 90:] = values[:, 90:] = keys[:, :3] = values[:, :3] = torch.nan
    inputs = [queries[:, :87], keys, values]
    expected = plain_attention(spans, *(part.double() for part in inputs), 30, None)
    assert (Flash([spans[0].path], [87]).forward(inputs, 30, None)[0] - expected).abs().max() < 1e-3


@pytest.mark.parametrize("seed", range(10))
def test_what_neighbouring_paths_share_is_one_segment(seed):
    paths = sorted((span.path for span in random_spans(np.random.default_rng(seed), 1)[0]), key=np.ndarray.tobytes)
    segments = list(_segments(paths))
    assert all(not set(one[3]) & set(other[3]) for one, other in combinations(segments, 2))
    for number, path in enumerate(paths):
        own = sorted((depth, slots.tolist()) for first, stop, depth, slots in segments if first <= number < stop)
        assert [slot for _, slots in own for slot in slots] == path.tolist()


@pytest.mark.parametrize("rows", [0, 1, 3, 15, 200])
@pytest.mark.parametrize(("outputs", "depth"), [(1, 5), (48, 768), (101, 1600)])
def test_a_linear_layer_of_any_shape(built, rows, outputs, depth):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(depth, outputs).requires_grad_(False), torch.randn(depth, rows, 1).permute(2, 1, 0)
    torch.testing.assert_close(Linear(layer.weight, layer.bias)(inputs), layer(inputs), atol=1e-5, rtol=0)


@needs_gcc
def test_a_library_is_compiled_once_and_again_when_a_source_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGREIN_CACHE", str(tmp_path / "cache"))
    (tmp_path / "answer.c").write_text('#include "answer.h"\nint answer(void) { return ANSWER; }')
    for answer in (1, 2, 1):
        (tmp_path / "answer.h").write_text(f"#define ANSWER {answer}")
        assert compiled(tmp_path).answer() == answer
    assert len(list(tmp_path.glob("cache/compiled/*.so"))) == 2


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "cc -mno-avx2"])
def test_without_a_compiler_that_can_build_them_there_are_no_kernels_and_doctor_says_so(compiler, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(kernels, "_built", lambda: compiled(FOLDER))
    assert describe("cpu", "fp32").endswith("and no compiled kernels")
