"""Compute cheap things again in the backward pass, where keeping them would take more memory.

That covers dropout's masks, the steps of an activation that a model spells out, and the weights of any
attention that is not fused. The copies are marked, so that no later pass merges them again.
"""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from potluck.compiler.passes.attention.fuse import SOFTMAXES
from potluck.ir.builder import VIEWS
from potluck.ir.graph import Graph, is_random, prune, readers
from potluck.ir.ops import Op, Value, aten
from potluck.ir.random import KEYED_UNIFORM

_FUSING = frozenset(
    {aten._to_copy.default, aten.full.default, aten.scalar_tensor.default, aten.tril.default, KEYED_UNIFORM}
)
_SHARED = 8  # Readers.
_SLACK = 1.125  # For the scales, statistics and masks that come with a tensor.


def recompute(graph: Graph, typical: Callable[[Any], Any]) -> Graph:
    """The forward pass is what the first output depends on. `typical` gives a number for a size."""
    forward = prune(replace(graph, outputs=graph.outputs[:1])).ops
    again = _worth_repeating(graph, forward, functools.cache(lambda value: typical(value.nbytes)))
    position = {op: i for i, op in enumerate(forward)}
    new: dict[Value, Value] = {}
    ops: list[Op] = []

    for op in graph.ops:
        if op not in position:
            missing: set[Op] = set()
            wanted = list(op.inputs)
            while wanted:
                if (value := wanted.pop()) in again and value not in new and again[value] not in missing:
                    missing.add(again[value])
                    wanted += again[value].inputs
            for earlier in sorted(missing, key=position.__getitem__):
                new[earlier.outputs[0]] = replace(earlier.outputs[0])
                ops.append(replace(earlier.reading(new), outputs=(new[earlier.outputs[0]],), recomputed=True))
            op = op if new.keys().isdisjoint(op.inputs) else op.reading(new)
        ops.append(op)
    return replace(graph, ops=tuple(ops))


def _fuses(op: Op) -> bool:
    return op.target in _FUSING or (torch.Tag.pointwise in op.target.tags and not is_random(op))


def _epilogues(graph: Graph) -> set[Op]:
    """The scales and biases that a product applies as it writes its result. Later they would take a pass."""
    read_by, found = readers(graph.ops), set()
    for op in graph.ops:
        if op.target in (aten.mm.default, aten.convolution.default) or op in found:
            result, (reader, *others) = op.outputs[0], read_by.get(op.outputs[0], [op])
            small = all(value is result or value.shape != result.shape for value in reader.inputs)
            if small and not others and reader.target in (aten.mul.Tensor, aten.add.Tensor):
                found.add(reader)
    return found


def _worth_repeating(
    graph: Graph, forward: tuple[Op, ...], nbytes: Callable[[Value], int]
) -> dict[Value, Op]:
    # What a product or a reduction reads in the backward pass is in memory at some time, whatever we do.
    stored: set[Value] = set()
    in_forward = set(forward)
    for op in reversed(graph.ops):
        if op.outputs[0] in stored if op.target in VIEWS else op not in in_forward and not _fuses(op):
            stored.update(op.inputs)
    reads: Counter[Value] = Counter()
    for op in reversed(forward):
        reads.update(dict.fromkeys(op.inputs, reads[op.outputs[0]] if op.target in VIEWS else 1))
    again: dict[Value, Op] = {}
    needs: dict[Value, frozenset[Value]] = {}  # The activations to keep, in order to have each value.
    epilogues = _epilogues(graph)
    for op in forward:
        value = op.outputs[0]
        if op.target not in VIEWS and reads[value] >= _SHARED:
            continue  # All layers read it, as they do a mask, so it costs each of them next to nothing.
        sources = frozenset().union(*(needs.get(each, ()) for each in op.inputs))
        cost = sum(map(nbytes, sources))
        if op.target in VIEWS:
            needs[value] = sources
            again |= {value: op} if op.inputs[0] in again else {}
            continue
        if op.target is aten.bmm.default:  # Queries by keys, and no product with a weight.
            cheap = all(map(needs.get, op.inputs)) and 2 * sum(map(nbytes, op.inputs)) <= nbytes(value)
        else:
            cheap = len(op.outputs) == 1 and op not in epilogues and (_fuses(op) or op.target in SOFTMAXES)
        if cheap and cost <= nbytes(value) * (1 / _SLACK if value in stored else _SLACK):
            needs[value], again[value] = sources, op
        else:
            needs |= {output: frozenset([output]) for output in op.outputs}
    return again
