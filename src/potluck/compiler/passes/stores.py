"""Turn a step's inputs and outputs into reads and writes of memory that stays on the device."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from potluck.ir.graph import Graph, Weight, prune, readers, substitute
from potluck.ir.ops import Op, Value, aten


def with_stores(
    graph: Graph, early: Sequence[Weight], adding: Collection[Weight], late: Sequence[Weight]
) -> Graph:
    """The outputs go to `early`, then to `late`. Those in `adding` are added to."""
    weights = dict(graph.weights)
    values = {weight: value for value, weight in weights.items()}

    def store(weight: Weight, value: Value) -> list[Op]:
        home = values.get(weight) or Value(str(weight.source), weight.shape, weight.dtype)
        weights[home] = weight
        ops = [_like(home, aten.add.Tensor, home, value)] if weight in adding else []
        return [*ops, _like(home, aten.copy_.default, home, ops[0].outputs[0] if ops else value)]

    # A gradient, which is an early one, is written as soon as it is made, so what it was made of can go.
    waiting: dict[Value, list[Op]] = {}
    for weight, value in zip(early, graph.outputs, strict=False):
        waiting.setdefault(value, []).extend(store(weight, value))
    ops = []
    for op in graph.ops:
        ops += [op, *(each for value in op.outputs for each in waiting.pop(value, ()))]
    ops += [op for rest in waiting.values() for op in rest]
    # A new value may be another buffer's old one, so all are read before any is written.
    reads = [_like(value, aten.clone.default, value) for value in graph.outputs[len(early) :]]
    ops += reads
    ops += [op for weight, read in zip(late, reads, strict=True) for op in store(weight, read.outputs[0])]
    return prune(Graph(graph.inputs, weights, tuple(ops), ()))


def with_loads(graph: Graph, homes: Mapping[Value, tuple[Weight, Weight]]) -> Graph:
    """Each of these inputs is copied from one weight, which is slow to read, to the other."""
    weights, loads = dict(graph.weights), {}
    for value, (source, home) in homes.items():
        pair = replace(value), replace(value)
        weights |= {pair[0]: home, pair[1]: source}
        loads[value] = Op(aten.copy_.default, pair, {}, (value,))
    used = readers(graph.ops)
    inputs = tuple(value for value in graph.inputs if value in used and value not in homes)
    return Graph(inputs, weights, (*loads.values(), *graph.ops), graph.outputs)


def fetching_for_the_host(graph: Graph, on_device: Callable[[Op], bool]) -> Graph:
    """The host's copy of a resident weight is stale, so an operation that falls back reads the device's."""
    ops: list[Op] = []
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
