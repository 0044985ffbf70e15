"""Seeded random graphs: whatever fusion makes of them, they compute what torch does."""

import random

import pytest
import torch
import torch.nn.functional as F
from backends.vulkan.harness import compare, rand


def reshaped(rng, x):
    """Some other factoring of the same elements."""
    shape, left = [], x.numel()
    for _ in range(rng.randrange(4)):
        shape.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= shape[-1]
    return x.reshape(*shape, left)


def partner(rng, x, pool):
    """Another value, made to broadcast with x."""
    y = rng.choice([y for y in pool if y.numel() == x.numel()]).reshape(x.shape)
    return y.narrow(rng.randrange(x.dim()), 0, 1) if rng.random() < 0.3 else y


def grow(rng, pool):
    x = rng.choice(pool[-3:] if rng.random() < 0.7 else pool)
    axis, y = rng.randrange(x.dim()), partner(rng, x, pool)
    size = x.shape[axis]
    index = torch.arange(size - 1, -1, -2)
    choices = [
        lambda: x + y,
        lambda: x * y.tanh(),
        lambda: x.maximum(y) - 0.5,
        lambda: F.silu(x),
        lambda: x.where(torch.arange(x.shape[-1]) % 3 == 0, y),
        lambda: reshaped(rng, x),
        lambda: reshaped(rng, x),
        lambda: x.permute(rng.sample(range(x.dim()), x.dim())),
        lambda: x.permute(rng.sample(range(x.dim()), x.dim())),
        lambda: x.narrow(axis, size // 3, size - size // 3).flip(axis),
        lambda: x[..., :: rng.choice([1, 2])],
        lambda: x.unsqueeze(0).expand(2, *x.shape),
        lambda: torch.cat([x, y.expand_as(x)[(slice(None),) * axis + (slice(rng.choice([1, size])),)]], axis),
        lambda: x.mean(axis, keepdim=x.dim() == 1 or rng.random() < 0.5),
        lambda: x - x.amax(axis, keepdim=True),
        lambda: x.softmax(axis) * 3,
        lambda: F.rms_norm(x, x.shape[-1:], eps=0.1),
        lambda: x.cumsum(axis) / size,
        lambda: x.index_select(axis, index),
        lambda: x.index_copy(axis, index, y.expand_as(x).narrow(axis, 0, len(index))),
        lambda: (
            F.linear(x, y.reshape(-1, y.shape[-1]).expand(-1, x.shape[-1])[:8].tanh()) / x.shape[-1] ** 0.5
        ),
        lambda: (
            F.scaled_dot_product_attention(x.tanh(), y.expand_as(x), x)
            if x.dim() > 1 and x.shape[-1] < 99
            else x
        ),
    ]
    result = rng.choice(choices)()
    return result if result.numel() < 2000 and result.dim() < 5 else x


def random_function(seed):
    def function(*inputs):
        rng, pool = random.Random(seed), list(inputs)
        for _ in range(24):
            pool.append(grow(rng, pool))
        return pool[-1], pool[-2], rng.choice(pool)

    return function


def check(vulkan, seed):
    inputs = rand(4, 6, 8, seed=seed), rand(24, 8, seed=seed), rand(3, 5, seed=seed)
    compare(vulkan, random_function(seed), *inputs, tolerance=1e-4)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_a_random_graph_matches_torch(vulkan, seed):
    check(vulkan, seed)
