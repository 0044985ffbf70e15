"""The CPU's attention for training, in runs of queries, against the reference."""

import random
from functools import partial

import pytest
import torch

from potluck.backends.interface import Split
from potluck.backends.torch import cpu_attention
from potluck.backends.torch.cpu import CpuBackend
from potluck.bench.harness.models import peak_bytes
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD, attention, attention_backward
from potluck.ir.ops import Op, Value


@pytest.mark.parametrize("seed", range(60))
def test_runs_give_the_references_results_and_gradients(seed, monkeypatch):
    """Some queries see no key, and some runs none at all."""
    choose, _ = random.Random(seed).choice, torch.manual_seed(seed)
    monkeypatch.setattr(cpu_attention, "RUN", choose([1, 3, 16]))
    queries, keys, softcap = choose([1, 7, 10]), choose([1, 7, 12]), choose([0.0, 0.0, 1.5])
    depth, shape = choose([3, 5, 5, 5]), [choose([1, size]) for size in (2, 4, queries, keys)]
    query = torch.randn(2, 4, 5, queries).mT
    key = torch.randn(2, choose([1, 2, 2]), keys, 5).expand(-1, 2, -1, -1)
    value = torch.randn(2, keys, 2, depth).transpose(1, 2)
    mask = choose([None, *[torch.rand(shape) < 0.7] * 2, torch.randn(1, 4, queries, keys)])
    spans = choose([None, *[torch.randint(keys + 1, (2, queries, 2), dtype=torch.int32)] * 2])
    operands = query, key, value, mask, spans, 0.4, softcap
    results, grad = attention(*operands, None, 0.0), torch.randn(2, 4, queries, depth)
    torch.testing.assert_close(cpu_attention.attention_and_normalizer(*operands), list(results))
    expected = attention_backward(grad, *results, *operands, None, 0.0)
    torch.testing.assert_close(cpu_attention.attention_backward(grad, *results, *operands), list(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("length", "heads", "depth"), [(100, 2, 16), (700, 8, 64), (1100, 2, 8)])
def test_torchs_kernel_takes_no_more_memory_than_is_planned(dtype, length, heads, depth):
    query, key, value = (torch.randn(2, length, n, depth, dtype=dtype).transpose(1, 2) for n in (heads, 2, 2))
    spans = torch.stack([torch.zeros(length), torch.arange(length) + 1], 1).int().expand(2, -1, -1)
    forward = query, key, value, None, spans, 0.4, 0.0
    backward = query, *cpu_attention.attention_and_normalizer(*forward), *forward
    for target, function, given in [
        (ATTENTION, cpu_attention.attention_and_normalizer, forward),
        (ATTENTION_BACKWARD, cpu_attention.attention_backward, backward),
    ]:
        args, outputs = (
            tuple(Value("", tuple(x.shape), x.dtype) if torch.is_tensor(x) else x for x in each)
            for each in (given, function(*given))
        )
        op = Op(target, (*args, None, 0.0), {}, outputs)
        planned = CpuBackend().lower(Split((op,), op.inputs, outputs)).private_bytes
        taken = peak_bytes(partial(function, *given), "cpu") - sum(each.nbytes for each in outputs)
        assert taken <= planned
