"""Find a cross-entropy over the logits of a wide linear layer, and make it `linear_cross_entropy`.

The layer is read backwards from the log-softmax. Its gradients are found by following autograd's operations
forwards from that one's, to the products and sums that they end in. If anything else reads the logits or
their gradient, they must exist whole, and the loss stays as it is.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from potluck.compiler.passes.attention.structure import apply, full
from potluck.compiler.passes.training.class_axis import with_classes_last
from potluck.ir.builder import Builder, begin_copy
from potluck.ir.graph import Graph, readers
from potluck.ir.ops import Op, Value, aten
from potluck.weights import cross_entropy
from potluck.weights.cross_entropy import LINEAR_CROSS_ENTROPY, LINEAR_CROSS_ENTROPY_BACKWARD, gradient_shapes

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_TIMES, _OVER = (aten.mul.Tensor, aten.mul.Scalar), (aten.div.Tensor, aten.div.Scalar)
_ROW_MOVES = (aten.view.default, aten.slice.Tensor, aten.slice_backward.default)
_IGNORED = -1
_MEAN, _SUM = 1, 2  # torch's numbers for reductions.
_Rule = Callable[[Builder, dict[Value, Value], Op], tuple[Value, ...]]


class _Unknown(Exception):
    """The operations are not those of a linear layer and its cross-entropy."""


class _Term(NamedTuple):
    product: Op  # Its last two arguments are the input and the transposed weight.
    moves: tuple[Op, ...] = ()  # What then reshapes and drops rows.
    scale: float = 1.0


@dataclass(frozen=True)
class _Layer:
    terms: tuple[_Term, ...] = ()
    biases: tuple[tuple[Value, float], ...] = ()  # Each with its scale.
    cap: float = 0.0

    def times(self, factor: float) -> "_Layer":
        if self.cap:
            return replace(self, cap=self.cap * factor)
        terms = tuple(term._replace(scale=term.scale * factor) for term in self.terms)
        return _Layer(terms, tuple((bias, scale * factor) for bias, scale in self.biases))


class _End(NamedTuple):
    """An operation that reduces the logits' gradient, and which of the backward results it is."""

    op: Op
    place: int
    moves: tuple[Op, ...]
    factor: float
    transposed: bool = False


def fuse_losses(graph: Graph) -> Graph:
    graph = with_classes_last(graph)
    makers, read_by = {value: op for op in graph.ops for value in op.outputs}, readers(graph.ops)
    losses = []
    for op in graph.ops:
        if op.target is aten.nll_loss_forward.default:
            try:
                losses.append(_Loss(op, makers, read_by))
            except _Unknown:
                continue
    while losses:
        fused, left = _rewritten(graph, losses)
        if not left:
            return fused
        losses = [loss for loss in losses if loss not in left]
    return graph


def _rewritten(graph: Graph, losses: list["_Loss"]) -> tuple[Graph, Collection["_Loss"]]:
    """Also the losses whose logits are still needed."""
    builder, new = begin_copy(graph)
    rules = {op: rule for loss in losses for op, rule in loss.rules().items()}
    for op in graph.ops:
        builder.module, builder.recomputed = op.module, op.recomputed
        outputs = rules[op](builder, new, op) if op in rules else builder.copy(op, new)
        new.update(zip(op.outputs, outputs, strict=True))
    fused = builder.graph(graph.inputs, [new[value] for value in graph.outputs])
    made = {value for op in fused.ops for value in op.outputs}
    return fused, [
        loss for loss in losses if any(new[term.product.outputs[0]] in made for term in loss.layer.terms)
    ]


def _factor(op: Op) -> float | None:
    """If the operation only multiplies its first argument by a number, or changes its precision."""
    x, *rest = op.args
    if not (isinstance(x, Value) and x.dtype in _FLOATS and op.outputs[0].dtype in _FLOATS):
        return None
    if op.target is aten._to_copy.default:
        return 1.0
    if op.target in (*_TIMES, *_OVER) and type(rest[0]) in (int, float) and rest[0]:
        return float(rest[0]) if op.target in _TIMES else 1 / rest[0]
    return None


def _moves_rows(op: Op) -> bool:
    """Whether it leaves the last axis alone."""
    return op.target in _ROW_MOVES and op.args[0].shape[-1:] == op.outputs[0].shape[-1:]


def _moved(builder: Builder, x: Value, moves: tuple[Op, ...]) -> Value:
    """x, whose rows have another width, after the same moves."""
    for op in moves:
        shape, (_, *rest) = (*op.outputs[0].shape[:-1], x.shape[-1]), op.args
        if op.outputs[0].shape != op.args[0].shape:
            rest = rest if op.target is aten.slice.Tensor else [list(shape), *rest[1:]]
            (x,) = builder.call(op.target, (x, *rest), {}, [(shape, x.dtype)])
    return x


def _times(builder: Builder, x: Value, factor: float) -> Value:
    return x if math.isclose(factor, 1) else apply(builder, aten.mul.Tensor, x, factor)


def _scale(builder: Builder, factor: float) -> Value | None:
    return None if math.isclose(factor, 1) else full(builder, (), factor, torch.float32)


class _Loss:
    """One `nll_loss_forward`, with the layer before it and the gradients after it."""

    def __init__(self, loss: Op, makers: dict[Value, Op], read_by: dict[Value, list[Op]]) -> None:
        self._makers, self._read_by, self._loss = makers, read_by, loss
        logs, self._labels, self._class_weights, reduction, self._ignored = loss.args
        # Under class weights a mean is over the labels' weights, so it is made as a sum, and then divided.
        self._divides = bool(self._class_weights) and reduction == _MEAN
        self._reduction = _SUM if self._divides else reduction
        self._softmax = softmax = self._made(logs, aten._log_softmax.default)
        if len(logs.shape) != 2 or softmax.args[1] not in (1, -1) or not logs.numel:
            raise _Unknown
        self._rows, self._classes = logs.shape
        if type(self._classes) is not int or self._classes <= cross_entropy.CLASSES_AT_ONCE:
            raise _Unknown
        self.layer = self._layer(softmax.args[0])
        self._sum = self._reader(logs, aten.sum.dim_IntList)
        if not self.layer.terms or (self._sum and not self._smooths(self._sum)):
            raise _Unknown
        self._ends: list[_End] = []
        self._backward = self._reader(logs, aten._log_softmax_backward_data.default)
        if self._backward:
            self._grad, self._grad_of_sums = self._gradients(self._backward.args[0])
            self._follow(self._backward.outputs[0], (), 1 / (self.layer.cap or 1), bool(self.layer.cap))
        if len({end.place for end in self._ends}) < len(self._ends):
            raise _Unknown
        # A frozen layer's one gradient comes with the loss, so its logits are made only once.
        self._at_once = not self._sum and {end.place for end in self._ends} == {0}

    def _made(self, value: Any, target: Any) -> Op:
        op = self._makers.get(value) if isinstance(value, Value) else None
        if not op or op.target is not target:
            raise _Unknown
        return op

    def _reader(self, value: Value, target: Any) -> Op | None:
        return next((op for op in self._read_by.get(value, ()) if op.target is target), None)

    def _layer(self, x: Any) -> _Layer:
        if not isinstance(x, Value) or x.shape[-1:] != (self._classes,) or x.dtype not in _FLOATS:
            raise _Unknown
        op = self._makers.get(x)
        if op and op.target in (aten.mm.default, aten.addmm.default) and not op.kwargs:
            biases = [self._layer(bias).biases for bias in op.args[:-2]]
            if not all(biases):
                raise _Unknown
            return _Layer((_Term(op),), sum(biases, ()))
        if x.numel == self._classes and not (op and _moves_rows(op)):
            return _Layer(biases=((x, 1.0),))
        if op and _moves_rows(op):
            layer = self._layer(op.args[0])
            return replace(layer, terms=tuple(t._replace(moves=(*t.moves, op)) for t in layer.terms))
        if op and (factor := _factor(op)):
            return self._layer(op.args[0]).times(factor)
        if op and op.target in (aten.tanh.default, aten.add.Tensor) and not op.kwargs:
            first, *others = parts = list(map(self._layer, op.args))
            if not any(part.cap for part in parts):
                if not others:
                    return replace(first, cap=1.0)
                if all(arg.shape == x.shape for arg, part in zip(op.args, parts, strict=True) if part.terms):
                    return _Layer(first.terms + others[0].terms, first.biases + others[0].biases)
        raise _Unknown

    def _smooths(self, total: Op) -> bool:
        """Whether the sum is torch's for label smoothing, which leaves ignored rows out."""
        op = total
        for target in (aten.neg.default, aten.masked_fill.Scalar):
            op, *others = self._read_by.get(op.outputs[0], [op])
            if others or op.target is not target:
                return False
        hidden = self._made(op.args[1], aten.eq.Scalar).args == (self._labels, self._ignored)
        return hidden and total.args[1:] == ([1],)

    def _gradients(self, grad: Value) -> tuple[Op, Value | None]:
        """The `nll_loss_backward` that the log-probabilities' gradient comes from, and smoothing's column."""
        column = None
        if self._sum:
            spread, grad = self._made(grad, aten.add.Tensor).args
            column = self._made(spread, aten.expand.default).args[0]
        op = self._made(grad, aten.nll_loss_backward.default)
        if op.args[1:6] != self._loss.args or (column and column.shape != (self._rows, 1)):
            raise _Unknown
        return op, column

    def _follow(self, d: Value, moves: tuple[Op, ...], factor: float, capped: bool) -> None:
        """Note the ends that read d. Once it has passed the cap, it is z's gradient times `factor`."""
        for op in self._read_by.get(d, ()):
            out = op.outputs[0]
            if _moves_rows(op):
                self._follow(out, (*moves, op), factor, capped)
            elif own := _factor(op):
                self._follow(out, moves, factor * own, capped)
            elif op.target is aten.tanh_backward.default and capped and op.args[0] is d:
                self._follow(out, moves, factor, False)
            elif capped:
                raise _Unknown
            elif op.target is aten.sum.dim_IntList and out.numel == self._classes:
                self._ends.append(_End(op, 2 * len(self.layer.terms), (), factor))
            elif op.target is aten.permute.default and len(d.shape) == 2:
                self._ends += [self._end(each, out, True, (), factor) for each in self._read_by[out]]
            else:
                self._ends.append(self._end(op, d, False, moves, factor))

    def _end(self, op: Op, d: Value, flipped: bool, moves: tuple[Op, ...], factor: float) -> _End:
        """A product of d, or if `flipped` of its transpose, with a term's weight or input."""
        if op.target is not aten.mm.default:
            raise _Unknown
        a, b = op.args
        for place, term in enumerate(self.layer.terms):
            x, matrix = term.product.args[-2:]
            if a is d and not flipped and self._are_transposes(b, matrix):
                return _End(op, place, moves, factor)
            if (a, b) == (d, x) if flipped else (b is d and self._are_transposes(a, x)):
                return _End(op, len(self.layer.terms) + place, (), factor, transposed=not flipped)
        raise _Unknown

    def _are_transposes(self, a: Value, b: Value) -> bool:
        pairs = ((self._makers.get(a), b), (self._makers.get(b), a))
        return any(op and op.target is aten.permute.default and op.args[0] is x for op, x in pairs)

    def rules(self) -> dict[Op, _Rule]:
        """What to write in the place of each of the loss's operations. The rest are then not needed."""
        rules: dict[Op, _Rule] = {end.op: self._write_end for end in self._ends}
        rules[self._loss] = self._write_loss
        if self._sum:
            rules[self._sum] = self._write_sum
        return rules

    def _arguments(self, builder: Builder, new: dict[Value, Value]) -> tuple[Any, ...]:
        terms, bias = self.layer.terms, None
        for part, scale in self.layer.biases:
            part = builder.cast(builder.view(new[part], (self._classes,)), torch.float32)
            part = _times(builder, part, scale)
            bias = apply(builder, aten.add.Tensor, bias, part) if bias else part
        return (
            [_moved(builder, new[term.product.args[-2]], term.moves) for term in terms],
            [builder.permute(new[term.product.args[-1]], (1, 0)) for term in terms],
            [""] * len(terms),
            [_scale(builder, term.scale) for term in terms],
            bias,
            self.layer.cap,
            builder.cast(new[self._labels], torch.int64),
            self._ignored,
        )

    def _forward(self, builder: Builder, new: dict[Value, Value]) -> tuple[Value, ...]:
        builder.module, builder.recomputed = self._loss.module, self._loss.recomputed
        arguments = self._arguments(builder, new)
        shapes = [(self._rows,)] * (3 if self._sum else 2) + [arguments[0][0].shape] * self._at_once
        results = [(shape, torch.float32) for shape in shapes]
        return builder.emit(LINEAR_CROSS_ENTROPY, (*arguments, bool(self._sum), self._at_once), {}, results)

    def _one_class(self, builder: Builder, new: dict[Value, Value]) -> tuple[Any, ...]:
        """The arguments of the same loss over one class, which is each row's label."""
        scored = apply(builder, aten.ne.Scalar, new[self._labels], self._ignored, dtype=torch.bool)
        zero, skipped = (full(builder, (1,), number, torch.int64) for number in (0, _IGNORED))
        column = builder.view(self._forward(builder, new)[0], (self._rows, 1))
        labels = apply(builder, aten.where.self, scored, zero, skipped)
        if self._class_weights:
            column = apply(builder, aten.mul.Tensor, column, self._row_weights(builder, new))
        return column, labels, None, self._reduction, _IGNORED

    def _row_weights(self, builder: Builder, new: dict[Value, Value]) -> Value:
        """A column with the weight of each row's class, and 0 for a row that is ignored."""
        labels, weights = new[self._labels], builder.cast(new[self._class_weights], torch.float32)
        scored = apply(builder, aten.ne.Scalar, labels, self._ignored, dtype=torch.bool)
        classes = apply(builder, aten.where.self, scored, labels, full(builder, (1,), 0, labels.dtype))
        arguments = weights, 0, builder.cast(classes, torch.int64)
        own = builder.one(aten.index_select.default, arguments, labels.shape, torch.float32)
        return builder.view(apply(builder, aten.mul.Tensor, scored, own), (self._rows, 1))

    def _write_loss(self, builder: Builder, new: dict[Value, Value], op: Op) -> tuple[Value, ...]:
        results = [(value.shape, torch.float32) for value in op.outputs]
        self._wide = builder.emit(op.target, self._one_class(builder, new), {}, results)
        if self._divides:
            total = builder.one(aten.sum.default, (self._row_weights(builder, new),), (), torch.float32)
            self._wide = apply(builder, aten.div.Tensor, self._wide[0], total), total
        return tuple(builder.cast(x, like.dtype) for x, like in zip(self._wide, op.outputs, strict=True))

    def _write_sum(self, builder: Builder, new: dict[Value, Value], op: Op) -> tuple[Value, ...]:
        return (builder.cast(self._forward(builder, new)[2], op.outputs[0].dtype),)

    def _write_end(self, builder: Builder, new: dict[Value, Value], op: Op) -> tuple[Value, ...]:
        (end,), (out,) = [end for end in self._ends if end.op is op], op.outputs
        _, normalizers, *rest = self._forward(builder, new)
        given = builder.cast(new[self._grad.args[0]], torch.float32)
        given = apply(builder, aten.div.Tensor, given, self._wide[1]) if self._divides else given
        arguments = (given, *self._one_class(builder, new), self._wide[1])
        grad = builder.one(self._grad.target, arguments, (self._rows, 1), torch.float32)
        if self._class_weights:
            grad = apply(builder, aten.mul.Tensor, grad, self._row_weights(builder, new))
        if self._at_once:
            result = _times(builder, apply(builder, aten.mul.Tensor, grad, rest[0]), end.factor)
        else:
            columns = [grad, self._grad_of_sums and builder.cast(new[self._grad_of_sums], torch.float32)]
            gradients = [column and builder.view(column, (self._rows,)) for column in columns]
            layer, wanted = self._arguments(builder, new), [each.place for each in self._ends]
            factors = [_scale(builder, each.factor) for each in self._ends]
            dtypes = [each.op.outputs[0].dtype for each in self._ends]
            shapes = gradient_shapes([x.shape for x in layer[0]], self._classes)
            result = builder.emit(
                LINEAR_CROSS_ENTROPY_BACKWARD,
                (*layer, normalizers, *gradients, wanted, factors, dtypes),
                {},
                [(shapes[place], dtype) for place, dtype in zip(wanted, dtypes, strict=True)],
            )[wanted.index(end.place)]
        result = builder.cast(result, out.dtype)
        result = builder.permute(result, (1, 0)) if end.transposed else _moved(builder, result, end.moves)
        return (builder.view(result, out.shape),)
