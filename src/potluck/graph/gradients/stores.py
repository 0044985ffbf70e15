"""Turn a graph's gradients and new buffers from outputs into writes to memory that stays on the device."""

from collections.abc import Callable, Collection, Sequence

from potluck.backends.interface import Op, Value, aten
from potluck.graph.ir import Graph, Weight, prune, substitute


def with_stores(
    graph: Graph, gradients: Sequence[Weight], adding: Collection[Weight], changed: Sequence[Weight]
) -> Graph:
    """The outputs after the first go to `gradients`, then to `changed`. Those in `adding` are added to."""
    weights = dict(graph.weights)
    values = {weight: value for value, weight in weights.items()}

    def store(weight: Weight, value: Value) -> list[Op]:
        home = values.get(weight) or Value(str(weight.source), weight.shape, weight.dtype)
        weights[home] = weight
        ops = [_like(home, aten.add.Tensor, home, value)] if weight in adding else []
        return [*ops, _like(home, aten.copy_.default, home, ops[0].outputs[0] if ops else value)]

    # A gradient is written as soon as it is made, so what it was made of can go.
    waiting: dict[Value, list[Op]] = {}
    for weight, value in zip(gradients, graph.outputs[1:], strict=False):
        waiting.setdefault(value, []).extend(store(weight, value))
    ops = []
    for op in graph.ops:
        ops += [op, *(each for value in op.outputs for each in waiting.pop(value, ()))]
    ops += [op for rest in waiting.values() for op in rest]
    # A new value may be another buffer's old one, so all are read before any is written.
    reads = [_like(value, aten.clone.default, value) for value in graph.outputs[1 + len(gradients) :]]
    ops += reads
    ops += [op for weight, read in zip(changed, reads, strict=True) for op in store(weight, read.outputs[0])]
    return prune(Graph(graph.inputs, weights, tuple(ops), graph.outputs[:1]))


def fetching_for_the_host(graph: Graph, on_device: Callable[[Op], bool]) -> Graph:
    """The host's copy of a resident weight is stale, so an operation that falls back reads the device's."""
    ops = []
    for op in graph.ops:
        resident = [value for value in op.inputs if value in graph.weights and graph.weights[value].is_cache]
        if resident and not on_device(op):
            copies = {value: _like(value, aten.clone.default, value) for value in resident}
            new = {value: copy.outputs[0] for value, copy in copies.items()}
            args, kwargs = substitute((op.args, dict(op.kwargs)), lambda value: new.get(value, value))  # noqa: B023
            ops += copies.values()
            op = Op(op.target, args, kwargs, op.outputs, op.module)
        ops.append(op)
    return Graph(graph.inputs, graph.weights, tuple(ops), graph.outputs)


def _like(model: Value, target: object, *args: Value) -> Op:
    return Op(target, args, {}, (Value(model.name, model.shape, model.dtype),))
