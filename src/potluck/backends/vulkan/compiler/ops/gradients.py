"""Backward operations, and the forward ones that only training has. torch's decompositions do the rest.

A node that two dispatches read is stored, so whatever is cheaper to compute again is made by a function.
"""

from collections.abc import Sequence
from typing import Any

import torch

from potluck.backends.vulkan.compiler.nodes import (
    Node,
    arithmetic,
    checked,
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
from potluck.backends.vulkan.compiler.ops.reductions import quick_mean
from potluck.backends.vulkan.compiler.ops.rules import rule
from potluck.backends.vulkan.compiler.row_sums import RowSums
from potluck.ir.ops import Value
from potluck.ir.random import STEPS

_NO_REDUCTION, _MEAN = 0, 1
_LOWEST = torch.finfo(torch.float32).min

rule("threshold_backward")(lambda out, grad, x, threshold: where(compare("LE", x, threshold), 0.0, grad))
rule("native_dropout_backward")(lambda out, grad, kept, scale: grad * kept * scale)


@rule("potluck.keyed_uniform")
def keyed_uniform(out: Value, keys: Node, _: Any) -> Node:
    shape, word = out.shape, constant(0, torch.int64, out.shape)
    for axis, factor in zip(range(len(shape) - 1, 0, -1), STEPS, strict=False):
        if (
            shape[axis] != 1
        ):  # As a signed 32-bit number a factor takes one step less, and only 32 bits count.
            word += coordinate(shape, axis) * ((factor + 2**31) % 2**32 - 2**31)
    return step("UNIFORM", [keys.reshape([keys.numel, *[1] * (len(shape) - 1)]), word], torch.float32)


@rule("silu_backward")
def silu_backward(out: Value, grad: Node, x: Node) -> Node:
    sigmoid = real("QUICK_INVERSE", 1.0 + real("EXP", -x))
    return grad * sigmoid * (1.0 + x * (1.0 - sigmoid))


@rule("_safe_softmax")
def safe_softmax(out: Value, x: Node, axis: int, *_: Any) -> Node:
    """A row that is masked out altogether gives zeros."""
    weights = real("EXP", x - arithmetic("MAX", reduce("MAX", x, [axis]), _LOWEST))
    return weights * real("QUICK_INVERSE", arithmetic("MAX", reduce("ADD", weights, [axis]), 0.5))


@rule("_softmax_backward_data")
def softmax_backward(out: Value, grad: Node, y: Node, axis: int, *_: Any) -> Node:
    return y * (grad - reduce("ADD", grad * y, [axis]))


@rule("_log_softmax_backward_data")
def log_softmax_backward(out: Value, grad: Node, y: Node, axis: int, *_: Any) -> Node:
    return grad - real("EXP", y) * reduce("ADD", grad, [axis])


@rule("nll_loss_backward nll_loss2d_backward")
def negative_log_likelihood_backward(
    out: Value,
    grad: Node,
    x: Node,
    target: Node,
    weight: Node | None,
    reduction: int,
    ignored: int,
    total: Node,
) -> Node:
    """A comparison for each class, which fuses into the softmax's gradient, and no scatter into zeros."""
    axis = min(x.rank - 1, 1)
    rows = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    target = target.reshape(rows)
    scored = compare("NE", target, ignored)
    grad = grad.reshape(rows) if reduction == _NO_REDUCTION else grad / total if reduction == _MEAN else grad
    if weight:
        grad = grad * gather(weight, [checked(where(scored, target, 0), x.shape[axis], negative=False)])
    return where(compare("EQ", coordinate(x.shape, axis), target), where(scored, -grad, 0.0), 0.0)


@rule("embedding_dense_backward")
def embedding_backward(
    out: Value, grad: Node, index: Node, rows: int, padding: int, by_frequency: bool
) -> Node:
    require(not by_frequency and index.numel)
    operands = [grad.reshape([index.numel, out.shape[1]]), index.reshape([index.numel])]
    return node("kernel", operands, out.shape, out.dtype, lambda *views: RowSums(views, rows, padding))


@rule("native_layer_norm_backward")
def layer_norm_backward(
    out: Value, grad: Node, x: Node, shape: list[int], mean: Node, scale: Node, weight: Node | None, *_: Any
) -> tuple[Node, ...]:
    require(x.numel)
    rows, axes = range(x.rank - len(shape)), range(-len(shape), 0)
    normal, weighted = (x - mean) * scale, grad * weight if weight else grad
    of_input = (weighted - quick_mean(weighted, axes) - normal * quick_mean(weighted * normal, axes)) * scale
    return of_input, reduce("ADD", grad * ((x - mean) * scale), rows), reduce("ADD", grad, rows)


def _channels(x: Node) -> tuple[list[int], list[int]]:
    """The axes that a channel's statistics are over, and the shape that lines a vector up with channels."""
    require(x.numel)
    return [0, *range(2, x.rank)], [x.shape[1], *[1] * (x.rank - 2)]


def _batch_norm(x: Node, weight: Node | None, bias: Node | None, eps: float) -> tuple[Node, ...]:
    axes, shape = _channels(x)
    mean = quick_mean(x, axes)
    centred = x - mean
    variance = quick_mean(centred * centred, axes)
    scale = real("RSQRT", variance + eps)
    y = (x - mean) * scale
    y = y * weight.reshape(shape) if weight else y
    return y + bias.reshape(shape) if bias else y, mean, scale, variance


@rule("_native_batch_norm_legit.no_stats")
def batch_norm(
    out: Value, x: Node, weight: Node | None, bias: Node | None, training: bool, momentum: float, eps: float
) -> tuple[Node, ...]:
    return _batch_norm(x, weight, bias, eps)[:3]


@rule("_native_batch_norm_legit_functional")
def tracking_batch_norm(
    out: Value,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    old_mean: Node,
    old_variance: Node,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Node, ...]:
    count = x.numel // x.shape[1]
    require(training and count > 1)
    y, mean, scale, variance = _batch_norm(x, weight, bias, eps)
    new_mean = old_mean * (1 - momentum) + mean.reshape(old_mean.shape) * momentum
    unbiased = variance.reshape(old_mean.shape) * (count / (count - 1) * momentum)
    return y, mean, scale, new_mean, old_variance * (1 - momentum) + unbiased


@rule("native_batch_norm_backward")
def batch_norm_backward(
    out: Value,
    grad: Node,
    x: Node,
    weight: Node | None,
    running_mean: Node,
    running_variance: Node,
    mean: Node,
    scale: Node,
    training: bool,
    eps: float,
    *_: Any,
) -> tuple[Node, ...]:
    axes, shape = _channels(x)
    if not training:
        mean, scale = running_mean, real("RSQRT", running_variance + eps)
    mean, scale = mean.reshape(shape), scale.reshape(shape)
    of_weight, of_bias = reduce("ADD", grad * (x - mean), axes) * scale, reduce("ADD", grad, axes)
    if training:
        grad = grad - (of_bias + (x - mean) * scale * of_weight) * (x.shape[1] / x.numel)
    return grad * (scale * weight.reshape(shape) if weight else scale), of_weight, of_bias


@rule("unfold")
def unfold(out: Value, x: Node, axis: int, size: int, stride: int) -> Node:
    """Overlapping windows, as strides. A convolution's weight gradient reads its image through them."""
    require(x.shape)
    axis %= x.rank

    def strides(own: Sequence[int]) -> list[int]:
        return [*own[:axis], own[axis] * stride, *own[axis + 1 :], own[axis]]

    return x._move(out.shape, lambda view: view.restride(out.shape, strides(view.strides)))
