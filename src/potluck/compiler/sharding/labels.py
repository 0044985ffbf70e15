"""Follow labels through a graph, and write an operation's part for the owner of some labels.

A label marks a sample of the batch, or an output column of a linear layer. A value's labels are an
array of its rank, of length 1 along the axes where they do not vary. Labels that an operation combines
must share an owner: `unite` is told of them, and says whether that can be.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from potluck.compiler.sharding.axes import axis_maps, name_of
from potluck.ir.attention import ATTENTION
from potluck.ir.builder import Builder
from potluck.ir.graph import Ranges, substitute
from potluck.ir.ops import Op, Value, aten

Labels = np.ndarray
Unite = Callable[[Labels, Labels], bool]


def along(vector: np.ndarray, axis: int, rank: int) -> Labels:
    return vector.reshape([-1 if i == axis else 1 for i in range(rank)])


def compressed(labels: Labels) -> Labels:
    for axis, size in enumerate(labels.shape):
        if size > 1 and (labels == (first := labels.take([0], axis))).all():
            labels = first
    return labels


def varying(labels: Labels) -> list[int]:
    return [axis for axis, size in enumerate(labels.shape) if size > 1]


def follow(op: Op, inputs: Sequence[Labels | None], unite: Unite) -> Labels | None:
    """The labels of the outputs, given those of `op.inputs`; None if the operation cannot run in parts."""
    first, rank = inputs[0], len(op.outputs[0].shape)
    if any(value.numel == 0 for value in (*op.inputs, op.outputs[0])):
        return None
    if first is not None and op.target is aten.view.default:
        return _reshaped(first, op.inputs[0].shape, op.outputs[0].shape)
    if first is not None and op.target is aten.slice.Tensor and first.shape[op.args[1]] > 1:
        return compressed(first.take(range(*op.args[2:]), op.args[1]))
    if first is not None and op.target is aten.select.int and first.shape[op.args[1]] > 1:
        return compressed(np.asarray(first.take(op.args[2], op.args[1])))
    if (maps := axis_maps(op)) is None:
        return None
    labelled = [labels for labels in inputs if labels is not None]
    if op.target is aten.cat.default:
        axis = op.arguments["dim"] % rank
        if any(labels.shape[axis] > 1 for labels in labelled):
            if len(labelled) < len(inputs):
                return None
            shape = list(np.max([labels.shape for labels in labelled], axis=0))
            spans = [[*shape[:axis], value.shape[axis], *shape[axis + 1 :]] for value in op.inputs]
            return compressed(np.concatenate(list(map(np.broadcast_to, labelled, spans)), axis))
    result = None
    for labels, mapping in zip(inputs, maps, strict=True):
        if labels is None:
            continue
        merged = np.asarray(labels[tuple(0 if axis is None else slice(None) for axis in mapping)])
        if merged.size < labels.size:
            corner = labels[tuple(slice(1) if axis is None else slice(None) for axis in mapping)]
            if not unite(labels, corner):
                return None
        kept = [axis for axis in mapping if axis is not None]
        sizes = dict(zip(kept, merged.shape, strict=True))
        merged = merged.transpose(np.argsort(kept)).reshape([sizes.get(axis, 1) for axis in range(rank)])
        for axis in varying(merged):  # Each key-value head serves a run of query heads.
            merged = merged.repeat(op.outputs[0].shape[axis] // merged.shape[axis], axis)
        if result is not None and not unite(result, merged):
            return None
        result = merged if result is None else np.minimum(result, merged)
    return None if result is None else compressed(result)


def _reshaped(labels: Labels, old: Sequence[int], new: Sequence[int]) -> Labels:
    """Pair off runs of axes that hold the same elements, and spell the labels out only where they vary."""
    spread, shape = list(labels.shape), [1] * len(new)
    i = j = 0
    while i < len(old) and j < len(new):
        start, first, left, right = i, j, old[i], new[j]
        i, j = i + 1, j + 1
        while left != right:
            if left < right:
                left, i = left * old[i], i + 1
            else:
                right, j = right * new[j], j + 1
        if any(size > 1 for size in labels.shape[start:i]):
            spread[start:i], shape[first:j] = old[start:i], new[first:j]
    return compressed(np.broadcast_to(labels, spread).reshape(shape))


@dataclass(frozen=True, eq=False)
class Division:
    """Who owns each index of one axis, a bit for each owner. With no axis, one entry covers the value."""

    axis: int | None
    owners: np.ndarray

    @staticmethod
    def of(owners: np.ndarray) -> "Division | None":
        """None if the owners vary along several axes."""
        owners = compressed(np.asarray(owners))
        axes = varying(owners)
        return Division(axes[0] if axes else None, owners.reshape(-1)) if len(axes) < 2 else None

    def mask(self, owner: int) -> np.ndarray:
        return (self.owners >> owner & 1).astype(bool)

    def ranges(self, owner: int) -> Ranges:
        edges = np.flatnonzero(np.diff(self.mask(owner), prepend=False, append=False)).tolist()
        return tuple(zip(edges[::2], edges[1::2], strict=True))

    def shape(self, whole: tuple[int, ...], owner: int) -> tuple[int, ...]:
        if self.axis is None:
            return whole
        return (*whole[: self.axis], int(self.mask(owner).sum()), *whole[self.axis + 1 :])


def take(builder: Builder, value: Value, axis: int, ranges: Ranges) -> Value:
    """Some of an axis. Of a weight, only that much is stored."""
    if ranges == ((0, value.shape[axis]),):
        return value
    if value in builder.weights:
        return builder.weight(builder.weights[value].cut(axis, ranges))
    return builder.cat([builder.slice(value, axis, *span) for span in ranges], axis)


def can_localise(op: Op, inputs: Sequence[Division | None]) -> bool:
    strided = op.target is aten.slice.Tensor and op.args[4] != 1
    return not (strided and inputs[0] and inputs[0].axis == op.args[1])


def localise(
    builder: Builder,
    op: Op,
    inputs: Sequence[tuple[Value | None, Division | None]],
    output: Division,
    owner: int,
) -> tuple[Value, ...]:
    """One owner's part of an operation. An input is that owner's part, or with no division, the whole."""
    builder.module = op.module
    rank = len(op.outputs[0].shape)
    results = [
        (output.shape(v.shape, owner) if len(v.shape) == rank else v.shape, v.dtype) for v in op.outputs
    ]
    if op.target is ATTENTION:
        results[1] = results[0][0][:-1], results[1][1]
    parts = []
    for (value, division), mapping in zip(inputs, axis_maps(op) or [()], strict=True):
        if value and not division and output.axis is not None and output.axis in mapping:
            axis = mapping.index(output.axis)
            if value.shape[axis] > 1:
                value = take(builder, value, axis, output.ranges(owner))
        parts.append(value)
    first, division = parts[0], inputs[0][1]
    if name_of(op) in ("slice", "select") and first and division and division.axis == op.args[1]:
        before = [int(division.mask(owner)[:index].sum()) for index in op.args[2:4]]
        return builder.call(op.target, (first, op.args[1], *before), {}, results)
    if op.target is aten.cat.default:
        return (builder.cat([part for part in parts if part], op.arguments["dim"] % rank),)
    remaining = iter(parts)
    args, kwargs = substitute((op.args, dict(op.kwargs)), lambda _: next(remaining))
    return builder.call(op.target, args, kwargs, results)
