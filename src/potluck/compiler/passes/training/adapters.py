"""Spare the passes over activations that surround a low-rank adapter's thin products.

peft writes `y + (x.to(dtype) @ A.T @ B.T) * scale`. The scale moves to the side that has only `rank` columns,
in both directions, casts that undo each other go, and 16-bit terms are added before they are widened.
"""

from collections.abc import Callable
from typing import Any

import torch

from potluck.ir.builder import Builder, begin_copy
from potluck.ir.graph import Graph
from potluck.ir.ops import Op, Value, aten

_LARGEST_RANK = 256
_HALVES = (torch.bfloat16, torch.float16)


def simplify_adapters(graph: Graph) -> Graph:
    builder, new = begin_copy(graph)
    for old in graph.ops:
        builder.module, builder.recomputed = old.module, old.recomputed
        result = _RULES[old.target](builder, old.reading(new)) if old.target in _RULES else None
        new.update(zip(old.outputs, [result] if result else builder.copy(old, new), strict=True))
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def _is_thin(size: Any, other: Any) -> bool:
    """A size that is a symbol counts as large."""
    return type(size) is int and size <= _LARGEST_RANK and (type(other) is not int or other >= 2 * size)


def _maker(builder: Builder, x: Any, target: Any) -> Op | None:
    """The call of `target` that made x, or what x reshapes."""
    op = builder.maker.get(x) if isinstance(x, Value) else None
    op = builder.maker.get(op.args[0]) if op and op.target is aten.view.default else op
    return op if op and op.target is target else None


def widening_product(builder: Builder, x: Any) -> Op | None:
    """The product that made x, if it is from a few columns to many."""
    op = _maker(builder, x, aten.mm.default)
    return op if op and widens(op) else None


def widens(product: Op) -> bool:
    depth, columns = product.args[1].shape[-2:]
    return type(columns) is int and _is_thin(depth, columns)


def _number(op: Op | None) -> float | None:
    """What a multiplication scales floats by."""
    plain = op and type(op.args[1]) in (int, float) and op.args[0].dtype.is_floating_point
    return op.args[1] if op and plain else None


def _times(builder: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else builder.one(aten.mul.Tensor, (x, factor), x.shape, x.dtype)


def _scaled_product(builder: Builder, op: Op) -> Value | None:
    if (factor := _number(op)) is None or not (product := widening_product(builder, op.args[0])):
        return None
    (a, b), (out,) = product.args, product.outputs
    result = builder.one(aten.mm.default, (_times(builder, a, factor), b), out.shape, out.dtype)
    return builder.view(result, op.outputs[0].shape)


def _product_of_scaled(builder: Builder, op: Op) -> Value | None:
    (a, b), (out,) = op.args, op.outputs
    flip = builder.maker.get(a)
    flipped = bool(flip and flip.target is aten.permute.default)
    rows = flip.args[0] if flip and flipped else a
    scaling = _maker(builder, rows, aten.mul.Tensor)
    if not scaling or (factor := _number(scaling)) is None or not _is_thin(b.shape[1], b.shape[0]):
        return None
    rows = builder.view(scaling.args[0], rows.shape)
    operands = builder.permute(rows, (1, 0)) if flipped else rows, b
    return _times(builder, builder.one(aten.mm.default, operands, out.shape, out.dtype), factor)


def _narrow_source(builder: Builder, x: Any) -> Value | None:
    """What x is an exact, wider copy of."""
    op = _maker(builder, x, aten._to_copy.default)
    exact = op and op.args[0].dtype in _HALVES and x.dtype == torch.float32
    return builder.view(op.args[0], x.shape) if op and exact else None


def _round_trip(builder: Builder, op: Op) -> Value | None:
    source = _narrow_source(builder, op.args[0])
    return source if source and source.dtype == op.outputs[0].dtype else None


def _has_adapter(builder: Builder, x: Value, depth: int = 8) -> bool:
    """Whether x is an adapter's term, or a sum with one."""
    total = _maker(builder, x, aten.add.Tensor) if depth else None
    terms = total.inputs if total else ()
    return bool(widening_product(builder, x)) or any(_has_adapter(builder, term, depth - 1) for term in terms)


def _sum(builder: Builder, op: Op) -> Value | None:
    (out,), terms = op.outputs, op.inputs
    if op.kwargs or [(term.shape, term.dtype) for term in terms] != [(out.shape, out.dtype)] * 2:
        return None
    a, b = (_narrow_source(builder, term) for term in terms)
    if a and b and a.dtype == b.dtype and (_has_adapter(builder, a) or _has_adapter(builder, b)):
        terms = a, b
    # A backend adds as it writes the last term. If that is the larger product, the adapter's is stored.
    terms = terms[::-1] if widening_product(builder, terms[1]) else terms
    return builder.cast(builder.one(op.target, terms, out.shape, terms[0].dtype), out.dtype)


_RULES: dict[Any, Callable[[Builder, Op], Value | None]] = {
    aten.mul.Tensor: _scaled_product,
    aten.mm.default: _product_of_scaled,
    aten._to_copy.default: _round_trip,
    aten.add.Tensor: _sum,
}
