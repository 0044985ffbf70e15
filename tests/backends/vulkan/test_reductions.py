import math

import pytest
import torch
import torch.nn.functional as F
from backends.vulkan.harness import compare, rand

CASES = [
    ((), ()),
    ((7,), (0,)),
    ((5, 1, 3), (1,)),
    ((3, 1000), (-1,)),
    ((300, 20), (1,)),
    ((37, 70), (0,)),
    ((3, 5, 7, 9), (0, 2)),
    ((2, 40003), (1,)),  # In parts, with a remainder.
    ((1101, 40), (0,)),
    ((0, 4), (1,)),
]


@pytest.mark.parametrize(("shape", "axes"), CASES)
def test_reductions(vulkan, shape, axes):
    def function(x):
        return x.sum(axes), x.amax(axes, keepdim=True), x.argmin(*axes[:1]), (x > 2).any(axes)

    compare(vulkan, function, rand(*shape) + 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.int8, torch.bool])
@pytest.mark.slow
def test_every_reduction_of_a_strided_tensor(vulkan, dtype):
    def function(x):
        x = x.T[::2]
        whole = x.sum(), x.max(), x.all(1), x.cumsum(1), x[:, :3].prod(1), x.amin(0)
        return whole if dtype == torch.bool else (*whole, x.max(1), x.min(0), x.argmax())

    compare(vulkan, function, rand(50, 11, dtype=dtype))


def test_statistics(vulkan):
    def function(x):
        return (
            x.mean(),
            x.var(1),
            x.std((0, 2), correction=0),
            x.norm(dim=1),
            x.logsumexp(2),
            (x / 99).cumprod(0),
            (x / 99).prod(),
        )

    compare(vulkan, function, rand(3, 5, 7) + 100, tolerance=5e-5)


def test_reducing_nothing_gives_the_identity(vulkan):
    compare(vulkan, lambda x: (x.sum(0), x.prod(0), x.mean(0), x.any(0), x.all(0), x.softmax(0)), rand(0, 3))


def test_ties_go_to_the_first_and_nan_wins(vulkan):
    x = torch.tensor(
        [[1, 3, 3, -0.0], [0.0, -0.0, -1, -1], [1, math.nan, math.inf, math.nan], [-math.inf] * 4]
    )
    compare(vulkan, lambda x: (x.argmax(1), x.argmin(1), x.amax(1), x.amin(1)), x)


def test_a_long_scan(vulkan):
    compare(
        vulkan, lambda x, n: (x.cumsum(0), n.cumsum(-1)), rand(5003, 2), rand(2, 70001, dtype=torch.int64)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 576), (3, 7, 33), (260, 64)])
@pytest.mark.slow
def test_each_norm_is_one_dispatch(vulkan, shape, dtype):
    def function(x, weight, bias):
        return (
            F.layer_norm(x, shape[-1:], weight, bias),
            F.rms_norm(x, shape[-1:], weight, 1e-6),
            x.softmax(-1),
            x.log_softmax(1),
        )

    inputs = (
        rand(*shape, dtype=dtype) * 3 + 2,
        rand(shape[-1], dtype=dtype),
        rand(shape[-1], dtype=dtype, seed=1),
    )
    assert compare(vulkan, function, *inputs).steps == 4


def test_norms_of_images(vulkan):
    def function(x, weight, bias):
        batch = torch.ops.aten._native_batch_norm_legit_no_training(
            x, weight, bias, bias, weight.abs(), 0.1, 1e-5
        )
        return (
            batch[0],
            F.group_norm(x, 2, weight, bias),
            torch.native_layer_norm(x, (5, 3), None, None, 1e-5),
        )

    compare(vulkan, function, rand(2, 6, 5, 3), rand(6), rand(6, seed=1))


def test_softmax_survives_masks_and_large_values(vulkan):
    x = torch.tensor([[1e4, -1e4, 9999], [-math.inf, 0, 1], [-math.inf] * 3, [math.nan, 0, 1]])
    compare(vulkan, lambda x: (x.softmax(1), x.log_softmax(1)), x)
