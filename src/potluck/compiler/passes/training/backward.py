"""Rewrite what autograd made where that takes more passes over memory than it needs."""

import math

import torch

from potluck.compiler.passes.attention.structure import apply, full
from potluck.ir.builder import Builder, begin_copy
from potluck.ir.graph import Graph
from potluck.ir.ops import Op, Value, aten

_IGNORED = -1


def simplify_backward(graph: Graph) -> Graph:
    builder, new = begin_copy(graph)
    for old in graph.ops:
        builder.module = old.module
        outputs = _RULES[old.target](builder, old.reading(new)) if old.target in _RULES else None
        new.update(zip(old.outputs, outputs or builder.copy(old, new), strict=True))
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def _made_by(builder: Builder, value: object, *targets: object) -> Op | None:
    op = builder.maker.get(value) if isinstance(value, Value) else None
    return op if op and op.target in targets else None


def _whole_slice(builder: Builder, op: Op) -> tuple[Value, ...] | None:
    return op.args[:1] if op.args[0].shape == op.outputs[0].shape else None


def _two_slices(builder: Builder, op: Op) -> tuple[Value, ...] | None:
    """The gradients of a tensor's two ends, as in rotary embeddings, are joined, not padded and added."""
    parts = [part for x in op.args if (part := _made_by(builder, x, aten.slice_backward.default))]
    for first, second in (parts, parts[::-1]) if len(parts) == 2 and not op.kwargs else ():
        (head, shape, axis, start, _, step), (tail, *rest, _, its_step) = first.args, second.args
        joins = [shape, axis, head.shape[axis]] == rest and head.shape[axis] + tail.shape[axis] == shape[axis]
        if joins and (start, step, its_step, head.dtype) == (0, 1, 1, tail.dtype):
            return (builder.cat([head, tail], axis % len(shape)),)
    return None


def _undone_factor(builder: Builder, op: Op) -> tuple[Value, ...] | None:
    """The gradients of fused attention already have the scale that autograd gives them."""
    widening = _made_by(builder, op.args[0], aten._to_copy.default)  # Under autocast.
    first = _made_by(builder, (widening or op).args[0], aten.mul.Tensor)
    if not (first and all(value.dtype.is_floating_point for value in (*first.inputs, *op.inputs))):
        return None
    factors = first.args[1], op.args[1]
    undone = all(type(factor) is float for factor in factors) and math.isclose(math.prod(factors), 1)
    return (builder.cast(first.args[0], op.outputs[0].dtype),) if undone else None


def _logits(builder: Builder, x: Value, class_weights: Value | None) -> Value | None:
    """The rows of which x is the log-softmax."""
    op = _made_by(builder, x, aten._log_softmax.default)
    plain = len(x.shape) == 2 and x.dtype == torch.float32 and x.numel and not class_weights
    return op.args[0] if op and plain and op.args[1] in (1, -1) and op.args[0].dtype == x.dtype else None


def _log_probabilities(builder: Builder, logits: Value, some: Value) -> Value:
    """Of `some` of each row's logits."""
    column = (logits.shape[0], 1)
    largest = builder.one(aten.amax.default, (logits, [1], True), column, logits.dtype)
    # Those for the sum differ from all others, or the device would store them for the backward pass.
    lowered = apply(builder, aten.add.Tensor, logits, apply(builder, aten.neg.default, largest))
    terms = apply(builder, aten.exp.default, lowered)
    total = builder.one(aten.sum.dim_IntList, (terms, [1], True), column, logits.dtype)
    shifted = apply(builder, aten.sub.Tensor, some, largest)
    return apply(builder, aten.sub.Tensor, shifted, apply(builder, aten.log.default, total))


def _one_class(builder: Builder, logits: Value, labels: Value, ignored: int) -> tuple[Value, Value]:
    """Each label's log-probability as a column, and labels that choose it or are `_IGNORED`."""
    column, labels = (logits.shape[0], 1), builder.cast(labels, torch.int64)
    scored = apply(builder, aten.ne.Scalar, labels, ignored, dtype=torch.bool)
    zero, skipped = (full(builder, (1,), number, torch.int64) for number in (0, _IGNORED))
    index = builder.view(apply(builder, aten.where.self, scored, labels, zero), column)
    chosen = builder.one(aten.gather.default, (logits, 1, index), column, logits.dtype)
    return _log_probabilities(builder, logits, chosen), apply(builder, aten.where.self, scored, zero, skipped)


def _cross_entropy(builder: Builder, op: Op) -> tuple[Value, ...] | None:
    """The loss needs one log-probability of each row, so the others are never stored."""
    x, labels, class_weights, reduction, ignored = op.args
    if not (logits := _logits(builder, x, class_weights)):
        return None
    arguments = (*_one_class(builder, logits, labels, ignored), None, reduction, _IGNORED)
    return builder.emit(op.target, arguments, {}, [(value.shape, value.dtype) for value in op.outputs])


def _cross_entropy_backward(builder: Builder, op: Op) -> tuple[Value, ...] | None:
    """A row's gradient is a number times 1 at its label, less the probabilities. That takes no sum."""
    loss = _made_by(builder, op.args[0], aten.nll_loss_backward.default)
    if not (loss and loss.args[1] is op.args[1]):
        return None
    grad, x, labels, class_weights, reduction, ignored, total = loss.args
    if not (logits := _logits(builder, x, class_weights)):
        return None
    rows, classes = logits.shape
    arguments = (grad, *_one_class(builder, logits, labels, ignored), None, reduction, _IGNORED, total)
    factors = builder.one(loss.target, arguments, (rows, 1), x.dtype)
    (every,) = builder.emit(
        aten.arange.start_step, (0, classes, 1), {"dtype": torch.int64}, [((classes,), torch.int64)]
    )
    every, labels = builder.view(every, (1, classes)), builder.view(labels, (rows, 1))
    ones = builder.cast(apply(builder, aten.eq.Tensor, every, labels, dtype=torch.bool), x.dtype)
    probabilities = apply(builder, aten.exp.default, _log_probabilities(builder, logits, logits))
    # The clamp changes nothing, but it shows `magnitudes.py` a bound.
    errors = apply(
        builder, aten.clamp.default, apply(builder, aten.sub.Tensor, ones, probabilities), -1.0, 1.0
    )
    return (apply(builder, aten.mul.Tensor, errors, factors),)


_RULES = {
    aten.slice_backward.default: _whole_slice,
    aten.add.Tensor: _two_slices,
    aten.mul.Scalar: _undone_factor,
    aten.nll_loss_forward.default: _cross_entropy,
    aten._log_softmax_backward_data.default: _cross_entropy_backward,
}
