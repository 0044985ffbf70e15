import math

import pytest
import torch
import torch.nn.functional as F
from backends.vulkan.harness import compare, rand, shaders

SIZES = [
    (1, 1, 1),
    (1, 70, 264),
    (1, 33, 101),
    (3, 64, 1024),
    (8, 5, 12),
    (40, 1, 36),
    (9, 7, 5),
    (65, 129, 33),
    (136, 144, 72),
]


@pytest.mark.parametrize(("m", "n", "k"), SIZES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.slow
def test_matmul_in_every_layout(vulkan, m, n, k, dtype):
    def function(a, at, b, bt):
        return a @ b, a @ bt.T, at.T @ b, at.T @ bt.T

    compare(
        vulkan,
        function,
        *(rand(*shape, dtype=dtype, seed=i) for i, shape in enumerate([(m, k), (k, m), (k, n), (n, k)])),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1300, 1290, 40), (1280, 1280, 64), (600, 704, 72), (70, 72, 200), (40, 64, 600)]
)
@pytest.mark.slow
def test_the_tiles_of_a_large_gpu(vulkan, m, n, k, dtype):
    inputs = rand(m, k, dtype=dtype), rand(n, k, dtype=dtype, seed=1), rand(n, dtype=dtype)
    compare(vulkan, lambda a, b, c: F.linear(a, b, c).relu(), *inputs, software=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1280, 1408, 32), (1280, 1408, 192), (704, 640, 128), (64, 96, 768)]
)
def test_whole_tiles_in_every_layout(vulkan, m, n, k):
    test_matmul_in_every_layout(vulkan, m, n, k, torch.float16)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1100, 2056), (2, 9, 600), (4, 40, 4096)])
def test_the_teams_of_a_large_gpu(vulkan, m, n, k):
    inputs = rand(m, k, dtype=torch.half), rand(n, k, dtype=torch.half), rand(k, n, dtype=torch.half)
    compare(vulkan, lambda x, a, b: (x @ a.T, x @ b), *inputs, software=False)


def test_a_device_with_matrix_units_uses_them(vulkan):
    lowered = compare(vulkan, torch.mm, rand(64, 48, dtype=torch.half), rand(48, 32, dtype=torch.half))
    assert (shaders(lowered) == ["matmul"]) == (vulkan.limits.cooperative is None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_batched_broadcast_and_strided_products(vulkan, dtype):
    def function(a, b):
        added = (
            torch.baddbmm(b[:, :1], a, b, beta=0.5, alpha=2),
            torch.addmm(b[0, 0] * math.nan, a[0], b[0], beta=0),
        )
        return a[:, None] @ b, a[:, 1:3] @ b, a[0, ::2, 1::2] @ b[1, :12, 1:], a @ b[0, :, 0], *added

    compare(vulkan, function, rand(3, 20, 24, dtype=dtype), rand(3, 24, 16, dtype=dtype))


def test_empty_products(vulkan):
    compare(
        vulkan,
        lambda a, b: (a @ b, b @ b.T, F.linear(a, b.T, a.sum(0).sum().expand(4))),
        rand(3, 0),
        rand(0, 4),
    )


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_are_read_as_they_are(vulkan, rows, dtype):
    x, weight = rand(rows, 64), rand(24, 64, dtype=dtype)
    assert compare(vulkan, lambda x, w: F.linear(x, w.float()), x, weight).steps == 1
    compare(vulkan, F.linear, x.to(dtype), weight)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_what_follows_a_product_runs_in_its_dispatch(vulkan, rows, dtype):
    def function(x, weight, bias):
        return (F.gelu(F.linear(x, weight, bias)) + x).view(rows, 4, 8).transpose(0, 1)

    lowered = compare(
        vulkan, function, rand(rows, 32, dtype=dtype), rand(32, 32, dtype=dtype), rand(32, dtype=dtype)
    )
    assert (lowered.steps, lowered.temporaries) == (1, ())


def test_a_product_that_is_read_twice_is_computed_once(vulkan):
    def function(x):
        y = x @ x
        return y.relu(), y + y.T, y[:3].sum(1)

    assert shaders(compare(vulkan, function, rand(12, 12))).count("matmul") == 1


ATTENTION = {
    # Batch, heads, key-value heads, queries, keys, depth, value depth.
    "decoding": (1, 9, 3, 1, 150, 64, 64),
    "long cache": (2, 2, 1, 1, 700, 16, 16),
    "odd": (2, 3, 3, 7, 11, 5, 9),
    "prefill": (2, 8, 2, 141, 141, 8, 8),
    "wide": (1, 1, 1, 3, 5, 256, 132),
}


@pytest.mark.parametrize("case", ATTENTION)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.slow
def test_attention_is_one_dispatch_with_any_mask(vulkan, case, dtype):
    batch, heads, shared, queries, keys, depth, value_depth = ATTENTION[case]
    q, k = (
        rand(batch, queries, heads, depth, dtype=dtype),
        rand(batch, shared, keys, depth, dtype=dtype, seed=1),
    )
    v, allowed = (
        rand(batch, shared, keys, value_depth, dtype=dtype, seed=2),
        rand(batch, 1, queries, keys) > 0,
    )
    allowed[0, 0, 1:2] = False  # A query with no key.
    allowed[-1, ..., : keys * 4 // 5] = False  # Left padding, over whole tiles.

    def function(q, k, v, allowed, bias):
        options = [{"is_causal": True}, {"attn_mask": allowed}, {"attn_mask": bias, "scale": 0.3}]
        return [
            F.scaled_dot_product_attention(q.transpose(1, 2), k, v, enable_gqa=True, **each)
            for each in options
        ]

    assert compare(vulkan, function, q, k, v, allowed, rand(heads, 1, keys, dtype=dtype)).steps == 3


def test_attention_writes_its_heads_as_the_next_product_reads_them(vulkan):
    def function(x, weight):
        return F.linear(F.scaled_dot_product_attention(x, x, x).transpose(1, 2).reshape(12, 16), weight)

    assert compare(vulkan, function, rand(1, 2, 12, 8), rand(16, 16)).steps == 2


@pytest.mark.parametrize("batch", [(), (3,), (2, 2, 3)])
def test_attention_takes_any_number_of_batch_axes(vulkan, batch):
    mask = torch.zeros(5, 6).masked_fill(rand(5, 6) > 0.5, torch.finfo(torch.float32).min)
    compare(
        vulkan,
        F.scaled_dot_product_attention,
        rand(*batch, 5, 8),
        rand(*batch, 6, 8),
        rand(*batch, 6, 4),
        mask,
    )


CONVOLUTIONS = {
    "padded": (F.conv2d, (2, 3, 9, 8), (5, 3, 3, 3), {"padding": 1}),
    "strided": (
        F.conv2d,
        (1, 3, 30, 31),
        (70, 3, 7, 5),
        {"stride": (2, 1), "padding": (3, 0), "dilation": (1, 2)},
    ),
    "patches": (F.conv2d, (1, 3, 16, 16), (8, 3, 4, 4), {"stride": 4}),
    "pointwise": (F.conv2d, (2, 16, 4, 4), (8, 16, 1, 1), {}),
    "grouped": (F.conv2d, (2, 6, 5, 5), (4, 3, 2, 2), {"groups": 2}),
    "depthwise": (F.conv2d, (2, 4, 6, 6), (4, 1, 3, 3), {"groups": 4, "padding": 1}),
    "no batch": (F.conv2d, (0, 3, 5, 5), (4, 3, 2, 2), {}),
    "1-d": (F.conv1d, (2, 3, 21), (5, 3, 3), {"stride": 2, "padding": 2, "dilation": 2}),
    "transposed": (
        F.conv_transpose2d,
        (2, 4, 5, 3),
        (4, 2, 3, 2),
        {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2},
    ),
    "transposed 1-d": (F.conv_transpose1d, (1, 4, 5), (4, 4, 3), {"stride": 3, "dilation": 2}),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.slow
def test_convolution(vulkan, case, dtype):
    convolve, image, weight, options = CONVOLUTIONS[case]
    inputs = rand(*image[::-1], dtype=dtype), rand(*weight, dtype=dtype), rand(weight[0], dtype=dtype)
    compare(
        vulkan, lambda x, w, b: convolve(x.permute(*range(x.dim())[::-1]), w, b, **options).relu(), *inputs
    )


POOLS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max with indices": lambda x: F.max_pool2d(
        x.round(), (2, 3), 2, 1, (2, 1), ceil_mode=True, return_indices=True
    ),
    "max 1-d": lambda x: F.max_pool1d(x[0], 2),
    "average": lambda x: (F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 1, 1, divisor_override=5)),
    "average at edges": lambda x: [
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=c) for c in (True, False)
    ],
    "adaptive": lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 4), (4, 11))],
}


@pytest.mark.parametrize("case", POOLS)
def test_pooling(vulkan, case):
    compare(vulkan, POOLS[case], rand(2, 3, 9, 8))
