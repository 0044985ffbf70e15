"""Read the element-wise steps that lie between attention's matrix products, in a canonical graph.

Each reader starts at a value and walks back through the operations that made it. It stops at the first that
it does not know, so what it returns is always true of the value.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from potluck.ir.ops import Op, Value, aten
from potluck.ir.random import KEYED_UNIFORM

Makers = Mapping[Value, Op]

PRODUCTS = (aten.matmul.default, aten.bmm.default, aten.baddbmm.default)
_TIMES, _OVER = (aten.mul.Tensor, aten.mul.Scalar), (aten.div.Tensor, aten.div.Scalar)
_FILLS = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)
_VERY_NEGATIVE = -1e9  # Added to a score, this leaves nothing of it.


class Choice(NamedTuple):
    """`source` where `condition` equals `when`, and elsewhere the number `fill`."""

    source: Value
    condition: Value
    when: bool
    fill: float


class Dropout(NamedTuple):
    seeds: Value
    chance: float
    shape: tuple[int, ...]


class Scaled(NamedTuple):
    """`number * base`, perhaps in another dtype, and with its matrices grouped along other axes."""

    base: Value
    number: float = 1.0
    flipped: bool = False  # Whether each matrix is transposed at the end.
    factors: tuple[Any, ...] = ()  # A `Dropout`, a tanh whose slope applies, or a condition and its `when`.
    repeats: int = 1  # Of each matrix.


class Scores(NamedTuple):
    """`outer * tanh(inner * product)`, or with no `tanh`, `outer * product`. Then the masks apply."""

    product: Op
    outer: float = 1.0
    tanh: Value | None = None
    inner: float = 1.0
    biases: tuple[tuple[Value, float], ...] = ()  # Each is added, times its number.
    choices: tuple[Choice, ...] = ()  # Each hides some keys.
    shape: tuple[int, ...] | None = None  # The one of four axes that the scores have had, if any.


def number(makers: Makers, item: Any) -> float | None:
    """What an argument is, if it is a plain number or a tensor that is filled with one."""
    if not isinstance(item, Value):
        return item if isinstance(item, int | float) else None
    if (op := makers.get(item)) is None:
        return None
    if op.target in (aten.full.default, aten.scalar_tensor.default):
        return number(makers, op.args[op.target is aten.full.default])
    same = op.target in (aten.view.default, aten.expand.default) or _is_cast(op)
    return number(makers, op.args[0]) if same else None


def hiding_limit(dtype: torch.dtype) -> float:
    """A mask's number hides a key if it is this or less."""
    return max(_VERY_NEGATIVE, torch.finfo(dtype).min)


def choice(makers: Makers, op: Op) -> Choice | None:
    if op.target in _FILLS:
        condition, branches = op.args[1], {False: op.args[0], True: op.args[2]}
    elif getattr(op.target, "overloadpacket", None) is aten.where and len(op.args) == 3:
        condition, branches = op.args[0], {True: op.args[1], False: op.args[2]}
    else:
        return None
    fills = {when: fill for when in branches if (fill := number(makers, branches[not when])) is not None}
    if not fills or condition.dtype != torch.bool:
        return None
    when = min(fills, key=fills.__getitem__)
    return Choice(branches[when], condition, when, fills[when])


def operand(makers: Makers, value: Value, repeated: bool) -> Scaled:
    """What a product's operand was made from, at no less precision. With `repeated`, also by copying."""
    found = Scaled(value)
    while op := makers.get(value := found.base):
        if _is_transposition(op):
            found = found._replace(base=op.args[0], flipped=not found.flipped)
        elif repeated and found.repeats == 1 and _is_repetition(op):
            found = found._replace(base=op.args[0], repeats=value.shape[-3])
        elif (step := _plain_step(makers, op)) and step[0].dtype.itemsize <= value.dtype.itemsize:
            if step[0].dtype != value.dtype and value.dtype.itemsize == 2:
                break  # Neither 16-bit format holds the other.
            found = found._replace(base=step[0], number=found.number * step[1])
        else:
            break
    return found


def scaled(makers: Makers, value: Value) -> Scaled:
    """Attention's weights, or a gradient, as a multiple of an earlier value."""
    found = Scaled(value)
    while op := makers.get(found.base):
        if _is_transposition(op) and not found.factors:
            found = found._replace(base=op.args[0], flipped=not found.flipped)
        elif step := _plain_step(makers, op) or _factor_step(makers, op):
            source, times, *factor = step
            found = Scaled(source, found.number * times, found.flipped, (*found.factors, *factor))
        else:
            break
    return found


def scores(makers: Makers, value: Value, biases_left: int = 4) -> Scores | None:
    if (op := makers.get(value)) is None or len(value.shape) < 3:
        return None
    found = None
    if op.target in PRODUCTS:
        found = Scores(op)
        if op.target is aten.baddbmm.default:
            alpha, beta = (number(makers, op.arguments[name]) for name in ("alpha", "beta"))
            added = ((op.args[0], beta),) if beta else ()
            found = None if alpha is None or beta is None else Scores(op, alpha, biases=added)
    elif (step := _plain_step(makers, op)) and step[1] > 0:
        if found := scores(makers, step[0], biases_left):
            biases = tuple((bias, times * step[1]) for bias, times in found.biases)
            found = found._replace(outer=found.outer * step[1], biases=biases)
    elif op.target is aten.tanh.default:
        plain = scores(makers, op.args[0], biases_left)
        if plain and not (plain.tanh or plain.biases or plain.choices):
            found = Scores(plain.product, tanh=value, inner=plain.outer, shape=plain.shape)
    elif op.target is aten.add.Tensor and not op.kwargs and len(op.inputs) == 2 and biases_left:
        for source, bias in (op.args, op.args[::-1]):
            if source.shape == value.shape and (found := scores(makers, source, biases_left - 1)):
                found = found._replace(biases=(*found.biases, (bias, 1.0)))
                break
    elif (chosen := choice(makers, op)) and chosen.fill <= hiding_limit(value.dtype):
        same = isinstance(chosen.source, Value) and chosen.source.shape == value.shape
        if found := scores(makers, chosen.source, biases_left) if same else None:
            found = found._replace(choices=(*found.choices, chosen))
    if found is None or len(value.shape) == 3:
        return found
    return found._replace(shape=value.shape) if found.shape in (None, value.shape) else None


def _plain_step(makers: Makers, op: Op) -> tuple[Value, float] | None:
    """The source and the factor of an operation that only regroups matrices, casts or scales them."""
    out = op.outputs[0]
    if op.target is aten.view.default or _is_cast(op):
        return (op.args[0], 1.0) if op.args[0].shape[-2:] == out.shape[-2:] else None
    if op.target in (*_TIMES, *_OVER):
        for source, other in (op.args, op.args[::-1]) if op.target in _TIMES else (op.args,):
            times = number(makers, other)
            if times and math.isfinite(times) and _is_like(source, out):
                return source, times if op.target in _TIMES else 1 / times
    return None


def _factor_step(makers: Makers, op: Op) -> tuple[Value, float, Any] | None:
    """As `_plain_step`, for an operation that multiplies by a tensor, which comes last."""
    out = op.outputs[0]
    if op.target is aten.tanh_backward.default:
        return op.args[0], 1.0, op.args[1]
    if (chosen := choice(makers, op)) and chosen.fill == 0 and _is_like(chosen.source, out):
        return chosen.source, 1.0, (chosen.condition, chosen.when)
    if op.target in (aten.mul.Tensor, aten.native_dropout_backward.default) and len(op.inputs) == 2:
        source, noise, *rest = op.args
        kept = scaled(makers, noise)
        dropout = None if kept.flipped or kept.factors else _dropout(makers, kept.base)
        if dropout and _is_like(source, out) and noise.shape == out.shape:
            return source, math.prod(rest, start=kept.number), dropout
    return None


def _dropout(makers: Makers, kept: Value) -> Dropout | None:
    op = makers.get(kept)
    if op and op.target is aten._to_copy.default and op.args[0].dtype == torch.bool:
        return _dropout(makers, op.args[0])
    if not (op and op.target is aten.ge.Scalar and isinstance(op.args[1], float) and 0 < op.args[1] < 1):
        return None
    draw = makers.get(op.args[0])
    return Dropout(draw.args[0], op.args[1], kept.shape) if draw and draw.target is KEYED_UNIFORM else None


def _is_like(item: Any, out: Value) -> bool:
    return isinstance(item, Value) and (item.shape, item.dtype) == (out.shape, out.dtype)


def _is_cast(op: Op) -> bool:
    dtypes = (value.dtype for value in (*op.inputs, *op.outputs))
    return op.target is aten._to_copy.default and all(d.is_floating_point and d.itemsize > 1 for d in dtypes)


def _is_transposition(op: Op) -> bool:
    rank = len(op.outputs[0].shape)
    return op.target is aten.permute.default and list(op.args[1]) == [*range(rank - 2), rank - 1, rank - 2]


def _is_repetition(op: Op) -> bool:
    shape = op.outputs[0].shape
    return op.target is aten.expand.default and op.args[0].shape == (*shape[:-3], 1, *shape[-2:])
