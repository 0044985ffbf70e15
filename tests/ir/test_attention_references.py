"""The references that attention's kernels are held to, beside torch's own attention and autograd."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD, PAGE, PAGED_ATTENTION, attention


def operands(queries, keys):
    torch.manual_seed(0)
    return [
        torch.randn(2, h, n, d, dtype=torch.float64)
        for h, n, d in ((4, queries, 8), (2, keys, 8), (2, keys, 6))
    ]


def test_spans_and_a_mask_hide_what_one_matrix_would():
    query, key, value = operands(9, 9)
    ends, real = torch.arange(1, 10), torch.arange(9) >= torch.tensor([0, 2]).view(2, 1, 1, 1)
    spans = torch.stack([(ends - 4).clamp(min=0), ends], -1)[None].int()
    matrix = torch.ones(9, 9, dtype=torch.bool).tril().triu(-3) & real
    result, _ = ATTENTION(query, key, value, real, spans, 0.3, 0.0, None, 0.0)
    assert_close(result, scaled_dot_product_attention(query, key, value, matrix, scale=0.3, enable_gqa=True))


@pytest.mark.parametrize(("softcap", "dropout"), [(0.0, 0.0), (2.0, 0.0), (2.0, 0.3)])
def test_the_backward_pass_is_autograds(softcap, dropout):
    inputs = [x.requires_grad_() for x in operands(5, 7)]
    spans = torch.tensor([[[0, 3], [1, 2], [2, 7], [0, 7], [4, 6]]], dtype=torch.int32)
    rest = (torch.randn(1, 4, 5, 7).double(), spans, 0.4, softcap, torch.tensor([3, -5]), dropout)
    result, normalizer = attention(*inputs, *rest)
    grad = torch.randn_like(result)
    with torch.no_grad():
        gradients = ATTENTION_BACKWARD(grad, result, normalizer, *inputs, *rest)
    assert_close(gradients, torch.autograd.grad(result, inputs, grad))


def test_pages_hold_what_one_run_of_keys_would_whatever_lies_beside_them():
    query, key, value = operands(3, PAGE + 5)
    pages = torch.tensor([[3, 1], [0, 4]], dtype=torch.int32)
    slots = (pages[:, :, None] * PAGE + torch.arange(PAGE)).flatten(1)[:, : PAGE + 5]
    caches = [torch.full((1, 2, 5 * PAGE, x.shape[3]), torch.nan).double() for x in (key, value)]
    for cache, x in zip(caches, (key, value), strict=True):
        cache[0, :, slots] = x.transpose(0, 1)
    spans = torch.tensor([[0, 0], [0, PAGE + 4], [7, PAGE + 5]], dtype=torch.int32)
    result = PAGED_ATTENTION(torch.cat(list(query), 1)[None], *caches, pages, spans.repeat(2, 1), 0.3, 0.0)
    expected, _ = ATTENTION(query, key, value, None, spans[None], 0.3, 0.0, None, 0.0)
    assert_close(result[0], torch.cat(list(expected), 1))
