"""Attention as three operations: forward, backward, and forward over a paged cache.

Queries are [batch, heads, queries, depth]. Keys and values may have fewer heads, each of which serves a run
of query heads. A score is `scale` times a dot product, then `softcap * tanh(score / softcap)` unless that
cap is 0. Sums are in fp32 or wider. Results have the queries' dtype. A query that sees no key gives zeros.

`spans` is int32, and gives each query the keys that it may see, as a first one and one past the last. That
says causal, sliding, chunked and packed attention in linear memory, and a kernel skips what lies outside.
"""

import torch
from torch import Tensor

from potluck.ir.library import define
from potluck.ir.random import KEYED_UNIFORM

PAGE = 64  # Slots of a cache. A slot holds one token's key, or its value.


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    scale: float,
    softcap: float,
    seeds: Tensor | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """The result, and each query's log-sum-exp of scores, which is -inf if it sees no key.

    `spans` is [batch or 1, queries, 2]. `mask` has four axes, broadcasts to the scores, and applies as well:
    it is true for the keys to see, or is added to the scores. Dropout keeps the weights whose
    `keyed_uniform(seeds, [batch, heads, queries, keys])` is at least `dropout`.
    """
    scores = _masked(_scores(query, key, scale, softcap), mask, spans)
    normalizer = scores.logsumexp(-1)
    weights = _dropped(_weights(scores, normalizer), seeds, dropout)
    return (weights @ _widened(value, query)).to(query.dtype), normalizer


def attention_backward(
    grad: Tensor,
    result: Tensor,
    normalizer: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    scale: float,
    softcap: float,
    seeds: Tensor | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the queries, keys and values, given that of `attention`'s result."""
    scores, grad = _scores(query, key, scale, softcap), _widened(grad, query)
    weights = _weights(_masked(scores, mask, spans), normalizer)
    of_weights = _dropped(grad @ _widened(value, query).mT, seeds, dropout)
    of_scores = weights * (of_weights - (grad * result).sum(-1, keepdim=True)) * scale
    if softcap:
        of_scores = of_scores * (1 - (scores / softcap) ** 2)

    def shared(gradient: Tensor, like: Tensor) -> Tensor:
        return gradient.unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype)

    return (
        (of_scores @ _widened(key, query)).to(query.dtype),
        shared(of_scores.mT @ _widened(query, query), key),
        shared(_dropped(weights, seeds, dropout).mT @ grad, value),
    )


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, pages: Tensor, spans: Tensor, scale: float, softcap: float
) -> Tensor:
    """Attention for the tokens of many requests, whose keys and values lie in the pages of one cache.

    `query` is [1, heads, tokens, depth], and the caches are [1, heads, slots, depth]. The tokens form equal
    rows, each from one request. `pages` is int32 [rows, width]: in a row, position p is in the slot
    `pages[row, p // PAGE] * PAGE + p % PAGE`. `spans` is [tokens, 2], in positions. A slot that no query of a
    row sees may hold anything, even NaN, and does not reach that row's results.
    """
    rows, device = pages.shape[0], query.device
    slots = (pages[:, :, None] * PAGE + torch.arange(PAGE, device=device)).flatten(1)
    spans = spans.unflatten(0, (rows, -1))
    read = _inside(spans, slots.shape[1]).any(1)[:, None, :, None]
    key, value = (torch.where(read, cache[0][:, slots].transpose(0, 1), 0) for cache in (keys, values))
    by_row = query[0].unflatten(1, (rows, -1)).transpose(0, 1)
    result, _ = attention(by_row, key, value, None, spans, scale, softcap, None, 0.0)
    return result.transpose(0, 1).flatten(1, 2)[None].contiguous()


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _widened(x: Tensor, query: Tensor) -> Tensor:
    """In the dtype of sums, with a head for each of the queries'."""
    batch, heads, *rest = x.shape
    return x.to(_wide(x))[:, :, None].expand(batch, heads, query.shape[1] // heads, *rest).flatten(1, 2)


def _scores(query: Tensor, key: Tensor, scale: float, softcap: float) -> Tensor:
    scores = _widened(query, query) @ _widened(key, query).mT * scale
    return (scores / softcap).tanh() * softcap if softcap else scores


def _inside(spans: Tensor, keys: int) -> Tensor:
    places = torch.arange(keys, device=spans.device)
    return (places >= spans[..., :1]) & (places < spans[..., 1:])


def _masked(scores: Tensor, mask: Tensor | None, spans: Tensor | None) -> Tensor:
    if mask is not None:
        scores = torch.where(mask, scores, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if spans is not None:
        scores = torch.where(_inside(spans, scores.shape[-1])[:, None], scores, -torch.inf)
    return scores


def _weights(scores: Tensor, normalizer: Tensor) -> Tensor:
    weights = (scores - torch.where(normalizer == -torch.inf, 0, normalizer)[..., None]).exp()
    # If a huge number hides all of a row, its normalizer has lost the logarithm to rounding.
    return weights / weights.sum(-1, keepdim=True).clamp(min=1)


def _dropped(x: Tensor, seeds: Tensor | None, dropout: float) -> Tensor:
    if seeds is None or not dropout:
        return x
    return x * (KEYED_UNIFORM(seeds, x.shape) >= dropout) * (1 / (1 - dropout) if dropout < 1 else 0.0)


def _like_result(query: Tensor, _: Tensor, value: Tensor, *__: object) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.shape[-1])


_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? spans, float scale, float softcap"
_OPERANDS += ", Tensor? seeds, float dropout"
ATTENTION = define(
    f"({_OPERANDS}) -> (Tensor, Tensor)",
    attention,
    lambda query, *rest: (_like_result(query, *rest), query.new_empty(query.shape[:-1], dtype=_wide(query))),
)
ATTENTION_BACKWARD = define(
    f"(Tensor grad, Tensor result, Tensor normalizer, {_OPERANDS}) -> (Tensor, Tensor, Tensor)",
    attention_backward,
    lambda *arguments: tuple(x.new_empty(x.shape) for x in arguments[3:6]),
)
PAGED_ATTENTION = define(
    "(Tensor query, Tensor keys, Tensor values, Tensor pages, Tensor spans, float scale, float softcap)"
    " -> Tensor",
    paged_attention,
    _like_result,
)
