"""Run an operation as soon as that frees more memory than its results take.

Autograd finishes one branch before it starts the next, so what the second reads waits through all the first.
"""

from collections.abc import Callable, Iterator, Sequence

from potluck.ir.builder import VIEWS
from potluck.ir.graph import is_random
from potluck.ir.ops import Op, Value


def freeing_early(ops: Sequence[Op], lasting: set[Value], nbytes: Callable[[Value], int]) -> list[Op]:
    """Reorders operations that do not write. `lasting` values are never freed."""
    views = {op.outputs[0]: op for op in ops if op.target in VIEWS}
    bases: dict[Value, Value] = {}
    for view, op in views.items():
        bases[view] = bases.get(op.inputs[0], op.inputs[0])
    lasting = {bases.get(value, value) for value in lasting}
    reads = {op: [*dict.fromkeys(bases.get(v, v) for v in op.inputs)] for op in ops if op.target not in VIEWS}
    waiting: dict[Value, list[Op]] = {}  # The readers that have yet to run.
    for op, values in reads.items():
        for value in values:
            waiting.setdefault(value, []).append(op)
    unmade = {value for op in ops for value in op.outputs}

    def frees(op: Op) -> bool:
        if getattr(op.target, "namespace", "") != "aten" or not unmade.isdisjoint(reads[op]) or is_random(op):
            return False
        freed = (value for value in reads[op] if len(waiting[value]) == 1 and value not in lasting)
        return sum(map(nbytes, freed)) > sum(map(nbytes, op.outputs))

    def with_views(op: Op) -> Iterator[Op]:
        for value in op.inputs:
            if value in unmade:
                yield from with_views(views[value])
        unmade.difference_update(op.outputs)
        yield op

    ordered: list[Op] = []
    for next_op in ops:
        ready = [next_op]
        while ready:
            if (op := ready.pop()).outputs[0] not in unmade:
                continue
            ordered += with_views(op)
            for value in reads.get(op, ()):
                waiting[value].remove(op)
            last = (waiting[v][0] for v in (*reads.get(op, ()), *op.outputs) if len(waiting.get(v, ())) == 1)
            ready += filter(frees, last)
    return ordered
