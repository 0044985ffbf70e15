"""Fold the ways in which models spell linear layers, norms, GELU and attention into one operation each.

A rule gets an operation whose inputs are already simplified, and returns its result or None.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from potluck.compiler.passes.attention.fuse import fuse_attention
from potluck.compiler.passes.experts import fuse_experts
from potluck.ir.builder import Builder, begin_copy
from potluck.ir.graph import Graph, readers
from potluck.ir.ops import Op, Value, aten

_MATMULS = (aten.addmm.default, aten.mm.default, aten.matmul.default)


def simplify(graph: Graph) -> Graph:
    graph = fuse_experts(fuse_attention(graph))
    builder, new = begin_copy(graph)
    read_by = readers(graph.ops)
    # Storing a weight transposed, or in slices, would store it twice if anything read it otherwise.
    transposable, sliceable = set(), set()
    for value in graph.weights.keys() - set(graph.outputs):
        ops = read_by.get(value, [])
        if all(op.target in _MATMULS and op.inputs.index(value) == len(op.args) - 1 for op in ops):
            transposable.add(new[value])
        if all(op.target is aten.slice.Tensor and _is_fixed_span(op) for op in ops):
            spans = sorted({op.args[1:4] for op in ops})
            if all(a[0] == b[0] and a[2] <= b[1] for a, b in itertools.pairwise(spans)):
                sliceable.add(new[value])
    for old in graph.ops:
        op = old.reading(new)
        args, builder.module = op.args, op.module
        if op.target in _MATMULS:
            result = _linear(builder, op, transposable)
        elif op.target is aten.slice.Tensor and args[0] in sliceable:
            result = builder.weight(builder.weights[args[0]].cut(args[1], ((args[2], args[3]),)))
        else:
            result = next(filter(None, (rule(builder, op) for rule in _RULES.get(op.target, ()))), None)
        new.update(zip(old.outputs, [result] if result else builder.copy(old, new), strict=True))
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def _is_fixed_span(op: Op) -> bool:
    return op.args[4] == 1 and all(isinstance(bound, int) for bound in op.args[2:4])


def _made(builder: Builder, value: Any, target: Any) -> tuple[Any, ...] | None:
    """The arguments of the operation that made a value, if that is a plain call of `target`."""
    op = builder.maker.get(value) if isinstance(value, Value) else None
    return (
        op.args if op and op.target is target and (not op.kwargs or target is aten._to_copy.default) else None
    )


def _linear(builder: Builder, op: Op, transposable: set[Value]) -> Value | None:
    *bias, x, matrix = op.args
    (out,) = op.outputs
    if op.kwargs or len(matrix.shape) != 2 or any(b.shape != matrix.shape[1:] for b in bias):
        return None
    if (flipped := _made(builder, matrix, aten.permute.default)) and flipped[0] in builder.weights:
        matrix = flipped[0]
    elif matrix in transposable and not builder.weights[matrix].cuts:
        matrix = builder.weight(replace(builder.weights[matrix], shape=matrix.shape[::-1], transposed=True))
    else:
        return None
    return builder.one(aten.linear.default, (x, matrix, *bias), out.shape, out.dtype)


def _rms_norm(builder: Builder, op: Op) -> Value | None:
    """weight * (x * rsqrt(mean(x ** 2, -1) + eps)), perhaps computed in fp32."""
    (out,) = op.outputs
    for weight, normed in (op.args, op.args[::-1]):
        if weight not in builder.weights or weight.shape != out.shape[-1:] or weight.dtype != out.dtype:
            continue
        product = _made(
            builder, (_made(builder, normed, aten._to_copy.default) or [normed])[0], aten.mul.Tensor
        )
        root = product and _made(builder, product[1], aten.rsqrt.default)
        total = root and _made(builder, root[0], aten.add.Tensor)
        mean = total and _made(builder, total[0], aten.mean.dim)
        if not (product and total and mean) or not isinstance(total[1], int | float):
            continue
        x = product[0]
        last = mean[1:] in (([-1], True), ([len(out.shape) - 1], True))
        if last and _made(builder, mean[0], aten.pow.Tensor_Scalar) == (x, 2) and x.dtype == torch.float32:
            x = x if x.dtype == out.dtype else (_made(builder, x, aten._to_copy.default) or [x])[0]
            if (x.shape, x.dtype, normed.dtype) == (out.shape, out.dtype, out.dtype):
                arguments = (x, list(weight.shape), weight, float(total[1]))
                return builder.one(aten.rms_norm.default, arguments, out.shape, out.dtype)
    return None


def _gelu(builder: Builder, op: Op) -> Value | None:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))"""

    def peel(value: Any, target: Any, constant: float) -> Any:
        args = _made(builder, value, target)
        return (
            args[0] if args and isinstance(args[1], int | float) and math.isclose(args[1], constant) else None
        )

    x = peel(op.args[0], aten.mul.Tensor, 0.5)
    tanh = _made(builder, peel(op.args[1], aten.add.Tensor, 1), aten.tanh.default)
    inner = tanh and _made(builder, peel(tanh[0], aten.mul.Tensor, math.sqrt(2 / math.pi)), aten.add.Tensor)
    if not (x and inner and inner[0] is x and x.dtype.is_floating_point):
        return None
    if peel(peel(inner[1], aten.mul.Tensor, 0.044715), aten.pow.Tensor_Scalar, 3) is not x:
        return None
    return builder.emit(aten.gelu.default, (x,), {"approximate": "tanh"}, [(x.shape, x.dtype)])[0]


def _times_one(builder: Builder, op: Op) -> Value | None:
    x, factor = op.args
    return x if isinstance(factor, int | float) and factor == 1 and x.dtype == op.outputs[0].dtype else None


def _grouped_heads(builder: Builder, op: Op) -> Value | None:
    """Attention reads each key-value head once, not a copy for each query head."""

    def unrepeated(x: Value) -> Value | None:
        merged = _made(builder, x, aten.view.default)
        spread = merged and _made(builder, merged[0], aten.expand.default)
        if not (merged and spread and len(x.shape) == 4 and len(merged[0].shape) == 5):
            return None
        batch, heads, repeats, length, width = merged[0].shape
        if spread[0].shape != (batch, heads, 1, length, width) or x.shape != (
            batch,
            heads * repeats,
            length,
            width,
        ):
            return None
        return builder.view(spread[0], (batch, heads, length, width))

    query, key, value, *rest = op.args
    if len(query.shape) != 4 or len(key.shape) != 4 or query.shape[1] != key.shape[1]:
        return None
    key, value = unrepeated(key), unrepeated(value)
    if key is None or value is None or key.shape[1] != value.shape[1]:
        return None
    (out,) = op.outputs
    options = {**op.kwargs, "enable_gqa": True}
    return builder.emit(op.target, (query, key, value, *rest), options, [(out.shape, out.dtype)])[0]


_RULES: dict[Any, tuple[Callable[[Builder, Op], Value | None], ...]] = {
    aten.mul.Tensor: (_times_one, _rms_norm, _gelu),
    aten.scaled_dot_product_attention.default: (_grouped_heads,),
}
