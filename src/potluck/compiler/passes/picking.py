"""Compute only some rows of a graph's output, by picking them as early as the operations allow."""

import math
from dataclasses import replace
from typing import Any

from potluck.compiler.sharding.axes import axis_maps
from potluck.ir.builder import begin_copy
from potluck.ir.graph import Graph
from potluck.ir.ops import Op, Value, aten

_Need = int | None  # The axis of which only the picked rows are read, or None if all of a value is.


def picking(graph: Graph, axis: int, picks: Value) -> Graph:
    """The graph for `output.index_select(axis, picks)`. That axis' size must be a symbol.

    For a language model's logits, the picking moves back to the last attention.
    """
    (output,) = graph.outputs
    count = output.shape[axis]
    needs: dict[Value, _Need] = {output: axis}
    narrowed: dict[Op, list[_Need]] = {}
    for op in reversed(graph.ops):
        need = needs.get(op.outputs[0]) if len(op.outputs) == 1 and not op.written else None
        reads = None if need is None else _reads(op, need, count)
        if reads is not None:
            narrowed[op] = reads
        for value, read in zip(op.inputs, reads or [None] * len(op.inputs), strict=True):
            needs[value] = read if needs.get(value, read) == read else None

    builder, new = begin_copy(graph)
    parts: dict[Value, Value] = {}

    def shape(value: Value, axis: int) -> tuple[int, ...]:
        return (*value.shape[:axis], *picks.shape, *value.shape[axis + 1 :])

    def picked(value: Value, axis: int) -> Value:
        if value in parts:
            return parts[value]
        return builder.one(
            aten.index_select.default, (new[value], axis, picks), shape(value, axis), value.dtype
        )

    for op in graph.ops:
        if op not in narrowed:
            new.update(zip(op.outputs, builder.copy(op, new), strict=True))
            continue
        (out,), builder.module = op.outputs, op.module
        reads = narrowed[op]
        own = {
            v: new[v] if read is None else picked(v, read) for v, read in zip(op.inputs, reads, strict=True)
        }
        smaller = replace(out, shape=shape(out, needs[out] or 0))
        (parts[out],) = builder.copy(replace(op, outputs=(smaller,)), own)
    return builder.graph(graph.inputs, [picked(output, axis)])


def _reads(op: Op, axis: int, count: Any) -> list[_Need] | None:
    """What some rows along an axis of the result need of each input. None if that is not known."""
    if op.target is aten.view.default:
        before, shape = math.prod(op.outputs[0].shape[:axis]), op.inputs[0].shape
        same = [i for i, size in enumerate(shape) if size == count and math.prod(shape[:i]) == before]
        return list(same) or None
    if (maps := axis_maps(op)) is None:
        return None
    reads: list[_Need] = []
    for value, mapping in zip(op.inputs, maps, strict=True):
        along = mapping.index(axis) if axis in mapping else None
        reads.append(along if along is not None and value.shape[along] == count else None)
    agree = len(set(zip(op.inputs, reads, strict=True))) == len(set(op.inputs))
    return reads if agree and any(read is not None for read in reads) else None
