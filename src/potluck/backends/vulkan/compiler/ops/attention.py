"""Attention: torch's operation, and potluck's three."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from potluck.backends.vulkan.compiler.attention import MAX_DEPTH, Attention, Pass, parts_of
from potluck.backends.vulkan.compiler.dispatch import ceil_div
from potluck.backends.vulkan.compiler.nodes import Node, constant, node, reduce, require
from potluck.backends.vulkan.compiler.ops.rules import rule
from potluck.ir.attention import PAGE
from potluck.ir.ops import Value

Operands = dict[str, Node]  # By their names in the shaders.


def _operands(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    spans: Node | None = None,
    seeds: Node | None = None,
) -> Operands:
    require(all(x.is_float and x.count and x.shape[-1] <= MAX_DEPTH for x in (query, key, value)))
    require(not mask or mask.is_float or mask.dtype == torch.bool)
    require(not spans or spans.dtype == torch.int32)
    heads = math.lcm(key.shape[1], value.shape[1])
    operands = {"QUERY": query, "KEY": _with_heads(key, heads), "VALUE": _with_heads(value, heads)}
    if mask:
        operands["MASK"] = mask
    if spans:
        operands["SPANS"] = spans.reshape([spans.shape[0], 1, *spans.shape[1:]])
    if seeds:
        operands["SEEDS"] = seeds.reshape([seeds.numel, 1, 1, 1])
    return operands


def _with_heads(x: Node, heads: int) -> Node:
    """Each head repeated, so that the keys and the values have as many."""
    batch, own, *rest = x.shape
    if own == heads:
        return x
    repeated = x.reshape([batch, own, 1, *rest]).expand([batch, own, heads // own, *rest])
    return repeated.reshape([batch, heads, *rest])


def _kernel(operands: Operands, like: Sequence[int], dtype: torch.dtype, **options: Any) -> Node:
    """For a result of the shape `like`, which the kernel gives with its heads and rows swapped."""
    narrow = all(operands[name].dtype.itemsize == 2 for name in ("QUERY", "KEY", "VALUE"))
    batch, heads, rows, depth = like
    return node(
        "kernel",
        list(operands.values()),
        (batch, rows, heads, depth),
        dtype,
        lambda *views: Attention(views, tuple(operands), narrow=narrow, **options),
    )


def _forward(operands: Operands, dtype: torch.dtype, **options: Any) -> Node:
    """The result, as [batch, queries, heads, depth]."""
    batch, heads, queries, _ = operands["QUERY"].shape
    _, key_heads, keys, depth = operands["VALUE"].shape
    like = (batch, heads, queries, depth)
    if queries > 1 or "SEEDS" in operands:
        return _kernel(operands, like, dtype, **options)
    if (parts := parts_of(batch, key_heads, keys)) > 1:
        partial = (batch, heads, parts, 4 * ceil_div(depth, 4) + 4)
        none = constant(0, torch.int32, (batch, heads, 1, 1))
        operands = operands | {
            "PARTIAL": node("scratch", [], partial, torch.float32),
            "FINISHED": node("scratch", [none], none.shape, none.dtype),
        }
    return _kernel(operands, like, dtype, step=None, **options)


@rule("scaled_dot_product_attention")
def scaled_dot_product_attention(
    out: Value,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Node:
    require(not dropout)
    *outer, heads, _, _ = (1,) * (4 - len(out.shape)) + out.shape

    def four_axes(x: Node, *last: int) -> Node:
        """Shared heads stay as they are: the kernel finds them by division."""
        return x.expand([*outer, *last]).reshape([math.prod(outer), *last])

    operands = _operands(
        four_axes(query, heads, *query.shape[-2:]),
        four_axes(key, *(1, *key.shape)[-3:]),
        four_axes(value, *(1, *value.shape)[-3:]),
        mask and four_axes(mask, *(1, 1, 1, *mask.shape)[-3:]),
    )
    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    return _forward(operands, out.dtype, scale=factor, causal=causal).swap(1, 2)


@rule("potluck.attention")
def attention(
    out: Value,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    spans: Node | None,
    scale: float,
    softcap: float,
    seeds: Node | None,
    dropout: float,
) -> tuple[Node, Node]:
    operands = _operands(query, key, value, mask, spans, seeds if dropout else None)
    options = {"scale": scale, "softcap": softcap, "dropout": dropout if seeds else 0.0}
    # Only the tiled shaders give the normalizer. For one query they run only if something reads it.
    tiled = _kernel(operands, out.shape, out.dtype, **options)
    result = (_forward(operands, out.dtype, **options) if query.shape[2] == 1 else tiled).swap(1, 2)
    return result, node("second", [tiled], out.shape[:3], torch.float32)


@rule("potluck.attention_backward")
def attention_backward(
    out: Value,
    grad: Node,
    result: Node,
    normalizer: Node,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    spans: Node | None,
    scale: float,
    softcap: float,
    seeds: Node | None,
    dropout: float,
) -> tuple[Node, ...]:
    require(key.shape[1] == value.shape[1] and query.shape[0] == key.shape[0] == value.shape[0])
    operands = _operands(query, key, value, mask, spans, seeds if dropout else None)
    options = {"scale": scale, "softcap": softcap, "dropout": dropout if seeds else 0.0}
    operands |= {"GRADIENT": grad, "NORMALIZER": normalizer.reshape([*normalizer.shape, 1])}
    agreeing = operands | {"AGREEMENT": reduce("ADD", grad * result, [3])}
    return (
        _kernel(agreeing, query.shape, out.dtype, step=Pass.OF_QUERIES, **options).swap(1, 2),
        _kernel(agreeing, key.shape, out.dtype, step=Pass.OF_KEYS, **options).swap(1, 2),
        _kernel(operands, value.shape, out.dtype, step=Pass.OF_VALUES, **options).swap(1, 2),
    )


@rule("potluck.paged_attention")
def paged_attention(
    out: Value, query: Node, keys: Node, values: Node, pages: Node, spans: Node, scale: float, softcap: float
) -> Node:
    require(pages.dtype == torch.int32 and pages.count and keys.shape[2] >= PAGE)
    (rows, width), (_, heads, tokens, depth) = pages.shape, query.shape
    by_row = query.reshape([heads, rows, tokens // rows, depth]).swap(0, 1)
    operands = _operands(by_row, keys, values, spans=spans.reshape([rows, tokens // rows, 2]))
    operands["PAGE_TABLE"] = pages.reshape([rows, 1, 1, width])
    result = _forward(operands, out.dtype, scale=scale, softcap=softcap)
    return result.reshape([1, tokens, heads, out.shape[3]]).swap(1, 2)
