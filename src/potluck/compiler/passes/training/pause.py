"""Order a graph of both passes so that it can stop between them, with its activations left in memory."""

from collections.abc import Sequence
from dataclasses import replace

from potluck.compiler.passes.fold import free_and_fixed, with_views
from potluck.errors import CaptureError
from potluck.ir.bundle import BUNDLE
from potluck.ir.graph import Graph, Weight, readers
from potluck.ir.ops import Op, Value, aten


def with_pause(
    graph: Graph, tangents: int, results: int, stores: Sequence[Weight] | None
) -> tuple[Graph, int]:
    """The graph without its bundle, and how many of its operations are the forward pass.

    The last inputs are `tangents`. The bundle's first parts are `results`, which become the first outputs.
    The forward pass writes the other parts to `stores`, or with None, does not make them.
    """
    (bundle,) = [op for op in graph.ops if op.target is BUNDLE]
    parts = bundle.args[0][: results if stores is None else None]
    free, fixed = free_and_fixed(replace(graph, ops=tuple(op for op in graph.ops if op is not bundle)))
    forward = _needed(graph.ops, parts)
    late = graph.inputs[len(graph.inputs) - tangents :]
    if any(op.written for op in forward) or not readers(forward).keys().isdisjoint(late):
        raise CaptureError(
            "The model's forward pass cannot be told from its backward pass. Use potluck.train."
        )
    first, weights = set(forward), dict(graph.weights)
    homes = {weight: value for value, weight in weights.items()}
    # Views are made again, since whatever passes from one part to the other is copied to memory of its own.
    rest = [op for op in fixed if op not in first]
    ends = [_like(value, aten.clone.default, value) for value in graph.outputs[1:]]
    backward = list(with_views([*rest, *ends], free, set()))
    backward = _needed(backward, [op.outputs[0] for op in ends], writes=True)
    # All that is read of a changed tensor is read before any is written.
    read = readers(backward)
    old = {
        homes[w]: _like(homes[w], aten.clone.default, homes[w]) for w in stores or () if homes.get(w) in read
    }
    made = {value for op in forward for value in op.outputs if value not in free}
    copies, outputs = [], []
    for index, value in enumerate(parts):
        if index >= results or value not in made or value in outputs:
            copies.append(_like(value, aten.clone.default, value))
            value = copies[-1].outputs[0]
        outputs.append(value)
    writes = []
    for weight, value in zip(stores or (), outputs[results:], strict=True):
        weights[home := homes.get(weight) or Value(weight.source.name, weight.shape, weight.dtype)] = weight
        writes.append(_like(home, aten.copy_.default, home, value))
    new = {home: copy.outputs[0] for home, copy in old.items()}
    backward = _renamed(backward, new)
    ops = (*forward, *old.values(), *copies, *writes, *backward)
    outputs = [*outputs[:results], *(new[op.outputs[0]] for op in ends)]
    return Graph(graph.inputs, weights, ops, tuple(outputs)), len(ops) - len(backward)


def _needed(ops: Sequence[Op], values: Sequence[Value], writes: bool = False) -> list[Op]:
    needed, kept = set(values), []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs) or (writes and op.written):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def _renamed(ops: Sequence[Op], new: dict[Value, Value]) -> list[Op]:
    """With values of their own, which are added to `new`."""
    renamed = []
    for op in ops:
        renamed.append(op.reading(new, outputs=tuple(replace(value) for value in op.outputs)))
        new.update(zip(op.outputs, renamed[-1].outputs, strict=True))
    return renamed


def _like(model: Value, target: object, *args: Value) -> Op:
    return Op(target, args, {}, (replace(model),))
