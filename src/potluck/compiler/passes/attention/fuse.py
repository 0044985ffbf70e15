"""Find attention that is spelled out as products and a softmax, and make it one operation.

A training graph has all attention in that form, since torch's own is traced through its plain formula. There
the products that autograd made for the gradients become one operation too. Attention stays as it is if
anything else reads its scores or weights: an output, the gradient of a mask, or a second derivative.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from potluck.compiler.passes.attention import spelled
from potluck.compiler.passes.attention.spelled import PRODUCTS, Dropout, Makers, Scaled, Scores
from potluck.compiler.passes.attention.structure import apply, full
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD
from potluck.ir.builder import Builder, begin_copy
from potluck.ir.graph import Graph, readers
from potluck.ir.ops import Op, Value, aten

SOFTMAXES = frozenset({aten._softmax.default, aten._safe_softmax.default, aten.softmax.int})
_QUERY, _KEY, _VALUE = range(3)


@dataclass(frozen=True)
class _Attention:
    scores: Scores
    softmax: Value
    weights: Scaled
    operands: tuple[Scaled, ...]  # The queries, the keys and the values, each with rows of one depth.
    shape: tuple[int, ...]  # Of the scores, with four axes.
    dropout: Dropout | None

    @property
    def scale(self) -> float:
        query, key, _ = self.operands
        return self.scores.outer * self.scores.inner * query.number * key.number

    @property
    def kept(self) -> float:
        return 1 - self.dropout.chance if self.dropout else 1.0


class _Use(NamedTuple):
    """A value that is a multiple of attention's result, or with a `grad`, of an operand's gradient."""

    attention: _Attention
    number: float
    grad: Value | None = None
    of: int = _QUERY
    flipped: bool = False


def fuse_attention(graph: Graph, training: bool = False) -> Graph:
    """Masks stay as the model spelled them. Unless `training`, torch's operation is used where it can be."""
    if not any(op.target in SOFTMAXES for op in graph.ops):
        return graph
    makers = {value: op for op in graph.ops for value in op.outputs}
    read_by, order, uses = readers(graph.ops), {op: i for i, op in enumerate(graph.ops)}, {}
    for op in graph.ops:
        for grouped in (True, False) if op.target in PRODUCTS[:2] else ():
            attention = _attention(makers, op, grouped)
            found = attention and _uses(makers, read_by, attention, op, graph.outputs, order)
            if attention and found and (training or (len(found) == 1 and not attention.dropout)):
                uses.update(found)
                break
    if not uses:
        return graph
    builder, new = begin_copy(graph)
    for op in graph.ops:
        if use := uses.get(out := op.outputs[0]):
            builder.module = op.module
            new[out] = builder.cast(builder.view(_emit(builder, new, use, training), out.shape), out.dtype)
        else:
            new.update(zip(op.outputs, builder.copy(op, new), strict=True))
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def attend(builder: Builder, *arguments: Any) -> tuple[Value, ...]:
    """Append `potluck.attention`."""
    query, _, value, *_ = arguments
    rows, wide = query.shape[:-1], torch.promote_types(query.dtype, torch.float32)
    return builder.emit(ATTENTION, arguments, {}, [((*rows, value.shape[-1]), query.dtype), (rows, wide)])


def attend_in_torch(
    builder: Builder, query: Value, key: Value, value: Value, mask: Value | None, scale: float
) -> Value:
    options = {"scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
    result = ((*query.shape[:-1], value.shape[-1]), query.dtype)
    target = aten.scaled_dot_product_attention.default
    return builder.emit(target, (query, key, value, mask), options, [result])[0]


def _attention(makers: Makers, last: Op, grouped: bool) -> _Attention | None:
    """The attention that ends in a product. With `grouped`, only if it repeats its keys and values alike."""
    weights = spelled.scaled(makers, last.args[0])
    softmax = makers.get(weights.base)
    if not softmax or softmax.target not in SOFTMAXES or weights.flipped:
        return None
    scores = spelled.scores(makers, softmax.args[0])
    if not scores or softmax.args[1] not in (-1, len(weights.base.shape) - 1) or not weights.base.numel:
        return None
    count, *square = scores.product.outputs[0].shape
    shape = scores.shape or (count, 1, *square)
    operands = []
    for product, place in ((scores.product, -2), (scores.product, -1), (last, -1)):
        given, outer = product.args[place], product.outputs[0].shape[:-2]
        operand = spelled.operand(makers, given, repeated=grouped and place == -1)
        if place == -1 and given.shape[:-2] == (*outer[:-1], 1) and outer[-1] != 1 and operand.repeats == 1:
            operand = operand._replace(repeats=outer[-1])
        elif given.shape[:-2] != outer or math.prod(outer) != math.prod(shape[:2]) or not given.numel:
            return None
        operands.append(operand)
    query, key, value = operands
    if len(shape) != 4 or key.repeats != value.repeats or shape[1] % key.repeats != 0:
        return None
    dropout, *others = weights.factors or (None,)
    if others or not isinstance(dropout, Dropout | None):
        return None
    if dropout and dropout.shape not in (shape, (shape[0], *shape[2:])):
        return None
    key = key._replace(flipped=not key.flipped)
    found = _Attention(scores, weights.base, weights, (query, key, value), shape, dropout)
    return found if found.scale > 0 and scores.outer > 0 else None


def _uses(
    makers: Makers,
    read_by: Mapping[Value, list[Op]],
    found: _Attention,
    last: Op,
    outputs: tuple[Value, ...],
    order: Mapping[Op, int],
) -> dict[Value, _Use] | None:
    """What the fused operations would give. None if that would leave a reader of the scores or weights."""
    uses = {last.outputs[0]: _Use(found, found.weights.number * found.kept * found.operands[_VALUE].number)}
    square = found.shape[2:]
    waiting, seen = list(found.scores.product.outputs), {last}
    while waiting:
        if (value := waiting.pop()) in outputs or value.shape[-2:] not in (square, square[::-1]):
            return None
        for op in set(read_by.get(value, ())) - seen:
            seen.add(op)
            if op.target not in PRODUCTS:
                waiting += op.outputs
                continue
            # A gradient comes after the result. That of the values is as deep as they are.
            later = op.target is aten.bmm.default and order[op] > order[last]
            use = _gradient(makers, found, op) if later else None
            if use and use.of == _VALUE and op.outputs[0].shape[-1] != last.outputs[0].shape[-1]:
                return None
            summed = use and _over_repeats(makers, read_by, use, op.outputs[0])
            if not summed:
                return None
            uses.update([summed])
    return uses


def _gradient(makers: Makers, found: _Attention, product: Op) -> _Use | None:
    """Which gradient a product is. Either of its operands may be the square one."""
    grouped = found.operands[_KEY].repeats != 1

    def times(value: Value, which: int, flipped: bool) -> float:
        """The number by which a value is one of the operands, or 0."""
        its, own = spelled.operand(makers, value, grouped and which != _QUERY), found.operands[which]
        same = _origin(makers, its.base, its.flipped) == _origin(makers, own.base, own.flipped != flipped)
        return its.number if same and its.repeats == own.repeats else 0.0

    for flipped, (square, other) in ((False, product.args), (True, product.args[::-1])):
        outer = spelled.scaled(makers, square)
        by_keys = outer.flipped != flipped  # Whether the product has a row for each key.
        if (outer.base, outer.factors) == (found.softmax, found.weights.factors) and by_keys and not flipped:
            return _Use(found, outer.number * found.kept, other, _VALUE)
        backward = makers.get(outer.base)
        if not backward or backward.target is not aten._softmax_backward_data.default:
            continue
        slopes = [] if found.scores.tanh is None else [found.scores.tanh]
        hidden = [(choice.condition, choice.when) for choice in found.scores.choices]
        inner = spelled.scaled(makers, backward.args[0])
        first = makers.get(inner.base)
        if (
            backward.args[1] is found.softmax
            and [factor for factor in outer.factors if factor not in hidden] == slopes
            and (inner.factors, inner.flipped) == (found.weights.factors, False)
            and first
            and first.target is aten.bmm.default
        ):
            number = times(other, _QUERY if by_keys else _KEY, flipped) * times(first.args[1], _VALUE, True)
            number *= outer.number * inner.number * found.kept / found.scale
            if number:
                return _Use(found, number, first.args[0], _KEY if by_keys else _QUERY, flipped)
    return None


def _origin(makers: Makers, x: Value, flipped: bool) -> tuple[Value, list[int]]:
    """A value and an order of its axes. A canonical graph merges a transposition into any earlier one."""
    op = makers.get(x)
    source, order = op.args if op and op.target is aten.permute.default else (x, range(len(x.shape)))
    return source, [*order[:-2], order[-1], order[-2]] if flipped else list(order)


def _over_repeats(
    makers: Makers, read_by: Mapping[Value, list[Op]], use: _Use, gradient: Value
) -> tuple[Value, _Use] | None:
    """The gradient of a repeated head is a sum that follows the product, and the fused one includes it."""
    repeats, value = use.attention.operands[use.of].repeats, gradient
    if repeats == 1:
        return gradient, use
    while len(ops := read_by.get(value, [])) == 1:
        (op,), terms = ops, spelled.scaled(makers, value)
        if terms.base is not gradient or terms.factors:
            break
        if op.target is aten.sum.dim_IntList and value.shape[-3] == repeats:
            use = use._replace(number=use.number * terms.number, flipped=use.flipped != terms.flipped)
            return (op.outputs[0], use) if op.args[1] in ([-3], [len(value.shape) - 3]) else None
        value = op.outputs[0]
    return None


def _emit(builder: Builder, new: Mapping[Value, Value], use: _Use, training: bool) -> Value:
    """The builder merges what the uses of one attention have in common."""
    found, (batch, heads, *_) = use.attention, use.attention.shape
    given = [*(operand.base for operand in found.operands), *(bias for bias, _ in found.scores.biases)]
    dtype = functools.reduce(torch.promote_types, (value.dtype for value in given))
    operands = []
    for operand in found.operands:
        x = builder.view(new[operand.base], (batch, heads // operand.repeats, *operand.base.shape[-2:]))
        operands.append(builder.cast(builder.permute(x, (0, 1, 3, 2)) if operand.flipped else x, dtype))
    mask, softcap = _mask(builder, new, found, dtype), found.scores.outer if found.scores.tanh else 0.0
    if not (training or softcap):
        query, key, value = operands
        return _times(builder, attend_in_torch(builder, query, key, value, mask, found.scale), use.number)
    dropout = (new[found.dropout.seeds], found.dropout.chance) if found.dropout else (None, 0.0)
    arguments = (*operands, mask, None, float(found.scale), float(softcap), *dropout)
    result, normalizer = attend(builder, *arguments)
    if use.grad is None:
        return _times(builder, result, use.number)
    grad = builder.cast(builder.view(new[use.grad], result.shape), dtype)
    results = [(x.shape, dtype) for x in operands]
    x = builder.emit(ATTENTION_BACKWARD, (grad, result, normalizer, *arguments), {}, results)[use.of]
    return _times(builder, builder.permute(x, (0, 1, 3, 2)) if use.flipped else x, use.number)


def _times(builder: Builder, x: Value, number: float) -> Value:
    return x if math.isclose(number, 1) else builder.one(aten.mul.Tensor, (x, number), x.shape, x.dtype)


def _mask(
    builder: Builder, new: Mapping[Value, Value], found: _Attention, dtype: torch.dtype
) -> Value | None:
    """All that is added to the scores. A key that a choice hides gets a huge negative number, or -inf."""

    def four_axes(x: Value) -> Value:
        if len(x.shape) == 3 and x.shape[0] != 1 and x.shape[0] == math.prod(found.shape[:2]):
            return builder.view(new[x], (*found.shape[:2], *x.shape[1:]))
        return builder.view(new[x], (1,) * (4 - len(x.shape)) + x.shape)

    terms = [_times(builder, builder.cast(four_axes(x), dtype), times) for x, times in found.scores.biases]
    chosen = full(builder, (1, 1, 1, 1), 0.0, dtype)
    for choice in found.scores.choices:  # A later one replaces what an earlier one has filled in.
        fill = min(choice.fill, spelled.hiding_limit(dtype))
        fill = fill if fill == -math.inf else max(fill, torch.finfo(dtype).min)
        branches = chosen, full(builder, (1, 1, 1, 1), fill, dtype)
        condition = four_axes(choice.condition)
        chosen = apply(builder, aten.where.self, condition, *branches[:: 1 if choice.when else -1])
    terms += [chosen] * bool(found.scores.choices)
    return functools.reduce(functools.partial(apply, builder, aten.add.Tensor), terms) if terms else None
