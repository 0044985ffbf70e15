"""Compute activations again in the backward pass, in place of keeping them.

Cheap ones always are: dropout's masks, the steps of an activation that a model spells out, and the weights of
any attention that is not fused. So is what the model's own checkpoints drop. A level above 0 adds some of
the rest, in the order of `dropping.py`. The copies are marked, so that no later pass merges them again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from potluck.compiler.passes.attention.fuse import SOFTMAXES
from potluck.compiler.passes.training.dropping import Activations, Needs
from potluck.compiler.passes.training.ordering import freeing_early
from potluck.compiler.trace.checkpoints import CHECKPOINTED
from potluck.ir.builder import VIEWS
from potluck.ir.graph import Graph, is_random, prune, readers
from potluck.ir.ops import Op, Value, aten
from potluck.ir.random import KEYED_UNIFORM

_FUSING = frozenset(
    {aten._to_copy.default, aten.full.default, aten.scalar_tensor.default, aten.tril.default, KEYED_UNIFORM}
)
_SHARED = 8  # Readers.
_SLACK = 1.125  # For the scales, statistics and masks that come with a tensor.


def recompute(graph: Graph, typical: Callable[[Any], Any], level: int = 0) -> Graph:
    """The forward pass is what the first output depends on. `typical` gives a number for a size.

    A `level` drops so many parts in `LEVELS` of the bytes that can be dropped.
    """
    forward = prune(replace(graph, outputs=graph.outputs[:1])).ops
    # What comes among the forward pass's operations, as a buffer's update does, can read their own results.
    start = graph.ops.index(forward[-1]) + 1 if forward else 0
    activations = Activations(typical)
    again, needs = _worth_repeating(graph, forward, activations.nbytes)
    dropped = [op for op in forward if op.module == CHECKPOINTED and activations.can_drop(op, needs)]
    if level:
        dropped += activations.to_drop(forward, graph.ops[start:], needs, level)
    again |= {value: op for op in dropped for value in op.outputs}
    for op in forward:
        if op.target in VIEWS and op.inputs[0] in again:
            again[op.outputs[0]] = op
    backward = list(_repeating(graph.ops[start:], forward, again))
    given = {*graph.inputs, *graph.weights}
    for op in graph.ops[:start]:
        if op.target in VIEWS and op.inputs[0] in given:
            given.add(op.outputs[0])
    backward = freeing_early(backward, given.union(graph.outputs), activations.nbytes)
    return replace(graph, ops=(*graph.ops[:start], *backward))


def _repeating(backward: Sequence[Op], forward: Sequence[Op], again: Mapping[Value, Op]) -> Iterator[Op]:
    """Each value in `again` is made once more, just before its first reader."""
    position = {op: i for i, op in enumerate(forward)}
    new: dict[Value, Value] = {}
    for op in backward:
        missing: set[Op] = set()
        wanted = list(op.inputs)
        while wanted:
            if (value := wanted.pop()) in again and value not in new and again[value] not in missing:
                missing.add(again[value])
                wanted += again[value].inputs
        for earlier in sorted(missing, key=position.__getitem__):
            outputs = tuple(replace(value) for value in earlier.outputs)
            yield replace(earlier.reading(new), outputs=outputs, recomputed=True)
            new.update(zip(earlier.outputs, outputs, strict=True))
        yield op if new.keys().isdisjoint(op.inputs) else op.reading(new)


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
) -> tuple[dict[Value, Op], Needs]:
    # What a product or a reduction reads in the backward pass is in memory at some time, whatever we do.
    stored: set[Value] = set()
    in_forward = set(forward)
    for op in reversed(graph.ops):
        if op.outputs[0] in stored if op.target in VIEWS else op not in in_forward and not _fuses(op):
            stored.update(op.inputs)
    reads: dict[Value, list[int]] = {}  # Where each value is read, through any views.
    for i, op in reversed(list(enumerate(forward))):
        for value in set(op.inputs):
            reads.setdefault(value, []).extend(reads.get(op.outputs[0], ()) if op.target in VIEWS else [i])
    again: dict[Value, Op] = {}
    needs: dict[Value, frozenset[Value]] = {}
    epilogues = _epilogues(graph)
    for op in forward:
        value = op.outputs[0]
        places = reads.get(value, ())
        if op.target not in VIEWS and len(places) >= _SHARED and max(places) - min(places) > len(forward) / 4:
            continue  # All layers read it, as they do a mask, so it costs each of them next to nothing.
        sources = frozenset().union(*(needs.get(each, ()) for each in op.inputs))
        cost = sum(map(nbytes, sources))
        if op.target in VIEWS:
            needs[value] = sources
            continue
        if op.target is aten.bmm.default:  # Queries by keys, and no product with a weight.
            cheap = all(map(needs.get, op.inputs)) and 2 * sum(map(nbytes, op.inputs)) <= nbytes(value)
        elif sources and not value.shape:  # A scale is as quick to keep as what it is made of.
            cheap = False
        else:
            cheap = len(op.outputs) == 1 and op not in epilogues and (_fuses(op) or op.target in SOFTMAXES)
        if cheap and cost <= nbytes(value) * (1 / _SLACK if value in stored else _SLACK):
            needs[value], again[value] = sources, op
        else:
            needs |= {output: frozenset([output]) for output in op.outputs}
    return again, needs
