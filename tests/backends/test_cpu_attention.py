"""The CPU's attention for training, in runs of queries, against the reference."""

import random

import pytest
import torch

from potluck.backends.torch import cpu_attention
from potluck.ir.attention import attention, attention_backward


@pytest.mark.parametrize("seed", range(24))
def test_runs_give_the_references_results_and_gradients(seed, monkeypatch):
    """Some queries see no key, and some runs none at all."""
    choose, _ = random.Random(seed).choice, torch.manual_seed(seed)
    monkeypatch.setattr(cpu_attention, "RUN", choose([1, 3, 16]))
    queries, keys, softcap = choose([1, 7, 10]), choose([1, 7, 12]), choose([0.0, 1.5])
    query, key, value = torch.randn(2, 4, queries, 5), torch.randn(2, 2, keys, 5), torch.randn(2, 2, keys, 3)
    mask = choose([None, torch.rand(2, 1, 1, keys) < 0.7, torch.randn(1, 4, queries, keys)])
    spans = choose([None, *[torch.randint(keys + 1, (2, queries, 2), dtype=torch.int32)] * 2])
    operands = query, key, value, mask, spans, 0.4, softcap
    results, grad = attention(*operands, None, 0.0), torch.randn(2, 4, queries, 3)
    torch.testing.assert_close(cpu_attention.attention_and_normalizer(*operands), list(results))
    expected = attention_backward(grad, *results, *operands, None, 0.0)
    torch.testing.assert_close(cpu_attention.attention_backward(grad, *results, *operands), list(expected))
