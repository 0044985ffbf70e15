"""The kernels that read quantized weights, beside their references."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from backends.vulkan.harness import compare, needs, rand, shaders
from backends.vulkan.test_limits import DEVICES, shared_bytes
from inference.tiny_models import assert_same, eager, text
from weights.random_blocks import random_blocks, references_on_the_cpu  # noqa: F401
from weights.test_quantized import small

import potluck
from potluck.backends import blocks as shared
from potluck.backends.allocate import allocate
from potluck.backends.interface import Split
from potluck.backends.vulkan.compiler import lowering
from potluck.ir.ops import Op, Value
from potluck.ir.sizes import Varying
from potluck.weights.backward import QUANTIZED_EXPERT_LINEAR_BACKWARD
from potluck.weights.formats import FORMATS
from potluck.weights.operations import DEQUANTIZE, QUANTIZED_EXPERT_LINEAR, QUANTIZED_LINEAR

AS_A_GPU = {"software": False, "few_registers": False}
NO_MATRIX_UNITS = {"cooperative": None, "cooperative_bf16": False}  # They would take 5 rows or more.
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def weight(name, *shape):
    """Its rows have three blocks, so that they start at every alignment that the format has."""
    torch.manual_seed(0)
    return random_blocks(name, *shape, 3 * FORMATS[name].size)


def rows_for(name, *shape, dtype=torch.float32):
    return rand(*shape, 3 * FORMATS[name].size, dtype=dtype)


def linear(name, exact=True):
    return lambda x, blocks, bias=None: QUANTIZED_LINEAR(x, blocks, bias, name, exact)


@pytest.mark.parametrize(
    "name", [n if n == "Q4_K" else pytest.param(n, marks=pytest.mark.slow) for n in FORMATS]
)
def test_every_format_unpacks_to_the_bit_and_multiplies_a_row(vulkan, name):
    blocks = weight(name, 13)
    compare(vulkan, lambda blocks: DEQUANTIZE(blocks, name, torch.float32), blocks, tolerance=0)
    lowered = compare(vulkan, linear(name), rows_for(name, 1), blocks, **AS_A_GPU)
    assert shaders(lowered) == ["quantized_matvec"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 2, 3, 13, 70, 300])
def test_every_format_at_a_models_width(vulkan, name, dtype, rows):
    torch.manual_seed(rows)
    blocks, x = random_blocks(name, 520, 4352), rand(rows, 4352, dtype=dtype)
    compare(vulkan, lambda blocks: DEQUANTIZE(blocks, name, dtype), blocks, tolerance=0)
    compare(vulkan, linear(name), x, blocks, tolerance=1e-4 if dtype == torch.float32 else 1.6e-2)
    compare(vulkan, linear(name, False), x, blocks, tolerance=1.6e-2 if dtype == torch.bfloat16 else 4e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rows", "dtype", "limits"),
    [
        ("Q6_K", 3, torch.float32, AS_A_GPU),
        ("Q5_0", 11, torch.float16, AS_A_GPU | NO_MATRIX_UNITS),
        ("Q2_K", 5, torch.bfloat16, NO_MATRIX_UNITS),
    ],
)
def test_few_rows_take_their_epilogue(vulkan, name, rows, dtype, limits):
    def layer(x, blocks, bias, residual):
        return F.silu(linear(name)(x, blocks, bias)) + residual

    inputs = rows_for(name, 1, rows, dtype=dtype), weight(name, 37), rand(37, dtype=dtype)
    lowered = compare(vulkan, layer, *inputs, rand(rows, 37, dtype=dtype), **limits)
    assert shaders(lowered) == ["quantized_matvec"]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 3])
def test_a_gate_and_what_it_scales_run_side_by_side(vulkan, rows):
    def gated(x, gate, up):
        return F.silu(linear("Q4_K")(x, gate)) * linear("Q6_K")(x, up)

    inputs = rows_for("Q4_K", rows), weight("Q4_K", 37), weight("Q6_K", 37)
    (call,) = compare(vulkan, gated, *inputs, **AS_A_GPU).code.calls
    levels = [[each.kernel.shader for each in level] for level in call.routine.levels]
    assert levels == [["quantized_matvec"] * 2, ["elementwise"]]


@pytest.mark.slow
def test_operands_may_be_strided_and_unaligned(vulkan):
    blocks = weight("Q4_K", 5)
    shifted = torch.cat([blocks.new_zeros(1), blocks.flatten()])
    x = rows_for("Q4_K", 2).T.contiguous()
    compare(vulkan, lambda x, flat: linear("Q4_K")(x.T, flat[1:].view(5, -1)), x, shifted)
    compare(vulkan, lambda x, blocks: linear("Q4_K")(x.T, blocks[::2]), x, blocks)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_a_lookup_unpacks_only_its_rows(vulkan, dtype):
    def lookup(blocks, tokens):
        return DEQUANTIZE(F.embedding(tokens, blocks), "Q5_K", dtype)

    lowered = compare(vulkan, lookup, weight("Q5_K", 9), torch.tensor([[8, 0, 3]]), tolerance=0)
    assert shaders(lowered)[:2] == ["elementwise", "dequantize"]


@pytest.mark.slow
@pytest.mark.parametrize("pieces", [1, 2, 3])
def test_many_rows_are_exact_in_any_number_of_pieces(vulkan, monkeypatch, pieces):
    monkeypatch.setattr(shared, "SCRATCH_BYTES", 96 * 4 * {1: 40, 2: 20, 3: 14}[pieces])
    lowered = compare(vulkan, linear("Q4_0"), rows_for("Q4_0", 2, 10), weight("Q4_0", 40), rand(40))
    assert shaders(lowered)[: 2 * pieces] == ["dequantize", "matmul"] * pieces


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{}, AS_A_GPU], ids=["own", "as a GPU"])
def test_rounded_rows_keep_their_range(vulkan, limits):
    sizes = torch.logspace(-20, 20, 20)[:, None]
    x = rows_for("Q8_0", 20) * sizes
    x[3] = 0

    def evened(x, blocks, sizes):
        return linear("Q8_0", exact=False)(x, blocks) / sizes

    compare(vulkan, evened, x, weight("Q8_0", 40), sizes, tolerance=2e-3, **limits)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "exact"), [(5, True), (90, True), (90, False)])
def test_experts(vulkan, monkeypatch, rows, exact):
    monkeypatch.setattr(shared, "SCRATCH_BYTES", 3 * 96 * 4 * 6)
    experts = rand(rows, dtype=torch.int64)
    inputs = rows_for("MXFP4", rows), weight("MXFP4", 3, 20), experts
    tolerance = None if exact else 2e-3
    lowered = compare(
        vulkan, lambda *all: QUANTIZED_EXPERT_LINEAR(*all, "MXFP4", exact), *inputs, tolerance=tolerance
    )
    assert (shaders(lowered) == ["quantized_matvec"]) == (rows == 5)


@pytest.mark.slow
@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "MXFP4"])
def test_the_gradient_of_experts_unpacks_some_columns_at_a_time(vulkan, monkeypatch, name):
    monkeypatch.setattr(shared, "SCRATCH_BYTES", 3 * 20 * 4 * 2 * FORMATS[name].size)
    inputs = rand(90, 20), weight(name, 3, 20), rand(90, dtype=torch.int64)
    lowered = compare(vulkan, lambda *all: QUANTIZED_EXPERT_LINEAR_BACKWARD(*all, name), *inputs)
    assert shaders(lowered).count("dequantize") == 2


def layers(limits, rows, outputs, name="Q4_K", count=1):
    """The lowering of layers that read one input, 4,096 wide."""
    x = Value("x", (rows, 4096), torch.float32)
    weights = [Value(f"w{i}", (outputs, FORMATS[name].row_bytes(4096)), torch.uint8) for i in range(count)]
    results = [Value(f"y{i}", (rows, outputs), torch.float32) for i in range(count)]
    ops = [
        Op(QUANTIZED_LINEAR, (x, w, None, name, False), {}, (y,))
        for w, y in zip(weights, results, strict=True)
    ]
    return lowering.lower(Split(tuple(ops), (x, *weights), tuple(results)), limits)


def kernels(lowered):
    return {k for level in lowered.code.levels for each in level for k in (each.kernel, *each.alternatives)}


@pytest.mark.parametrize("device", DEVICES)
def test_scratch_is_counted_and_bounded_and_matrix_units_are_used(device):
    limits = DEVICES[device]
    for outputs, count in [(128256, 1), (14336, 3)]:
        lowered = layers(limits, 512, outputs, count=count)
        _, sizes = allocate(lowered.temporaries, 256, 1 << 40)
        assert 100 << 20 < sum(sizes) < 134 << 20
        assert ("matmul_cooperative" in shaders(lowered)) == bool(limits.cooperative)
        assert shaders(lowered).count("reduce") == 1


@pytest.mark.parametrize("device", DEVICES)
def test_tiles_fit_the_device_and_a_new_length_needs_no_new_kernel(device):
    needs(shutil.which("spirv-dis"), "spirv-dis")
    limits = DEVICES[device]
    on_matrix_units = [(2, 3, 4), (5, 16, 100, 128), (257, 300, 513)]
    for lengths in on_matrix_units if limits.cooperative else [(2, 3, 7, 16), (17, 100, 513)]:
        first, *others = (kernels(layers(limits, Varying(rows), 1024, "IQ4_XS")) for rows in lengths)
        assert all(other == first for other in others)
        assert max(kernel.threads for kernel in first) <= limits.threads
        assert max(shared_bytes(kernel, limits.subgroup) for kernel in first) <= limits.shared_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "devices"),
    [("llama", ["vulkan:0", "cpu"]), ("gpt2", ["vulkan:0"]), ("mixtral", ["vulkan:0"])],
)
def test_programs_run_whole_on_the_device_and_give_the_unpacked_models_results(driver, kind, devices):
    model, dense = small(kind)
    with (
        potluck.shard(model, replicas=[devices])
        if devices[1:]
        else potluck.schedule(model, devices) as program
    ):
        assert not program.plan(**text()).fallbacks
        assert not program.plan_generation(1, 16).fallbacks
        assert_same(program(**text()).logits, eager(dense, **text()).logits)
        if kind == "llama":
            options = {**text(), "max_new_tokens": 3, "pad_token_id": 0}
            assert program.generate(**options).tolist() == dense.generate(**options).tolist()
