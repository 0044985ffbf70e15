"""Turn a step's inputs and outputs into reads and writes of memory that stays on the device."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from potluck.ir.graph import Graph, Weight, prune, readers
from potluck.ir.ops import Op, Value, aten


def storing_gradients(graph: Graph, gradients: Sequence[Weight], adding: Collection[Weight]) -> Graph:
    """The outputs after the first are written to these, or added to those in `adding`, and leave the graph.

    Each is written as soon as it is made, so that what it was made of can go.
    """
    weights = dict(graph.weights)
    waiting: dict[Value, list[Op]] = {}
    for weight, value in zip(gradients, graph.outputs[1:], strict=False):
        weights[home := Value(weight.source.name, weight.shape, weight.dtype)] = weight
        total = [_like(home, aten.add.Tensor, home, value)] if weight in adding else []
        store = _like(home, aten.copy_.default, home, total[0].outputs[0] if total else value)
        waiting.setdefault(value, []).extend([*total, store])
    ops = []
    for op in graph.ops:
        ops += [op, *(each for value in op.outputs for each in waiting.pop(value, ()))]
    ops += [op for rest in waiting.values() for op in rest]
    return prune(
        Graph(graph.inputs, weights, tuple(ops), (graph.outputs[0], *graph.outputs[1 + len(gradients) :]))
    )


def adding_gradients(graph: Graph) -> Graph:
    """Each of `storing_gradients`' writes adds. This works on blocks too, so it needs no second folding."""
    ops: list[Op] = []
    for op in graph.ops:
        if op.target is aten.copy_.default:
            ops.append(_like(op.args[0], aten.add.Tensor, *op.args))
            op = replace(op, args=(op.args[0], *ops[-1].outputs))
        ops.append(op)
    return replace(graph, ops=tuple(ops))


def storing_outputs(graph: Graph, targets: Sequence[Weight]) -> Graph:
    """The outputs are written to these at the end. No `Builder` may follow: it would drop the clones."""
    homes = {weight: value for value, weight in graph.weights.items()} if targets else {}
    written = {homes.get(w) or Value(w.source.name, w.shape, w.dtype): w for w in targets}
    # A new value may be another buffer's old one, so all are read before any is written.
    reads = [_like(value, aten.clone.default, value) for value in graph.outputs]
    stores = [
        _like(home, aten.copy_.default, home, *read.outputs)
        for home, read in zip(written, reads, strict=True)
    ]
    return Graph(graph.inputs, {**graph.weights, **written}, (*graph.ops, *reads, *stores), ())


def storing_first_output(graph: Graph, target: Weight) -> Graph:
    """It is written as soon as it is made, and leaves the graph."""
    first, *others = graph.outputs
    home = Value(target.source.name, target.shape, target.dtype)
    place = next((i + 1 for i, op in enumerate(graph.ops) if first in op.outputs), 0)
    ops = *graph.ops[:place], _like(home, aten.copy_.default, home, first), *graph.ops[place:]
    return Graph(graph.inputs, {**graph.weights, home: target}, ops, tuple(others))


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
    """The host's copy of a trained weight is stale, so an operation that falls back reads the device's."""
    ops: list[Op] = []
    for op in graph.ops:
        trained = [value for value in op.inputs if value in graph.weights and graph.weights[value].is_cache]
        if trained and not on_device(op):
            copies = {value: _like(value, aten.clone.default, value) for value in trained}
            ops += copies.values()
            op = op.reading({value: copy.outputs[0] for value, copy in copies.items()})
        ops.append(op)
    return Graph(graph.inputs, graph.weights, tuple(ops), graph.outputs)


def _like(model: Value, target: object, *args: Value) -> Op:
    return Op(target, args, {}, (Value(model.name, model.shape, model.dtype),))
