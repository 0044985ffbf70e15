"""Cut a graph into sections of about a layer, between which tensors can come from the host and go to it."""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from potluck.compiler.passes.fold import base_of, free_and_fixed, is_product, with_views
from potluck.compiler.passes.training.dropping import cheapest_cuts
from potluck.ir.graph import Graph
from potluck.ir.ops import Block, Op, Value

# A section takes at most this part of all the weights and activations, or so many of the largest block.
_PARTS, _LAYERS = 64, 1.5
_TAIL = 0.125  # Work of less than this part of a block stays with the call that it follows.


def in_sections(graph: Graph, only: Collection[Value] | None = None) -> tuple[Graph, list[int]]:
    """The same graph, and the places among its operations at which a section begins.

    Cuts lie beside calls of blocks and before products, whose operands are in memory in any case. A view that
    crossed a cut would be copied, so each section makes its own. With `only`, sections are sized by those
    weights alone.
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
    """Each call of a block begins one. What lies between calls is cut where the fewest bytes cross."""
    reads = [{base for value in op.inputs if (base := base_of(value, free))} for op in ops]
    made = functools.cache(_made)
    loads = [
        sum(int(value.nbytes) for value in read if value in weights)
        + (made(op.target if _is_call(op) else op) if activations else 0)
        for op, read in zip(ops, reads, strict=True)
    ]
    layer = max((load for op, load in zip(ops, loads, strict=True) if _is_call(op)), default=0)
    most, crossing = max(sum(loads) // _PARTS, int(_LAYERS * layer)), _crossing(ops, reads)
    edges = sorted({0, *(place for place, op in enumerate(ops) if _is_call(op)), len(ops)})
    after = [
        a + 1
        for a, b in itertools.pairwise(edges)
        if _is_call(ops[a]) and sum(loads[a + 1 : b]) > _TAIL * layer
    ]
    for start, stop in itertools.pairwise(sorted([*edges, *after])):
        places = [start, *(i for i in range(start + 1, stop) if is_product(ops[i]))]
        parts = (min(most, sum(loads[a:b])) for a, b in itertools.pairwise([*places, stop]))
        cuts = cheapest_cuts([0, *itertools.accumulate(parts)], [1 + crossing[i] for i in places], most)
        yield from (ops[a:b] for a, b in itertools.pairwise([start, *(places[cut] for cut in cuts), stop]))


def _made(work: Op | Block) -> int:
    """The bytes of its products, which stand for all of its activations."""
    ops = work.ops if isinstance(work, Block) else [work]
    return sum(int(value.nbytes) for op in ops if is_product(op) for value in op.outputs)


def _crossing(ops: Sequence[Op], reads: Sequence[Collection[Value]]) -> list[int]:
    """Before each operation, the bytes that have been made and will be read."""
    last = {value: place for place, read in enumerate(reads) for value in read}
    change = [0] * (len(ops) + 1)
    for place, op in enumerate(ops):
        for value in op.outputs:
            change[place + 1] += int(value.nbytes)
            change[last.get(value, place) + 1] -= int(value.nbytes)
    return list(itertools.accumulate(change))


def _is_call(op: Op) -> bool:
    return type(op.target) is Block
