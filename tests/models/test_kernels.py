"""The C kernels against torch in fp64, with the vectors of both AVX2 and AVX-512. Any CPU can emulate bf16's pairs."""

import itertools
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from longrein.engines.embedded import Embedded
from longrein.engines.embedded.compiled_layer import CompiledLayer
from longrein.models import kernels
from longrein.models.architecture import decoder_layers
from longrein.models.attention import AttentionScoring, fused
from longrein.models.attention.blocks import Span
from longrein.models.device import describe
from longrein.models.kernels import compiled
from longrein.models.kernels.linear import Linear, add_gradient
from longrein.models.kernels.norm import RmsNorm
from tests.attention import assert_exact_on_a_random_tree, exact_attention
from tests.sampling import crowd, gap_of_plain_bf16, gaps
from tests.tiny import reference_model

FOLDER = Path(kernels.__file__).parent
needs_gcc = pytest.mark.skipif(
    not kernels.has_avx2() or not (shutil.which("cc") or "CI" in os.environ),
    reason="the kernels need a compiler and an x86 CPU with AVX2",
)


@pytest.fixture(scope="module", params=[pytest.param(lanes, marks=needs_gcc) for lanes in (8, 16)])
def built(request):
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", f"cc -DLANES={request.param} -DPAIRS=1")
        library = compiled(FOLDER)
        assert library.tile_size() == 3 * request.param
        patch.setattr(kernels, "_built", lambda: library)
        torch.set_num_threads(2)
        yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("seed", range(12))
def test_attention_and_its_gradient_on_random_trees(built, seed, monkeypatch):
    monkeypatch.setattr("longrein.models.attention.trusted_kernel", lambda *_: fused.compiled)
    assert_exact_on_a_random_tree(seed, [6, 16, 40, 64, 80, 128])


@pytest.mark.parametrize("heads", [(2, 1, 16), (2, 2, 6), (9, 3, 64), (8, 1, 80)])
def test_attention_passes_its_trial_in_bf16(built, heads):
    assert fused._largest_error(fused.compiled, torch.device("cpu"), torch.bfloat16, heads) < 0.01


@needs_gcc
def test_without_pairs_attention_rounds_nothing_in_bf16(monkeypatch):
    monkeypatch.setenv("CC", "cc -DPAIRS=0")
    library = compiled(FOLDER)
    monkeypatch.setattr(kernels, "_built", lambda: library)
    assert fused._largest_error(fused.compiled, torch.device("cpu"), torch.bfloat16, (2, 2, 6)) < 1e-4


def test_huge_scores_do_not_overflow_and_slots_off_the_paths_do_not_count(built):
    torch.manual_seed(0)
    spans, (queries, keys, values) = [Span(np.arange(3, 90), 87)], torch.randn(3, 2, 100, 16)
    keys[:, 90:] = values[:, 90:] = keys[:, :3] = values[:, :3] = torch.nan
    inputs = [queries[:, :87], keys, values]
    expected = exact_attention(spans, *(part.double() for part in inputs), AttentionScoring(30, None, None, None))
    assert (fused.compiled(spans, None, torch.device("cpu")).forward(inputs, 30)[0] - expected).abs().max() < 1e-3


@pytest.mark.parametrize("rows", [0, 1, 3, 15, 200])
@pytest.mark.parametrize(("outputs", "depth"), [(2, 5), (48, 768), (202, 1600)])
@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 0), (torch.bfloat16, 2**-8)])
def test_a_linear_layer_of_any_shape_is_rounded_only_once(built, rows, outputs, depth, dtype, share):
    torch.manual_seed(0)
    layer = torch.nn.Linear(depth, outputs, dtype=dtype).requires_grad_(False)
    inputs = torch.randn(depth, rows, 1, dtype=dtype).permute(2, 1, 0)
    found = [Linear(layer.weight, layer.bias, is_gated=is_gated)(inputs) for is_gated in (False, True)]
    gate, up = (plain := layer.double()(inputs.double())).chunk(2, -1)
    expected = [plain, torch.nn.functional.silu(gate) * up]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=share, check_dtype=False)


@pytest.mark.parametrize("shape", [(1, 1, 3), (97, 50, 5), (1700, 7, 49)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weights_gradient_is_added_in_fp32(built, shape, dtype):
    torch.manual_seed(0)
    (rows, outputs, depth), gradient = shape, torch.ones(shape[1:])
    at_outputs, inputs = torch.randn(rows, outputs).to(dtype), torch.randn(depth, rows).to(dtype).T
    add_gradient(gradient, at_outputs, inputs)
    torch.testing.assert_close(gradient, (1 + at_outputs.double().T @ inputs.double()).float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("reads", "writes"), itertools.product([torch.float32, torch.bfloat16], repeat=2))
def test_a_norm_and_its_gradient_are_rounded_only_once(built, reads, writes):
    torch.manual_seed(0)
    weight, inputs, at_outputs = torch.randn(70), torch.randn(3, 301, 70).to(reads), torch.randn(3, 301, 70).to(writes)
    leaves = [part.double().requires_grad_() for part in (inputs, weight)]
    (expected := torch.nn.functional.rms_norm(leaves[0], [70], leaves[1], 0.1)).backward(at_outputs.double())
    norm = RmsNorm(weight, 0.1, reads, writes)
    found = [norm(inputs), *norm.backward(inputs, at_outputs)]
    for own, wanted in zip(found, [expected, *(leaf.grad for leaf in leaves)], strict=True):
        torch.testing.assert_close(own.double(), wanted, atol=1e-4, rtol=2**-8 * (own.dtype == torch.bfloat16))


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
async def test_a_compiled_layer_is_as_exact_as_the_stock_one(built, tiny, name, precision):
    model = replace(tiny(name), precision=precision)
    async with Embedded().open(model) as engine:
        assert all(isinstance(layer.forward, CompiledLayer) for layer in decoder_layers(engine._network.module))
        calls = await crowd(engine, preamble=300, turns=2)
    found = np.concatenate([gaps(reference_model(model), *call) for call in calls])
    assert found.max() < 1e-4 if precision == "fp32" else found.mean() <= 2 * gap_of_plain_bf16(model, calls)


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
