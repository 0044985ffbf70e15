"""Products of 16-bit matrices, in each of the ways that a device may have to compute them."""

import dataclasses
import math
import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F
from backends.vulkan.harness import compare, execute, marked, needs, rand, record, shaders
from backends.vulkan.test_limits import DEVICES, shared_bytes

from potluck.backends.interface import Split
from potluck.backends.vulkan.compiler import lowering
from potluck.backends.vulkan.compiler.matmul import Product
from potluck.backends.vulkan.runtime.linking import link
from potluck.ir.ops import Op, Value, aten

WITHOUT_UNITS = {"cooperative": None, "cooperative_bf16": False, "few_registers": False, "software": False}
# The operands' dtype, what the device must have, what it pretends to lack, and the shader that follows.
WAYS = {
    "packed fp16": (torch.float16, "fp16_arithmetic", WITHOUT_UNITS, "matmul_packed"),
    "packed bf16": (torch.bfloat16, "fp16_arithmetic", WITHOUT_UNITS, "matmul_packed"),
    "fp16 units": (torch.float16, "cooperative", {}, "matmul_cooperative"),
    "bf16 through fp16 units": (
        torch.bfloat16,
        "cooperative",
        {"cooperative_bf16": False},
        "matmul_cooperative",
    ),
    "bf16 units": (torch.bfloat16, "cooperative_bf16", {}, "matmul_cooperative_bf16"),
}
FP16_ROUNDING = 2.1e-4  # The root mean square of its relative error.


class Way:
    def __init__(self, backend, name, monkeypatch):
        self.dtype, feature, self.pretence, self.shader = WAYS[name]
        if not getattr(backend.limits, feature):
            pytest.skip(f"the device has no {feature}")
        self.backend, self.monkeypatch = backend, monkeypatch
        self.limits = dataclasses.replace(backend.limits, **self.pretence)

    def take_tiling(self, index):
        """From the largest tiles down, whatever the shape, so that small products can test them all."""

        def tilings(product, limits):
            offered = product.cooperative_tilings if limits.cooperative else product.arithmetic_tilings
            return [[*offered(limits), product.few_rows_tiling(8, limits)][index]]

        self.monkeypatch.setattr(Product, "tilings", tilings)

    def multiply(self, a, b, transposed):
        """a @ b.T with results in fp32, as training asks for it, from operands stored as they are or not."""
        stored = [a.T.contiguous(), b.T.contiguous()] if transposed else [a, b]
        x, y = (Value(name, tuple(each.shape), self.dtype) for name, each in zip("xy", stored, strict=True))
        source = x if transposed else y
        flipped = Value("flipped", source.shape[::-1], self.dtype)
        result = Value("result", (len(a), len(b)), torch.float32)
        ops = (
            Op(aten.permute.default, (source, [1, 0]), {}, (flipped,)),
            Op(aten.mm.default, (flipped, y) if transposed else (x, flipped), {}, (result,)),
        )
        lowered = lowering.lower(Split(ops, (x, y), (result,)), self.limits)
        assert shaders(lowered) == [self.shader]
        return execute(self.backend, lowered, stored)[0]

    def assert_accurate(self, a, b, transposed=False):
        """Each result is judged by the size of its own terms, so that a large one cannot hide a small one."""
        a, b = a.to(self.dtype), b.to(self.dtype)
        found, a, b = self.multiply(a, b, transposed), a.double(), b.double()
        exact, terms = a @ b.T, (a.square() @ b.square().T).sqrt()
        errors = (found - exact) / exact.abs().maximum(terms).clamp(min=1e-300)
        usual = 5 * FP16_ROUNDING if self.shader == "matmul_packed" else 2e-5
        assert errors.square().mean().sqrt() < usual and errors.abs().max() < 10 * usual


@pytest.fixture(params=WAYS)
def way(request, vulkan, monkeypatch):
    return Way(vulkan, request.param, monkeypatch)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.slow
def test_no_magnitude_overflows_or_is_flushed(way, transposed):
    way.take_tiling(1)
    a, b, generator = rand(72, 1000), rand(80, 1000, seed=1), torch.Generator().manual_seed(0)

    def powers(rows, lowest, highest):
        return 2.0 ** torch.randint(lowest, highest, (rows, 1), generator=generator)

    way.assert_accurate(a, b, transposed)
    if way.dtype == torch.float16:
        way.assert_accurate(a * powers(72, -20, 14), b * powers(80, -20, 14), transposed)
        way.assert_accurate(torch.full_like(a, 65504), torch.full_like(b, -65504), transposed)
        return
    way.assert_accurate(a * powers(72, -45, 55), b * powers(80, -45, 55), transposed)
    way.assert_accurate(a * powers(72, 100, 124), b * powers(80, -110, -90), transposed)
    # One outlier, and one row of zeros, among ordinary values.
    a[70, 999], b[3] = 3e5, 0
    way.assert_accurate(a, b / 50, transposed)


@pytest.mark.slow
def test_infinities_and_nans_reach_their_own_results_only(way):
    way.take_tiling(1)
    a, b = rand(72, 1000, dtype=way.dtype), rand(80, 1000, dtype=way.dtype, seed=1)
    a[5, 7], b[66, 998] = math.inf, math.nan
    assert torch.equal(way.multiply(a, b, False).isfinite(), (a.float() @ b.float().T).isfinite())


@pytest.mark.parametrize("tiling", range(4))
@pytest.mark.gpu
def test_every_tiling_matches_torch_with_an_epilogue(way, tiling):
    """The sizes give whole tiles and overhanging ones, and in the last product, rows that are not aligned."""
    way.take_tiling(tiling)

    def function(a, b, at, bt, residual):
        return F.linear(a, b) + residual, at.T @ bt, a @ bt, a[:, 1:] @ bt[1:, 3:]

    shapes = [(136, 584), (152, 584), (584, 136), (584, 152), (136, 152)]
    inputs = [rand(*shape, dtype=way.dtype, seed=i) for i, shape in enumerate(shapes)]
    compare(way.backend, function, *inputs, **way.pretence)


@pytest.mark.gpu
def test_a_convolution_matches_torch(way):
    image, weight = rand(2, 8, 9, 12, dtype=way.dtype), rand(40, 8, 3, 3, dtype=way.dtype)
    compare(way.backend, lambda x, w: F.conv2d(x, w, padding=1), image, weight, **way.pretence)


@pytest.mark.parametrize("few_registers", [False, True])
@pytest.mark.slow
def test_few_rows_match_torch_without_matrix_units(vulkan, few_registers):
    def function(x, weight, bias):
        return [F.linear(x[:rows], weight, bias) for rows in (3, 21)]

    inputs = [rand(*shape, dtype=torch.bfloat16) for shape in [(21, 520), (70, 520), (70,)]]
    compare(vulkan, function, *inputs, **WITHOUT_UNITS | {"few_registers": few_registers})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.slow
def test_an_fp32_product_of_16_bit_tensors_keeps_its_precision(vulkan, dtype):
    a, b = rand(700, 40, dtype=dtype), rand(640, 40, dtype=dtype, seed=1)
    compare(vulkan, lambda a, b: F.linear(a.float(), b.float()), a, b, **WITHOUT_UNITS)


GPUS = {
    **{name: dataclasses.replace(limits, fp16_arithmetic=True) for name, limits in DEVICES.items()},
    "with bf16": dataclasses.replace(DEVICES["NVIDIA"], fp16_arithmetic=True, cooperative_bf16=True),
    "without units": dataclasses.replace(DEVICES["NVIDIA"], fp16_arithmetic=True, cooperative=None),
}


def linear_layer(limits, rows, transposed=False):
    """The one dispatch of a layer whose number of rows varies."""

    def split(rows):
        x, weight = (torch.empty(n, 2048, dtype=torch.bfloat16, device="meta") for n in (rows, 2048))
        return record(torch.mm if transposed else F.linear, [x, weight], limits)[0]

    ((dispatch,),) = lowering.lower(marked(split(rows), split(9973)), limits).code.levels
    return dispatch


@pytest.mark.parametrize("name", GPUS)
@pytest.mark.slow
def test_the_tiles_of_a_wide_layer_keep_within_a_devices_limits(name):
    needs(shutil.which("spirv-dis"), "spirv-dis")
    limits = GPUS[name]
    dispatches = [linear_layer(limits, rows, transposed) for rows in (2, 500) for transposed in (False, True)]
    for kernel in {kernel for each in dispatches for kernel in (each.kernel, *each.alternatives)}:
        assert kernel.threads <= limits.threads, kernel
        assert shared_bytes(kernel, limits.subgroup) <= limits.shared_bytes, kernel
    subprocess.run(
        ["spirv-val", "--target-env", "vulkan1.2", "-"], input=link(dispatches[-1].kernel), check=True
    )


@pytest.mark.parametrize(("name", "few"), [("with bf16", 16), ("NVIDIA", 16), ("without units", 8)])
def test_two_lengths_name_the_kernels_of_all_others(name, few):
    for lengths in (range(2, few + 1), (few + 1, 33, 64, 100, 256, 700, 4096)):
        dispatches = [linear_layer(GPUS[name], rows) for rows in lengths]
        used = {each.kernel for each in dispatches}
        assert all({each.kernel, *each.alternatives} == used for each in dispatches) and len(used) == 3
