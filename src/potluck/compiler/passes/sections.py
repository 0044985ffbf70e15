"""Cut a graph into sections of about a layer, between which tensors can come from the host and go to it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from potluck.compiler.passes.fold import base_of, free_and_fixed, is_product, with_views
from potluck.ir.graph import Graph
from potluck.ir.ops import Block, Op, Value

_MOST = 128  # Sections, apart from the calls of blocks. Each costs a launch.


def in_sections(graph: Graph, only: Collection[Value] | None = None) -> tuple[Graph, list[int]]:
    """The same graph, and the places among its operations at which a section begins.

    A section begins with a call of a block or with a product, whose operands lie in memory in any case. A
    view that crossed a cut would be copied, so each section makes its own. With `only`, sections are for
    bringing in those weights, and the rest of the graph is not cut.
    """
    free, _ = free_and_fixed(replace(graph, ops=tuple(op for op in graph.ops if op.outputs)))
    fixed = [op for op in graph.ops if not op.outputs or op.outputs[0] not in free]
    returned = Op(None, graph.outputs, {}, ())  # Stands for the caller, who may be given views.
    ops: list[Op] = []
    cuts = []
    for section in _sections([*fixed, returned], free, graph.weights if only is None else only, only is None):
        cuts.append(len(ops))
        views: dict[Value, Value] = {}
        for op in with_views(section, free, set()):
            own = {value: replace(value) for value in op.outputs if value in free}
            if own or not views.keys().isdisjoint(op.inputs):
                op = op.reading(views, outputs=tuple(own.get(value, value) for value in op.outputs))
            ops.append(op)
            views |= own
    return replace(graph, ops=tuple(ops[:-1]), outputs=ops[-1].args), cuts[1:]


def _sections(
    ops: Sequence[Op], free: dict[Value, Op], weights: Collection[Value], activations: bool
) -> Iterator[Sequence[Op]]:
    """Each takes an equal part of the bytes that could travel, or else one call."""
    loads = []
    for op in ops:
        read = {base for value in op.inputs if (base := base_of(value, free)) and base in weights}
        made = op.outputs if activations and _is_heavy(op) else ()
        loads.append(sum(int(value.nbytes) for value in (*read, *made)))
    enough, start, taken = sum(loads) / _MOST, 0, 0.0
    for place, (op, load) in enumerate(zip(ops, loads, strict=True)):
        if load and taken > enough and _is_heavy(op):
            yield ops[start:place]
            start, taken = place, 0.0
        taken += load + enough * (type(op.target) is Block)
    yield ops[start:]


def _is_heavy(op: Op) -> bool:
    return type(op.target) is Block or (op.target is not None and is_product(op))
