"""A size that is `Varying` reaches a shader as it runs: results are the same, and kernels are shared."""

import contextlib
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from backends.vulkan.harness import compare, marked, rand, record
from backends.vulkan.test_every_operation import FAMILIES, INPUTS, on
from backends.vulkan.test_limits import DEVICES, every_shader
from backends.vulkan.test_products import CONVOLUTIONS
from backends.vulkan.test_random_graphs import random_function

from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.compiler import lowering
from potluck.backends.vulkan.compiler.dispatch import CODES, inverse

aten = torch.ops.aten
WIDE, HEADS, WORDS = 64, 2, 96


def dispatches(lowered):
    return [dispatch for level in lowered.code.levels for dispatch in level]


def kernels(lowered):
    return {dispatch.kernel for dispatch in dispatches(lowered)}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_operations_match_torch_when_every_size_varies(vulkan, family):
    compare(vulkan, on("strided", family), *INPUTS, mark=marked)


@pytest.mark.parametrize("seed", range(30, 36))
@pytest.mark.slow
def test_a_random_graph_matches_torch_when_every_size_varies(vulkan, seed):
    inputs = rand(4, 6, 8, seed=seed), rand(24, 8, seed=seed), rand(3, 5, seed=seed)
    compare(vulkan, random_function(seed), *inputs, tolerance=1e-4, mark=marked)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("rows", "columns"), [(70, 72), (128, 128), (37, 34)])
@pytest.mark.slow
def test_every_shader_of_a_gpu_matches_torch_when_every_size_varies(vulkan, rows, columns, dtype):
    inputs = rand(rows, columns, dtype=dtype), rand(64, columns, dtype=dtype)
    tolerance = 1e-4 if dtype == torch.float32 else None
    compare(vulkan, every_shader, *inputs, tolerance=tolerance, mark=marked, software=False)


@pytest.mark.parametrize("case", ["strided", "1-d", "transposed"])
def test_a_convolution_matches_torch_when_every_size_varies(vulkan, case):
    convolve, image, weight, options = CONVOLUTIONS[case]
    compare(vulkan, lambda x, w: convolve(x, w, **options), rand(*image), rand(*weight), mark=marked)


def test_sizes_that_the_push_constants_cannot_hold_go_to_a_table(vulkan):
    def function(*xs):
        return sum(x.permute(*random.Random(i).sample(range(4), 4)) for i, x in enumerate(xs))

    lowered = compare(vulkan, function, *(rand(3, 3, 3, 3, seed=i) for i in range(8)), mark=marked)
    assert any(dispatch.table for dispatch in dispatches(lowered))


def test_a_constant_that_looks_like_a_code_is_still_itself(vulkan):
    lookalike = (CODES["AT_RUN_TIME"] << 8) - (1 << 32) + 3
    compare(vulkan, lambda x: x + lookalike, rand(5, dtype=torch.int64))


def test_multiplying_by_the_inverse_divides_every_index_exactly():
    rng, top = random.Random(0), (1 << 31) - 1
    for divisor in [
        *range(1, 70),
        top,
        1 << 30,
        *(rng.randrange(1, 1 << rng.randint(2, 31)) for _ in range(999)),
    ]:
        assert inverse(divisor) < 1 << 32
        last = top // divisor * divisor
        for n in (0, divisor - 1, divisor, last - 1, last, top):
            assert (2 * n * inverse(divisor) >> 32) >> (divisor - 1).bit_length() == n // divisor


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(40, 72, 2), (40, 72, 1601), (72, 40, 2048), (3, 40, 1100), (40, 1, 1032), (1800, 1792, 70)],
)
@pytest.mark.slow
def test_a_sum_of_varying_length_is_cut_into_parts_in_any_layout(vulkan, m, n, k, dtype):
    def function(a, b, at, bt):
        return at.T @ b, a @ bt.T

    def inputs(k):
        return [rand(*shape, dtype=dtype, seed=i) for i, shape in enumerate([(m, k), (k, n), (k, m), (n, k)])]

    other, _ = record(function, inputs(5), vulkan.limits)
    lowered = compare(vulkan, function, *inputs(k), mark=lambda split: marked(split, other))
    parts = [each.writes.nbytes // (4 * m * n) for each in dispatches(lowered) if each.flops]
    assert len(parts) == 2 and min(parts) > 1


def heads_of(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def forward(tokens, table, weight):
    x = F.embedding(tokens, table) + ((tokens > 0).cumsum(1)[..., None] / tokens.shape[1]).to(table.dtype)
    heads = heads_of(F.linear(F.rms_norm(x, (WIDE,)), weight))
    attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return F.linear(attended.transpose(1, 2).flatten(2) + x, table).log_softmax(-1).mean(1)


def backward(tokens, table, weight):
    """The kinds of operation in a training step, whose attention is made of products."""
    x = F.embedding(tokens, table)
    heads = heads_of(x).flatten(0, 1)
    weights = (heads @ heads.mT / 8).tril().softmax(-1)
    of_scores = aten._softmax_backward_data(heads @ heads.mT, weights, -1, x.dtype)
    rows = x.flatten(0, 1)
    of_table = aten.embedding_dense_backward(x, tokens, WORDS, -1, False)
    return weights @ heads, of_scores.mT @ heads, rows.T @ rows, (x * x).sum((0, 1)), of_table, tokens.sum()


def batch(rows, length):
    return rand(rows, length, dtype=torch.int64) % WORDS, rand(WORDS, WIDE), rand(WIDE, WIDE) / 8


def decode(query, cache, slot):
    seen = torch.arange(cache.shape[2]) <= slot
    cache.index_copy_(2, slot, query)
    return F.scaled_dot_product_attention(query, cache, cache, seen[None])


def slots(rows, length):
    return rand(1, HEADS, 1, WIDE), rand(1, HEADS, length, WIDE), torch.tensor([length - 2])


CASES = [(forward, batch), (backward, batch), (decode, slots)]


def marking(function, inputs, limits):
    other, _ = record(function, inputs(13, 1009), limits)
    return lambda split: marked(split, other)


@pytest.mark.parametrize(("function", "inputs"), CASES)
@pytest.mark.slow
def test_new_lengths_and_batch_sizes_match_torch_with_the_first_ones_kernels(vulkan, function, inputs):
    rng, mark = random.Random(0), marking(function, inputs, vulkan.limits)
    shapes = [(8, 40), (3, 128), *((rng.randint(2, 9), rng.randint(33, 150)) for _ in range(6))]
    first, *later = (
        kernels(compare(vulkan, function, *inputs(*shape), tolerance=1e-4, mark=mark, software=True))
        for shape in shapes
    )
    assert [len(each - first) for each in later] == [0] * len(later)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("function", "inputs"), CASES)
@pytest.mark.slow
def test_on_a_gpu_the_first_shape_names_the_kernels_of_all_others(function, inputs, dtype):
    def typed(*shape):
        return [x.to(dtype) if x.is_floating_point() else x for x in inputs(*shape)]

    limits, rng = DEVICES["NVIDIA"], random.Random(1)
    mark = marking(function, typed, limits)
    shapes = [(8, 40), (8, 256), *((rng.randint(2, 8), rng.randint(33, 560)) for _ in range(10))]
    first, *later = (lowering.lower(mark(record(function, typed(*s), limits)[0]), limits) for s in shapes)
    named = kernels(first).union(*(dispatch.alternatives for dispatch in dispatches(first)))
    assert set().union(*map(kernels, later)) <= named
    assert len(named) <= len(kernels(first)) + 2 * sum(bool(each.flops) for each in dispatches(first))


def test_another_lengths_tiles_are_built_in_the_background(driver):
    def run(rows):
        def mark(split):
            return marked(split, record(F.linear, [rand(13, 8), weight], backend.limits)[0])

        lowered = compare(backend, F.linear, rand(rows, 8), weight, mark=mark, software=False)
        for thread in set(threading.enumerate()) - before:
            thread.join()
        return kernels(lowered), backend.pipelines_built

    backend, weight, before = VulkanBackend(0), rand(640, 8), set(threading.enumerate())
    with contextlib.closing(backend):
        used, built = zip(*map(run, (40, 700, 2600)), strict=True)
    assert len(set().union(*used)) == 3 and built == (1, 1, 1)
