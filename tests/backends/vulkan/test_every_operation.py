"""Each rule, on odd, empty, broadcast and strided operands. Backward rules are tested with training."""

import pytest
import torch
import torch.nn.functional as F
from backends.vulkan.harness import compare, rand, record

from potluck.backends.vulkan.compiler.ops import RULES, gradients
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.attention import ATTENTION, PAGED_ATTENTION
from potluck.ir.experts import EXPERT_LINEAR
from potluck.ir.ops import IN_PLACE, aten
from potluck.ir.sampling import SAMPLE
from potluck.weights.cross_entropy import LINEAR_CROSS_ENTROPY
from potluck.weights.operations import DEQUANTIZE, QUANTIZED_EXPERT_LINEAR, QUANTIZED_LINEAR

# Each makes a [batch, 5, 7] view of a [7, 11, 7] tensor.
LAYOUTS = {
    "odd": lambda x: x.flatten()[:105].view(3, 5, 7),
    "empty": lambda x: x[:0, :5],
    "broadcast": lambda x: x[:3, :1].expand(3, 5, 7),
    "strided": lambda x: x.permute(2, 1, 0)[1::2, 1::2],
}


def unary(x, y, n, i):
    names = "exp expm1 exp2 sin cos tanh erf floor ceil trunc round neg abs sign relu sigmoid"
    of_positives = "log log1p log2 log10 sqrt rsqrt reciprocal"
    results = [getattr(torch, name)(x) for name in [*names.split(), "isnan", "isinf", "logical_not"]]
    results += [getattr(torch, name)(x.abs() + 0.5) for name in of_positives.split()]
    return (
        *results,
        x.tanh().tan(),
        F.silu(x),
        F.gelu(x),
        F.elu(x),
        F.leaky_relu(x),
        F.hardtanh(x),
        ~n,
        x.half(),
    )


def binary(x, y, n, i):
    odd, results = n * 2 + 1, []
    for name in ["add", "sub", "mul", "div", "fmod", "remainder", "eq", "ne", "lt", "le", "gt", "ge"]:
        results += [getattr(aten, name).Tensor(n, odd.flip(1)), getattr(aten, name).Scalar(x, 0.75)]
    for name in ["and", "or", "xor"]:
        bitwise, logical = getattr(aten, f"bitwise_{name}"), getattr(aten, f"logical_{name}")
        results.append(bitwise.Tensor(n, bitwise.Scalar(odd, 5)) + logical(x > 0, y > 0))
    rounded = (
        aten.div.Tensor_mode(n, odd, rounding_mode="trunc"),
        aten.div.Scalar_mode(n, 3, rounding_mode="floor"),
    )
    powers = x**2, (x.abs() + 1) ** y, aten.pow.Scalar(2, x)
    choices = x.maximum(y), x.minimum(y), x.clamp(-1, 1), x.clamp(y, y + 1), x.where(n > 0, y)
    return *results, *rounded, aten.floor_divide(n, odd), *powers, *choices


def reductions(x, y, n, i):
    along = x.sum(1), x.prod(2), x.mean((1, 2)), x.amax(1), x.amin(2), x.var(2), x.cumsum(1), x.cumprod(2)
    places = x.argmax(2), x.argmin(1), x.max(2), x.min(1), x.topk(3)
    tokens = SAMPLE(x[:, 0], (y[:, 0, :4] > -1).float(), n[:, 0, 0])
    truths = (x > 1).any(), (x > 1).any(1), (x > 1).any((1, 2))
    whole = x.abs().sum(), (x / 99 + 1).prod(), x.abs().mean(), *((x.max(), x.min()) if len(x) else ())
    return *along, *places, tokens, *truths, *whole


def norms(x, y, n, i):
    row, column = torch.arange(1.0, 8), torch.arange(1.0, 6)
    batch = (
        aten._native_batch_norm_legit_no_training(x, column, column, column, column, 0.1, 1e-5)[:1]
        if len(x)
        else ()
    )
    layers = F.layer_norm(x, (7,), row, row), F.rms_norm(x, (7,), row), F.group_norm(x, 1, column, column)
    return x.softmax(1), x.log_softmax(2), *layers, *batch


def products(x, y, n, i):
    flat, weight = x.flatten(0, 1), torch.arange(21.0).view(3, 7).sin()
    matrices = flat @ weight.T, torch.addmm(weight[:, 0], flat, weight.T), F.linear(x, weight, weight[:, 0])
    batched = torch.bmm(x, y.mT), torch.baddbmm(x[..., :5], x, y.mT)
    image = x[:, None]
    pools = F.max_pool2d(image, 2), F.avg_pool2d(image, 2), F.adaptive_avg_pool2d(image, 3)
    return (
        *matrices,
        *batched,
        EXPERT_LINEAR(flat[:5], weight.expand(3, 3, 7) * i[:, None, None], n.flatten()[:5]),
        F.scaled_dot_product_attention(x, y, y),
        F.conv2d(image, weight[None, None]),
        *pools,
    )


def shapes(x, y, n, i):
    moved = (
        x.unsqueeze(1).squeeze((1,)),
        x.flip(1),
        x.repeat(1, 2, 1),
        torch.cat([x, y, x], 1),
        F.pad(x, (1, 2)),
    )
    written = (
        x.slice_scatter(y[:, :2], 1, 1, 3),
        x.select_scatter(y[:, 0], 1, 2),
        aten.copy(x, n),
        x.tril(),
        x.triu(),
    )
    made = torch.full(x.shape, 2.0), torch.full_like(x, 3), aten.fill.Scalar(x, 4), torch.scalar_tensor(5)
    return *moved, *written, *made, torch.empty(0)


def indexing(x, y, n, i):
    places, rows = i.expand(len(x), 5, 3), y[..., :3]
    reads = F.embedding(n.abs() % 3, i[:, None] * 0.5), x.index_select(2, i), x[:, :, i], x.gather(2, places)
    writes = aten.index_put(x, [None, None, i], rows), x.index_copy(2, i, rows), x.scatter(2, places, rows)
    return *reads, *writes, x.scatter(2, places, 9.0), x.scatter_add(2, places, rows)


FAMILIES = [unary, binary, reductions, norms, products, shapes, indexing]
INPUTS = rand(7, 11, 7), rand(7, 11, 7, seed=1), rand(7, 11, 7, dtype=torch.int64), torch.tensor([6, 0, 3])


def on(layout, family):
    return lambda *inputs: family(*map(LAYOUTS[layout], inputs[:3]), inputs[3])


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_operations_match_torch(vulkan, family, layout):
    compare(vulkan, on(layout, family), *INPUTS)


def test_no_rule_is_left_out():
    splits = [record(on("strided", family), INPUTS, Limits())[0] for family in FAMILIES]
    covered = {op.name for split in splits for op in split.ops} | set(map(str, IN_PLACE))
    forward = {name for name, rule in RULES.items() if getattr(rule, "__module__", "") != gradients.__name__}
    covered |= set(map(str, (DEQUANTIZE, QUANTIZED_LINEAR, QUANTIZED_EXPERT_LINEAR)))  # In test_quantized.py.
    covered |= set(map(str, (ATTENTION, PAGED_ATTENTION)))  # In test_attention.py.
    covered.add(str(LINEAR_CROSS_ENTROPY))  # With training.
    missing = sorted(name for name in forward - covered if "backward" not in name)
    assert not missing, " ".join(missing)
