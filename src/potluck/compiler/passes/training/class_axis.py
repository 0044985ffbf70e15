"""Write `cross_entropy(logits.transpose(1, 2), labels)` as the loss of flattened rows, for `loss.py`."""

from potluck.ir.builder import Builder, begin_copy
from potluck.ir.graph import Graph
from potluck.ir.ops import Op, Value, aten

_SWAP = [0, 2, 1]
_NO_REDUCTION = 0


def with_classes_last(graph: Graph) -> Graph:
    if not any(op.target is aten.nll_loss2d_forward.default for op in graph.ops):
        return graph
    builder, new = begin_copy(graph)
    rules = {aten.nll_loss2d_forward.default: _loss, aten._log_softmax_backward_data.default: _gradient}
    for old in graph.ops:
        builder.module, builder.recomputed = old.module, old.recomputed
        outputs = rules[old.target](builder, old.reading(new)) if old.target in rules else None
        new.update(zip(old.outputs, outputs or builder.copy(old, new), strict=True))
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def _behind_view(builder: Builder, x: Value, target: object) -> Op | None:
    view = builder.maker.get(x)
    op = builder.maker.get(view.args[0]) if view and view.target is aten.view.default else None
    return op if op and op.target is target else None


def _flattened(builder: Builder, logs: Value, labels: Value) -> tuple[Value, Value] | None:
    """The log-probabilities as [rows, classes], if the logits were so before a transpose, and the labels."""
    softmax = _behind_view(builder, logs, aten._log_softmax.default)
    swap = softmax and builder.maker.get(softmax.args[0])
    if not (softmax and swap and swap.target is aten.permute.default and list(swap.args[1]) == _SWAP):
        return None
    batch, length, classes = swap.args[0].shape
    if softmax.args[1] != 1 or logs.shape != (batch, classes, 1, length):
        return None
    rows = builder.view(swap.args[0], (batch * length, classes))
    logs = builder.one(softmax.target, (rows, *softmax.args[1:]), rows.shape, logs.dtype)
    return logs, builder.view(labels, rows.shape[:1])


def _loss(builder: Builder, op: Op) -> tuple[Value, ...] | None:
    if not (flat := _flattened(builder, *op.args[:2])):
        return None
    out, shape = op.outputs[0], flat[1].shape if op.args[3] == _NO_REDUCTION else ()
    results = [(shape, out.dtype), ((), out.dtype)]
    loss, total = builder.emit(aten.nll_loss_forward.default, (*flat, *op.args[2:]), {}, results)
    return builder.view(loss, out.shape), total


def _gradient(builder: Builder, op: Op) -> tuple[Value, ...] | None:
    loss = _behind_view(builder, op.args[0], aten.nll_loss2d_backward.default)
    if not (loss and (flat := _flattened(builder, *loss.args[1:3]))):
        return None
    if builder.view(loss.args[1], op.args[1].shape) is not op.args[1]:
        return None
    (logs, labels), (out,), grad = flat, op.outputs, loss.args[0]
    grad = builder.view(grad, labels.shape) if loss.args[4] == _NO_REDUCTION else grad
    grad = builder.one(aten.nll_loss_backward.default, (grad, *flat, *loss.args[3:]), logs.shape, logs.dtype)
    grad = builder.one(op.target, (grad, logs, *op.args[2:]), logs.shape, out.dtype)
    return (builder.permute(builder.view(grad, [out.shape[axis] for axis in _SWAP]), _SWAP),)
