"""Turn a graph's repeated layers into calls of one block, so that later passes and backends see one layer.

Repeats are found in the operations alone: a layer need not be a module, and the backward pass folds too.
What crosses a block's edge must lie in memory, so edges go where that costs nothing, and views do not cross
them: a view is made again in each block that reads it.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from potluck import torch_private
from potluck.ir.builder import VIEWS, frozen, signature
from potluck.ir.graph import Graph, is_random
from potluck.ir.ops import IN_PLACE, Block, Op, Value, aten

_SHORTEST = 8  # Operations in a block, without its views.
_WORTH_FOLDING = 16  # Operations that a block must spare the later passes.
_FILLS = (aten.full.default, aten.scalar_tensor.default)
_TINY = 256  # Elements.
_SHARED = 4  # Readers.
_PRODUCTS = ("linear", "mm", "matmul", "conv", "attention")


def fold(graph: Graph, typical: Callable[[Any], Any]) -> Graph:
    """`typical` gives a number for a size, to compare the places where an edge could go."""
    free, ops = free_and_fixed(graph)
    ops = _shared_first(graph, ops, free)
    layers = _Layers(graph, ops, free, typical)
    calls = {
        span.start: (span, found) for span in layers.repeats(0, len(ops)) if (found := layers.block(span))
    }
    counts = Counter(block for _, (block, _, _) in calls.values())
    if max(counts.values(), default=0) < 2:
        return graph
    folded: list[Op] = []
    made: set[Op] = set()
    start = 0
    while start < len(ops):
        if start in calls and counts[calls[start][1][0]] > 1:
            span, (block, inputs, outputs) = calls[start]
            folded.append(Op(block, inputs, {}, outputs))
            start, made = span.stop, set()
        else:
            folded += with_views([ops[start]], free, made)
            start += 1
    for value in graph.outputs:
        folded += _views_of(value, free, made)
    return _with_distinct_values(replace(graph, ops=tuple(folded)))


def free_and_fixed(graph: Graph) -> tuple[dict[Value, Op], list[Op]]:
    """Views and fills take no work and no memory, so they may be repeated anywhere. The rest are fixed."""
    free: dict[Value, Op] = {}
    strided: set[Value] = set()
    for op in (op for op in graph.ops if op.outputs):  # A block that only stores has none.
        out = op.outputs[0]
        if op.target is aten.view.default and op.args[0] in strided:
            if _long(op.args[0]) == _long(out):  # Any other reshaping of a strided view may have to copy.
                free[out] = op
                strided.add(out)
        elif op.target in _FILLS or op.target is aten.view.default:
            free[out] = op
        elif (op.target in VIEWS or op.target is aten.unfold.default) and out.shape:
            # One element of a table, such as a layer's random key, is passed in: its index differs.
            free[out] = op
            strided.add(out)
    return free, [op for op in graph.ops if not op.outputs or op.outputs[0] not in free]


def _long(value: Value) -> list[Any]:
    return [size for size in value.shape if size != 1]


def base_of(value: Value, free: dict[Value, Op]) -> Value | None:
    """What a value is a view of. None for a fill."""
    while value in free:
        if not free[value].inputs:
            return None
        value = free[value].inputs[0]
    return value


def _shared_first(graph: Graph, ops: list[Op], free: dict[Value, Op]) -> list[Op]:
    """Masks, positions and random keys go first. Inside the first layer, they would make it differ."""
    reads = {op: [base for value in op.inputs if (base := base_of(value, free))] for op in ops}
    readers = Counter(value for values in reads.values() for value in values)
    known, candidates = set(graph.inputs), []
    for op in ops:
        if known.issuperset(reads[op]) and not (is_random(op) or op.target in IN_PLACE):
            known.update(op.outputs)
            candidates.append(op)
    early: set[Op] = set()
    needed: set[Value] = set()
    for op in reversed(candidates):
        out = op.outputs[0]
        tiny = isinstance(out.numel, int) and out.numel <= _TINY
        if tiny or (readers[out] >= _SHARED and not op.recomputed) or not needed.isdisjoint(op.outputs):
            early.add(op)
            needed.update(reads[op])
    return sorted(ops, key=lambda op: op not in early)


def _views_of(value: Value, free: dict[Value, Op], made: set[Op]) -> Iterator[Op]:
    if (op := free.get(value)) and op not in made:
        made.add(op)
        for earlier in op.inputs:
            yield from _views_of(earlier, free, made)
        yield op


def with_views(ops: Sequence[Op], free: dict[Value, Op], made: set[Op]) -> Iterator[Op]:
    for op in ops:
        for value in op.inputs:
            yield from _views_of(value, free, made)
        yield op


def _with_distinct_values(graph: Graph) -> Graph:
    """A view that was made again on each side of a call gets a value of its own each time."""
    new: dict[Value, Value] = {}
    ops = []
    for op in graph.ops:
        ops.append(op.reading(new, outputs=tuple(replace(value) for value in op.outputs)))
        new.update(zip(op.outputs, ops[-1].outputs, strict=True))
    return replace(graph, ops=tuple(ops), outputs=tuple(new.get(value, value) for value in graph.outputs))


class _Layers:
    def __init__(
        self, graph: Graph, ops: list[Op], free: dict[Value, Op], typical: Callable[[Any], Any]
    ) -> None:
        self._ops, self._free = ops, free
        self._nbytes = functools.cache(lambda shape, itemsize: math.prod(typical(shape)) * itemsize)
        kinds: dict[Any, int] = {}
        self._kinds = np.array([kinds.setdefault(_kind(op), len(kinds)) for op in ops])
        self._reads: dict[Value | None, list[int]] = {}  # Where each value is read, through any views.
        for i, op in enumerate(ops):
            for value in op.inputs:
                self._reads.setdefault(base_of(value, free), []).append(i)
        for value in graph.outputs:
            self._reads.setdefault(base_of(value, free), []).append(len(ops))
        self._blocks: dict[Any, Block] = {}

    def repeats(self, start: int, stop: int) -> list[range]:
        """Spans that look alike: the run of them that spares the most, then the best before and after it."""
        kinds, best = self._kinds[start:stop], (_WORTH_FOLDING - 1, 0, 0, 0)
        order = np.argsort(kinds, kind="stable")
        gaps = np.unique(np.diff(order)[kinds[order[1:]] == kinds[order[:-1]]])
        for period in np.unique(-(-_SHORTEST // gaps) * gaps).tolist():
            if 2 * period <= len(kinds):
                ends = np.flatnonzero(np.concatenate([[True], kinds[period:] != kinds[:-period], [True]]))
                at = int(np.argmax(np.diff(ends)))
                first, length = start + int(ends[at]), int(ends[at + 1] - ends[at]) - 1
                spared = length // period * period
                # Element-wise work alone fuses into long kernels, which edges would cut.
                if spared > best[0] and any(map(is_product, self._ops[first : first + period])):
                    best = spared, period, first, first + length + period
        _, period, first, last = best
        if not period:
            return []
        edge = min(range(first, first + period), key=lambda i: (self._cost(i + period, period), i))
        spans = [range(i, i + period) for i in range(edge, last - period + 1, period)]
        return [*self.repeats(start, first), *spans, *self.repeats(last, stop)]

    def _cost(self, edge: int, period: int) -> int:
        """The bytes that cross an edge from near by. Those that would be in memory anyway count for less."""
        cost = 0
        for op in self._ops[edge - period : edge]:
            for value in op.outputs:
                reads = self._reads.get(value, [])
                if any(edge <= i < edge + period for i in reads):
                    stored = len(reads) > 1 or reads[0] == len(self._ops) or is_product(self._ops[reads[0]])
                    cost += self._nbytes(value.shape, value.dtype.itemsize) * (1 if stored else 4)
        return cost

    def block(self, span: range) -> tuple[Block, tuple[Value, ...], tuple[Value, ...]] | None:
        """The block that a span is a call of, with that call's inputs and outputs."""
        own = self._ops[span.start : span.stop]
        ops = list(with_views(own, self._free, set()))
        made = [value for op in ops for value in op.outputs]
        inside = set(made)
        inputs = tuple(dict.fromkeys(value for op in ops for value in op.inputs if value not in inside))
        leaving = [(op, v) for op in own for v in op.outputs if self._reads.get(v, [0])[-1] >= span.stop]
        if any(op.target in IN_PLACE for op, _ in leaving):
            return None
        outputs = tuple(value for _, value in leaving)
        number = {value: i for i, value in enumerate((*inputs, *made))}
        wiring = frozen(
            [[number[value] for value in values] for values in (*(op.inputs for op in ops), outputs)]
        )
        key = (wiring, tuple((signature(op), op.recomputed) for op in ops))
        if key not in self._blocks:
            self._blocks[key] = Block(tuple(ops), inputs, outputs)
        return self._blocks[key], inputs, outputs


def _kind(op: Op) -> Any:
    """Layers that differ only in their block formats, as in Q4_K_M, are one run, of a few blocks."""
    if getattr(op.target, "namespace", "") == "potluck" and "format" in op.arguments:
        return op.target, op.outputs[0].shape, op.recomputed
    return signature(op), op.recomputed


def is_product(op: Op) -> bool:
    return any(name in torch_private.op_name(op.target) for name in _PRODUCTS)
