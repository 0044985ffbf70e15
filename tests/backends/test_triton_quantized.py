"""Triton's kernels for quantized weights beside their references: on a GPU, or else in the interpreter."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from backends.test_torch_code import split_of
from inference.tiny_models import assert_same, eager, text
from triton_offline import compile_only, mend_interpreter, pass_in_the_interpreter
from weights.random_blocks import random_blocks, references_on_the_cpu, with_random_blocks  # noqa: F401

import potluck
from potluck.backends import blocks as shared
from potluck.backends.torch import eager_quantized
from potluck.backends.torch.codegen import compile_split, written_in_place
from potluck.backends.torch.cuda_quantized import scratch_bytes
from potluck.backends.torch.fusion import fuse
from potluck.backends.torch.memory import is_view
from potluck.weights import quantized
from potluck.weights.backward import QUANTIZED_EXPERT_LINEAR_BACKWARD, QUANTIZED_LINEAR_BACKWARD
from potluck.weights.formats import FORMATS
from potluck.weights.operations import DEQUANTIZE, QUANTIZED_EXPERT_LINEAR, QUANTIZED_LINEAR

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETING else "cuda"
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (not INTERPRETING)
WIDTH = 768 if INTERPRETING else 4352  # An odd number of large blocks, and a last step that is short.
runs_kernels = pytest.mark.slow if INTERPRETING else pytest.mark.gpu


@pytest.fixture(autouse=True)
def seeded_and_interpretable(monkeypatch):
    torch.manual_seed(0)
    if INTERPRETING:

        def mm(a, b, out_dtype=None, usual=torch.mm, **options):
            """torch has `out_dtype` only on CUDA."""
            return usual(a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype), **options)

        mend_interpreter(monkeypatch)
        monkeypatch.setattr(torch, "mm", mm)


def check(function, *tensors, kernels=1, tolerance=1e-5, device=DEVICE):
    """Errors are measured against the largest value of each row."""
    expected = function(*(x.float() if x.is_floating_point() else x for x in tensors))
    fused = fuse(split_of(function, *tensors))
    ops = [op for op in fused.ops if not is_view(op)]
    assert len(ops) == kernels and all(op.target.__module__.endswith("cuda_quantized") for op in ops)
    into = {v: torch.empty(v.shape, dtype=v.dtype, device=device) for v in written_in_place(fused)}
    found = compile_split(fused, torch.device(device), into)(*(x.to(device) for x in tensors))
    for ours, exact in zip(found, expected, strict=True):
        relative = tolerance and max(tolerance, 2 * torch.finfo(ours.dtype).eps)
        assert ((ours.cpu().float() - exact).abs() <= relative * exact.abs().amax(-1, keepdim=True)).all()


def linear(name, exact=True):
    return lambda x, blocks, bias=None: QUANTIZED_LINEAR(x, blocks, bias, name, exact)


def feed_forward(x, scale, gate, up, bias, down):
    h = F.rms_norm(x, scale.shape, scale, 1e-5)
    return (x + linear("Q5_0")(F.silu(linear("Q4_K")(h, gate)) * linear("Q8_0")(h, up, bias), down),)


def feed_forward_operands(rows, dtype):
    x, scale, bias = (torch.randn(shape).to(dtype) for shape in [(1, rows, 256), (256,), (32,)])
    gate, up, down = (
        random_blocks(*each) for each in [("Q4_K", 32, 256), ("Q8_0", 32, 256), ("Q5_0", 256, 32)]
    )
    return x, scale, gate, up, bias, down


@runs_kernels
@pytest.mark.parametrize("name", FORMATS)
def test_kernels_unpack_every_format_to_the_bit_and_multiply_a_row(name):
    blocks = random_blocks(name, 7, WIDTH)
    check(lambda blocks: (DEQUANTIZE(blocks, name, torch.float32),), blocks, tolerance=0)
    check(lambda *all: (linear(name)(*all),), torch.randn(1, WIDTH), blocks)


@runs_kernels
@pytest.mark.parametrize(("rows", "dtype"), list(zip([1, 3, 16], DTYPES, strict=False)), ids=str)
def test_kernels_take_the_norm_the_gate_and_the_residual(rows, dtype, monkeypatch):
    if INTERPRETING:  # Its time goes by the number of blocks.
        monkeypatch.setattr("potluck.backends.torch.triton.quantized._OUTPUTS", 64)
    check(feed_forward, *feed_forward_operands(rows, dtype), kernels=2)


@runs_kernels
def test_kernels_take_siblings_of_several_formats_in_one_launch():
    names = {"Q4_K": 5, "Q2_K": 9, "Q6_K": 3}
    weights = [random_blocks(name, count, 4352) for name, count in names.items()]

    def siblings(x, *weights):
        return tuple(linear(name)(x, blocks) for name, blocks in zip(names, weights, strict=True))

    check(siblings, torch.randn(2, 4352), *weights)


@runs_kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("biased", [True, False])
def test_kernels_multiply_many_rows_in_pieces_and_keep_their_range(dtype, exact, biased, monkeypatch):
    monkeypatch.setattr(shared, "SCRATCH_BYTES", 96 * 4 * 7)
    monkeypatch.setattr("potluck.backends.torch.triton.quantized_tiles.MOST_ROWS", 0)
    sizes = torch.logspace(-20, 20, 20)[:, None] if dtype == torch.float32 else 1
    tensors = (
        (torch.randn(1, 20, 96) * sizes).to(dtype),
        random_blocks("Q4_0", 40, 96),
        torch.randn(40).to(dtype),
    )
    tolerance = 1e-5 if exact else 2e-3
    check(lambda *all: (linear("Q4_0", exact)(*all),), *tensors[: 2 + biased], tolerance=tolerance)


@runs_kernels
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0"] if INTERPRETING else FORMATS)
def test_kernels_multiply_tens_of_rows_a_tile_at_a_time(name):
    """Of each dtype and height of tile in turn. The last tiles overhang, as does the last step of a sum."""
    turn = list(FORMATS).index(name)
    rows, dtype = [5, 70, 19][turn % 3], DTYPES[turn // 3 % len(DTYPES)]
    sizes = torch.logspace(-9, 9, rows)[:, None] if dtype == torch.float32 else 1
    width = WIDTH + FORMATS[name].size % 256
    x, bias = (torch.randn(rows, width) * sizes).to(dtype), torch.randn(70).to(dtype)
    tensors = x, random_blocks(name, 70, width), bias
    check(lambda *all: (linear(name, False)(*all),), *tensors[: 2 + turn % 2], tolerance=2e-3)


@runs_kernels
def test_kernels_keep_a_few_rows_in_fp32_on_a_card_without_matrix_units(monkeypatch):
    monkeypatch.setattr("potluck.backends.torch.triton.quantized._has_matrix_units", lambda _: False)
    tensors = torch.randn(1, 6, 96), random_blocks("Q4_0", 5, 96), torch.randn(5)
    check(lambda *all: (linear("Q4_0", False)(*all),), *tensors)


@runs_kernels
@pytest.mark.parametrize("scratch", [96 * 4 * 7, 1 << 20])
@pytest.mark.parametrize("dtype", DTYPES[::2], ids=str)
def test_kernels_serve_both_passes_of_training(dtype, scratch, monkeypatch):
    monkeypatch.setattr(shared, "SCRATCH_BYTES", scratch)
    x, grad, bias = (torch.randn(shape).to(dtype) for shape in [(20, 96), (20, 40), 40])
    blocks = random_blocks("Q4_0", 40, 96)
    check(lambda *all: (linear("Q4_0")(*all),), x, blocks, bias)
    check(lambda *all: (QUANTIZED_LINEAR_BACKWARD(*all, "Q4_0"),), grad, blocks)


@runs_kernels
@pytest.mark.parametrize(("rows", "exact"), [(4, True), (30, True), (30, False)])
def test_kernels_pick_each_rows_expert(rows, exact, monkeypatch):
    monkeypatch.setattr(shared, "SCRATCH_BYTES", 3 * 96 * 4 * 3)
    tensors = torch.randn(rows, 96), random_blocks("MXFP4", 3, 7, 96), torch.randint(-4, 5, (rows,))
    check(
        lambda *all: (QUANTIZED_EXPERT_LINEAR(*all, "MXFP4", exact),),
        *tensors,
        tolerance=1e-5 if exact else 2e-3,
    )


@runs_kernels
@pytest.mark.parametrize(("rows", "scratch"), [(4, 1 << 20), (30, 3 * 7 * 64 * 4)])
@pytest.mark.parametrize("dtype", DTYPES[::2], ids=str)
def test_kernels_give_the_gradient_of_each_rows_expert(rows, scratch, dtype, monkeypatch):
    monkeypatch.setattr(shared, "SCRATCH_BYTES", scratch)
    grad, blocks = torch.randn(rows, 7).to(dtype), random_blocks("MXFP4", 3, 7, 96)
    experts = torch.randint(-4, 5, (rows,))
    check(lambda *all: (QUANTIZED_EXPERT_LINEAR_BACKWARD(*all, "MXFP4"),), grad, blocks, experts)


@runs_kernels
@pytest.mark.parametrize(("rows", "halves"), [(3, False), (20, False), (20, True)])
def test_kernels_serve_an_eager_model_and_its_gradients(rows, halves, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 64), torch.nn.Linear(64, 32))
    models = [each.to(DEVICE) for each in with_random_blocks(model, ["Q4_0", "Q8_0"])]
    if INTERPRETING:  # Its tensors are on the CPU, so torch's dispatch would not choose these kernels.
        monkeypatch.setattr(eager_quantized, "_has_triton", lambda _: True)
        for name in ("DEQUANTIZE", "QUANTIZED_LINEAR", "QUANTIZED_LINEAR_BACKWARD"):
            monkeypatch.setattr(quantized, name, partial(eager_quantized.run, getattr(quantized, name)))
    monkeypatch.setattr(type(FORMATS["Q4_0"]), "decode", lambda *_: pytest.fail("A reference ran."))
    ids, results = torch.randint(9, (1, rows), device=DEVICE), []
    for embedding, linear in models:
        x = embedding(ids).requires_grad_()
        with torch.autocast(DEVICE, DTYPES[-1], enabled=halves):
            y = linear(x)
        results.append([x, y, *torch.autograd.grad(y.square().sum(), x)])
    for ours, exact in zip(*results, strict=True):
        tolerance = 2 * torch.finfo(DTYPES[-1]).eps if halves else 1e-5
        assert ours.dtype == exact.dtype and (ours - exact).abs().max() <= tolerance * exact.abs().max()


@pytest.mark.slow
def test_whatever_gives_quantized_weights_gives_cuda_its_kernels():
    check = "torch._C._dispatch_has_kernel_for_dispatch_key('potluck::quantized_linear_backward', 'CUDA')"
    program = (
        f"import sys, torch; from potluck import quantize; assert {check} and 'triton' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_all_of_them_in_the_interpreter():
    pass_in_the_interpreter(__file__, "test_kernels")


@pytest.mark.slow
def test_they_compile_for_a_card_with_wide_loads_and_once_for_all_lengths(monkeypatch):
    from potluck.backends.torch.triton import quantized as triton_quantized

    built = compile_only(monkeypatch, ("cuda", 90, 32))
    for rows in (2, 3, 16):
        triton_quantized.matvec(
            torch.ones(rows, 4096), None, [(random_blocks("Q4_K", 8, 4096), None, "Q4_K")], False, None
        )
    for rows in (1, 3, 16):
        triton_quantized.dequantize(random_blocks("IQ4_NL", rows, 32), "IQ4_NL", torch.float16)
    assert len(set(built)) == 2
    assert "ld.global.b8" not in built[0].asm["ptx"] and "ld.global.b32" not in built[0].asm["ptx"]


def test_the_plan_counts_the_scratch_of_many_rows_and_it_is_bounded():
    def scratch(rows):
        x, blocks = (
            torch.empty(rows, 4096, device="meta"),
            torch.empty(128256, 2304, dtype=torch.uint8, device="meta"),
        )
        return sum(
            map(scratch_bytes, fuse(split_of(lambda *all: (linear("Q4_K", False)(*all),), x, blocks)).ops)
        )

    assert scratch(4) == 0
    assert 100 << 20 < scratch(17) < 130 << 20


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:A split on")
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_programs_run_as_cuda_graphs_and_give_the_unpacked_models_results(kind):
    from weights.test_quantized import small

    model, dense = small(kind)
    with potluck.schedule(model, "cuda:0") as program:
        assert not program.plan(**text()).fallbacks
        for _ in range(3):
            assert_same(program(**text()).logits.cpu(), eager(dense, **text()).logits)
        options = {**text(), "max_new_tokens": 6, "pad_token_id": 0}
        assert program.generate(**options).tolist() == dense.generate(**options).tolist()
