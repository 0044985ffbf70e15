"""The sweeps of `linear_cross_entropy` beside their references, and the memory that they take."""

import dataclasses

import pytest
import torch
from backends.vulkan.harness import execute, shaders
from backends.vulkan.test_half_products import WAYS
from backends.vulkan.test_limits import DEVICES

from potluck.backends.allocate import allocate
from potluck.backends.interface import Split
from potluck.backends.vulkan.compiler import lowering
from potluck.backends.vulkan.compiler.matmul import Product
from potluck.ir.graph import substitute
from potluck.ir.ops import Op, Value
from potluck.ir.sizes import Varying
from potluck.weights import cross_entropy
from potluck.weights.cross_entropy import LINEAR_CROSS_ENTROPY, LINEAR_CROSS_ENTROPY_BACKWARD

F32 = torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("way", ["packed fp16", "fp16 units", "bf16 units"])
def test_16_bit_products_may_skip_the_rows_that_are_ignored(vulkan, way, monkeypatch):
    dtype, feature, pretence, shader = WAYS[way]
    if not getattr(vulkan.limits, feature):
        pytest.skip(f"the device has no {feature}")
    monkeypatch.setattr(cross_entropy, "CLASSES_AT_ONCE", 128)
    torch.manual_seed(0)

    def middle_tiles(product, limits):
        offered = product.cooperative_tilings if limits.cooperative else product.arithmetic_tilings
        return [list(offered(limits))[1]]

    monkeypatch.setattr(Product, "tilings", middle_tiles)
    rows, classes = Varying(300), 2 * cross_entropy.CLASSES_AT_ONCE
    x, weight = torch.randn(rows, 64).to(dtype), (torch.randn(classes, 64) / 8).to(dtype)
    labels = torch.randint(0, classes, (rows,)).masked_fill(torch.rand(rows) < 0.7, -100)
    tensors = [x, weight, labels, (x.float() @ weight.float().T).logsumexp(1), torch.randn(rows)]
    given = [Value("", tuple(rows if n == rows else n for n in t.shape), t.dtype) for t in tensors]
    layer = ([given[0]], [given[1]], [""], [None], None, 0.0, given[2], -100)
    arguments = (*layer, *given[3:], None, [0, 1], [None, None], [F32, F32])
    results = tuple(Value("", value.shape, F32) for value in given[:2])
    split = Split((Op(LINEAR_CROSS_ENTROPY_BACKWARD, arguments, {}, results),), tuple(given), results)
    lowered = lowering.lower(split, dataclasses.replace(vulkan.limits, **pretence))
    assert shader in shaders(lowered)
    reference = cross_entropy.linear_cross_entropy_backward  # torch 2.11 would hand it dtypes as numbers.
    expected = reference(*substitute(arguments, lambda v: tensors[given.index(v)]))
    for ours, theirs in zip(execute(vulkan, lowered, tensors)[:2], expected, strict=True):
        assert (ours - theirs).abs().max() <= 4 * torch.finfo(dtype).eps * theirs.abs().max()


def test_an_8b_models_loss_takes_a_quarter_of_its_logits_and_unpacks_each_piece_once():
    rows, classes, width = Varying(4096), 128256, 4096
    x, labels = Value("", (rows, width), torch.float16), Value("", (rows,), torch.int64)
    blocks = Value("", (classes, width // 256 * 210), torch.uint8)
    results = (Value("", (rows,), F32), Value("", (rows,), F32), Value("", x.shape, F32))
    op = Op(
        LINEAR_CROSS_ENTROPY,
        ([x], [blocks], ["Q6_K"], [None], None, 0.0, labels, -100, False, True),
        {},
        results,
    )
    lowered = lowering.lower(Split((op,), (x, blocks, labels), results), DEVICES["NVIDIA"])
    dispatches = [each for level in lowered.code.levels for each in level]
    assert sum(each.flops for each in dispatches) == 2 * 2 * rows * classes * width
    assert shaders(lowered).count("dequantize") == 16 + 1  # The last is of the labels' rows.
    assert sum(allocate(lowered.temporaries, 256, 1 << 32)[1]) <= 4 * rows * classes / 4
