"""Sums and their kin, and the norms and softmax that are made of them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from potluck.backends.vulkan.compiler.nodes import (
    Node,
    compare,
    constant,
    coordinate,
    gather,
    node,
    real,
    reduce,
    require,
    step,
    where,
)
from potluck.backends.vulkan.compiler.ops.rules import rule
from potluck.ir.ops import Value

Axes = int | Sequence[int] | None
_SHORT = 1024  # Elements, whose every pair may be compared.


def _axes(x: Node, axes: Axes) -> Sequence[int]:
    """No axes means all of them."""
    return [axes] if isinstance(axes, int) else axes or range(x.rank)


def _length(x: Node, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes) if x.shape else 1


def _mean(x: Node, axes: Sequence[int]) -> Node:
    return reduce("ADD", x, axes) / _length(x, axes)


def quick_mean(x: Node, axes: Sequence[int]) -> Node:
    """For norms, which need no exact mean: the sum of 41 ones, times 1 / 41, is less than 1."""
    return reduce("ADD", x, axes) * (1 / _length(x, axes))


rule("sum.dim_IntList")(lambda out, x, axes, *_: reduce("ADD", x.to(out.dtype), _axes(x, axes)))
rule("prod.dim_int")(lambda out, x, axis, *_: reduce("MUL", x.to(out.dtype), [axis]))
rule("mean.dim")(lambda out, x, axes, *_: _mean(x.to(out.dtype), _axes(x, axes)))
rule("sum")(lambda out, x, *_: reduce("ADD", x.to(out.dtype), range(x.rank)))
rule("prod")(lambda out, x, *_: reduce("MUL", x.to(out.dtype), range(x.rank)))
rule("mean")(lambda out, x, *_: _mean(x.to(out.dtype), range(x.rank)))
rule("amax max")(lambda out, x, axes=None, *_: reduce("MAX", x, _axes(x, axes)))
rule("amin min")(lambda out, x, axes=None, *_: reduce("MIN", x, _axes(x, axes)))


@rule("any any.dim any.dims")
def any_true(out: Value, x: Node, axes: Axes = None, *_: Any) -> Node:
    return reduce("MAX", x.to(torch.bool), [] if axes == [] else _axes(x, axes)).retype(torch.bool)


def first_largest(x: Node, places: Node, axes: Sequence[int]) -> Node:
    """The lowest of `places` at which x is largest."""
    if x.dtype == torch.int64:
        return reduce("MIN", where(compare("EQ", x, reduce("MAX", x, axes)), places, 1 << 31), axes)
    # One pass over a key of the value and then the place, since a float computed twice may differ.
    low = (1 << 32) - 1
    order = step("ORDER", [x], torch.int64) if x.is_float else x
    return low - (reduce("MAX", order * (1 << 32) + (low - places), axes) & low)


@rule("argmax")
def argmax(out: Value, x: Node, axis: int | None, *_: Any) -> Node:
    if axis is None or not x.shape:
        x, axis = x.reshape([x.numel]), 0
    return first_largest(x, coordinate(x.shape, axis), [axis])


@rule("argmin")
def argmin(out: Value, x: Node, axis: int | None, *_: Any) -> Node:
    return argmax(out, -x if x.is_float else -1 - x, axis)


rule("max.dim")(lambda out, x, axis, _: (reduce("MAX", x, [axis]), argmax(out, x, axis)))
rule("min.dim")(lambda out, x, axis, _: (reduce("MIN", x, [axis]), argmin(out, x, axis)))


@rule("cumsum")
def cumulative(out: Value, x: Node, axis: int, dtype: Any, product: bool = False) -> Node:
    require(out.dtype != torch.bool)
    x = x.to(out.dtype)
    return node("scan", [x], x.shape, x.dtype, (axis % x.rank, product)) if x.shape else x


rule("cumprod")(partial(cumulative, product=True))


@rule("var.correction")
def variance(out: Value, x: Node, axes: Axes, correction: float | None, *_: Any) -> Node:
    axes = _axes(x, axes)
    centred = x - _mean(x, axes)
    return reduce("ADD", centred * centred, axes) / max(
        0, _length(x, axes) - (1 if correction is None else correction)
    )


@rule("_softmax")
def softmax(out: Value, x: Node, axis: int, *_: Any) -> Node:
    weights = real("EXP", x - reduce("MAX", x, [axis]))
    return weights * real("QUICK_INVERSE", reduce("ADD", weights, [axis]))


@rule("_log_softmax")
def log_softmax(out: Value, x: Node, axis: int, *_: Any) -> Node:
    shifted = x - reduce("MAX", x, [axis])
    return shifted - real("QUICK_LOG", reduce("ADD", real("EXP", shifted), [axis]))


def _affine(x: Node, weight: Node | None, bias: Node | None, shape: Sequence[int]) -> Node:
    x = x * weight.reshape(shape) if weight else x
    return x + bias.reshape(shape) if bias else x


def _standardized(x: Node, axes: Sequence[int], eps: float) -> tuple[Node, Node, Node]:
    require(x.numel)
    mean = quick_mean(x, axes)
    centred = x - mean
    scale = real("RSQRT", quick_mean(centred * centred, axes) + eps)
    return centred * scale, mean, scale


@rule("native_layer_norm")
def layer_norm(
    out: Value, x: Node, shape: list[int], weight: Node | None, bias: Node | None, eps: float
) -> tuple[Node, ...]:
    # Each result has nodes of its own, or one that training keeps would force the centred rows into memory.
    normal, mean, scale = (_standardized(x, range(-len(shape), 0), eps)[i] for i in range(3))
    return _affine(normal, weight, bias, shape), mean, scale


@rule("rms_norm")
def rms_norm(out: Value, x: Node, shape: list[int], weight: Node | None, eps: float | None) -> Node:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _affine(x * real("RSQRT", quick_mean(x * x, range(-len(shape), 0)) + eps), weight, None, shape)


@rule("native_group_norm")
def group_norm(
    out: Value,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Node, ...]:
    normal, mean, scale = _standardized(x.reshape([batch, groups, channels // groups, area]), [2, 3], eps)
    return _affine(normal, weight, bias, [groups, channels // groups, 1]), mean, scale


@rule("_native_batch_norm_legit_no_training")
def batch_norm(
    out: Value,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node,
    var: Node,
    momentum: float,
    eps: float,
) -> tuple[Node, ...]:
    shape = [x.shape[1], *[1] * (x.rank - 2)]
    scale = real("RSQRT", var + eps)
    unsaved = constant(0, torch.float32)
    return (
        _affine(x - mean.reshape(shape), scale * weight if weight else scale, bias, shape),
        unsaved,
        unsaved,
    )


@rule("topk")
def top(out: Value, x: Node, count: int, axis: int, largest: bool, _: bool) -> tuple[Node, Node]:
    """For short rows, such as a router's scores. An element's rank is how many others come before it."""
    require(x.is_float and largest and x.shape and axis % x.rank == x.rank - 1 and x.shape[-1] <= _SHORT)
    rows, length = math.prod(x.shape[:-1]), x.shape[-1]
    x, pairs, wanted = x.reshape([rows, length]), (rows, length, length), (rows, count, length)
    # Gathers read x from memory. Computed twice, a float might differ, and two elements share a rank.
    own, other = (
        step("ORDER", [gather(x, [coordinate(pairs, 0), coordinate(pairs, side)])], torch.int64) * length
        - coordinate(pairs, side)
        for side in (1, 2)
    )
    ranks = reduce("ADD", other > own, [2]).reshape([rows, 1, length])
    places = reduce("MAX", where(compare("EQ", ranks, coordinate(wanted, 1)), coordinate(wanted, 2), 0), [2])
    values = gather(x, [coordinate(places.shape, 0), places])
    return values.reshape(out.shape), places.reshape(out.shape)
