"""Divide a weight that is larger than a device's largest allocation, so that its layer can stay there."""

import math
from collections.abc import Sequence

import torch

from potluck.backends.interface import Backend
from potluck.ir.builder import Builder, begin_copy
from potluck.ir.experts import EXPERT_LINEAR
from potluck.ir.graph import Graph, Weight
from potluck.ir.ops import Op, Value, aten
from potluck.weights.operations import QUANTIZED_EXPERT_LINEAR, QUANTIZED_LINEAR

_LINEAR = (aten.linear.default, QUANTIZED_LINEAR)
_EXPERTS = (EXPERT_LINEAR, QUANTIZED_EXPERT_LINEAR)
_MOST_ELEMENTS = (1 << 31) - 1  # A device that limits its allocations also counts in 32 bits.

Pieces = Sequence[tuple[Value, int, int]]  # Each with its first row, and the row after its last.


def divide_weights(graph: Graph, largest_block: int) -> Graph:
    """Products and lookups read pieces of such a weight's rows. Tied layers share the pieces."""
    if largest_block >= Backend.largest_block:
        return graph
    most_bytes = largest_block - largest_block % Backend.alignment
    oversized = {
        value: weight
        for value, weight in graph.weights.items()
        if len(weight.shape) > 1 and not weight.is_cache
        if weight.nbytes > most_bytes or math.prod(weight.shape) > _MOST_ELEMENTS
    }
    if not oversized:
        return graph
    builder, new = begin_copy(graph)
    for op in graph.ops:
        builder.module, builder.recomputed = op.module, op.recomputed
        lookup = op.target is aten.embedding.default
        if (lookup or op.target in (*_LINEAR, *_EXPERTS)) and (weight := oversized.get(op.args[not lookup])):
            pieces = _pieces(builder, weight, min(most_bytes // weight.dtype.itemsize, _MOST_ELEMENTS))
            new[op.outputs[0]] = (_lookup if lookup else _product)(builder, op.reading(new), pieces)
        else:
            new.update(zip(op.outputs, builder.copy(op, new), strict=True))
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def _pieces(builder: Builder, weight: Weight, most_elements: int) -> Pieces:
    axis, rows = len(weight.shape) - 2, weight.shape[-2]
    step = max(most_elements // (math.prod(weight.shape) // rows), 1)
    step = math.ceil(rows / math.ceil(rows / step))
    spans = [(start, min(start + step, rows)) for start in range(0, rows, step)]
    return [(builder.weight(weight.cut(axis, (span,))), *span) for span in spans]


def _product(builder: Builder, op: Op, pieces: Pieces) -> Value:
    (out,), parts = op.outputs, []
    for piece, start, stop in pieces:
        x, _, *rest = op.arguments.values()
        if op.target in _LINEAR and rest[0] is not None:
            rest[0] = builder.slice(rest[0], 0, start, stop)
        parts.append(builder.one(op.target, (x, piece, *rest), (*out.shape[:-1], stop - start), out.dtype))
    return builder.cat(parts, len(out.shape) - 1)


def _lookup(builder: Builder, op: Op, pieces: Pieces) -> Value:
    """The first piece has no lower bound and the last no upper one, so a bad index is still an error."""
    (out,), ids, parts = op.outputs, op.args[1], []
    for piece, start, stop in pieces:
        bounds = (start or None, stop - 1 if stop < pieces[-1][2] else None)
        own = builder.one(aten.clamp.default, (ids, *bounds), ids.shape, ids.dtype)
        own = builder.one(aten.sub.Tensor, (own, start), ids.shape, ids.dtype)
        parts.append(builder.one(op.target, (piece, own), out.shape, out.dtype))
    result = parts[0]
    for part, (_, start, _) in zip(parts[1:], pieces[1:], strict=True):
        later = builder.view(
            builder.one(aten.ge.Scalar, (ids, start), ids.shape, torch.bool), (*ids.shape, 1)
        )
        result = builder.one(aten.where.self, (later, part, result), out.shape, out.dtype)
    return result
