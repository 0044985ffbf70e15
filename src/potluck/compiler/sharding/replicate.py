"""Divide a batch among replicas, if following its axis through the graph shows that samples never meet.

Each replica's graph is cut from the whole batch's, so a constant such as `len(x)` keeps its value.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from potluck.compiler.sharding.labels import Division, Labels, along, can_localise, follow, localise, varying
from potluck.ir.builder import begin_copy
from potluck.ir.graph import Graph, is_random
from potluck.ir.ops import IN_PLACE, Value


class SamplesInteract(Exception):
    """Its message says where."""


@dataclass(frozen=True)
class Samples:
    """The sample that each element of a value belongs to. Values that are not here serve all samples."""

    count: int
    labels: dict[Value, Labels]


def find_samples(graph: Graph, axes: Sequence[int | None]) -> Samples:
    labels = {
        value: along(np.arange(value.shape[axis]), axis, len(value.shape))
        for value, axis in zip(graph.inputs, axes, strict=True)
        if axis is not None
    }
    count = max((found.size for found in labels.values()), default=1)
    # What is made from integer inputs alone, such as a mask, each replica can make whole.
    costly = {value for value in labels if value.dtype.is_floating_point or value.dtype.is_complex}
    for op in graph.ops:
        if is_random(op):
            raise SamplesInteract(f"{op.name} draws random numbers for the whole batch")
        inputs = [labels.get(value) for value in op.inputs]
        if all(found is None for found in inputs):
            continue
        result = follow(op, inputs, lambda a, b: bool((a == b).all()))
        whole = costly.isdisjoint(op.inputs) and graph.weights.keys().isdisjoint(op.inputs)
        divisions = [None if found is None else Division.of(found) for found in inputs]
        if result is not None and len(varying(result)) < 2 and can_localise(op, divisions):
            labels.update((value, result) for value in op.outputs if len(value.shape) == result.ndim)
            costly.update(() if whole else op.outputs)
        elif not whole:
            raise SamplesInteract(
                f"samples may meet in {op.name}" + (f" in {op.module}" if op.module else "")
            )
    batched = [labels[value].reshape(-1) for value in graph.outputs if value in labels]
    if not batched or not all(len(set(order)) == count and (np.diff(order) >= 0).all() for order in batched):
        raise SamplesInteract("the outputs do not hold the samples in order")
    return Samples(count, labels)


@dataclass(frozen=True)
class Feed:
    """A replica's input: one of the caller's, or a range of its batch axis."""

    index: int
    axis: int | None = None
    start: int = 0
    count: int = 0

    def of(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        tensor = tensors[self.index]
        return tensor if self.axis is None else tensor.narrow(self.axis, self.start, self.count)


def replica(graph: Graph, samples: Samples, start: int, stop: int) -> tuple[Graph, list[Feed]]:
    """The graph for samples `start` to `stop`, and where its inputs come from."""
    builder, whole = begin_copy(graph)
    owned = {
        value: Division(
            next(iter(varying(labels)), None), ((labels >= start) & (labels < stop)).reshape(-1) * 1
        )
        for value, labels in samples.labels.items()
    }
    feeds = {value: Feed(i) for i, value in enumerate(graph.inputs)}
    parts: dict[Value, Value] = {}
    for i, value in enumerate(graph.inputs):
        if value in owned:
            parts[value] = Value(value.name, owned[value].shape(value.shape, 0), value.dtype)
            feeds[parts[value]] = Feed(i, owned[value].axis, start, stop - start)
    for op in graph.ops:
        # Pruning drops the wholes that nothing reads, but it would keep a write to a cache.
        if all(value in whole for value in op.inputs) and not (
            op.target in IN_PLACE and op.outputs[0] in owned
        ):
            whole.update(zip(op.outputs, builder.copy(op, whole), strict=True))
        if (output := owned.get(op.outputs[0])) and output.owners.any():
            inputs = [(parts.get(v), owned[v]) if v in owned else (whole[v], None) for v in op.inputs]
            parts.update(zip(op.outputs, localise(builder, op, inputs, output, 0), strict=True))
    outputs = [parts[value] if value in owned else whole[value] for value in graph.outputs]
    return builder.graph(list(feeds), outputs), list(feeds.values())
