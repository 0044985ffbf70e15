"""A whole graph: operations in program order, with their inputs, weights and outputs."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from potluck.ir.ops import Block, Op, Value, aten

Ranges = tuple[tuple[int, int], ...]


class Quantized(NamedTuple):
    """How a tensor is stored in blocks. `weights/quantized.py` explains the fields."""

    format: str
    flipped: bool
    exact: bool
    rows: Callable[[], torch.Tensor]


@dataclass(frozen=True, eq=False)
class Source:
    """Where a weight's numbers are: a tensor in memory, or a function that reads them."""

    name: str
    tensor: torch.Tensor
    read: Callable[[], torch.Tensor] | None = None
    quantized: Quantized | None = None  # Then a weight of uint8 from this source is its blocks.

    @property
    def has_version(self) -> bool:
        """Whether torch counts the writes to its numbers."""
        return not self.read and not torch.is_inference(self.tensor)


@dataclass(frozen=True)
class DeviceState:
    """Numbers that live and change on the device: a key-value cache, a gradient, a weight in training."""

    name: str


@dataclass(frozen=True)
class Weight:
    """A tensor that stays on a device between calls. Equal weights are stored once on each device."""

    source: Source | DeviceState
    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool = False
    cuts: tuple[tuple[int, Ranges], ...] = ()  # After transposing: an axis, and the ranges kept of it.
    mapped: bool = False  # Whether it lies in host memory, which the device reads.

    @property
    def is_cache(self) -> bool:
        return isinstance(self.source, DeviceState)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def cut(self, axis: int, ranges: Ranges) -> "Weight":
        shape = (*self.shape[:axis], sum(stop - start for start, stop in ranges), *self.shape[axis + 1 :])
        return replace(self, shape=shape, cuts=(*self.cuts, (axis, ranges)))

    def load(self) -> torch.Tensor:
        """A view of the model's own tensor, where that is possible. State begins as zeros."""
        if isinstance(self.source, DeviceState):
            return torch.zeros(self.shape, dtype=self.dtype, device="cpu")
        if self.source.quantized and self.dtype == torch.uint8:
            tensor = self.source.quantized.rows()
        else:
            tensor = self.source.read() if self.source.read else self.source.tensor.detach()
        if self.transposed:
            tensor = tensor.mT
        for axis, ranges in self.cuts:
            pieces = [tensor.narrow(axis, start, stop - start) for start, stop in ranges]
            tensor = pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)
        # A view of what was read would keep all of it, and its file, in memory.
        return tensor.to(self.dtype, copy=self.source.read is not None)


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    weights: Mapping[Value, Weight]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]


def substitute(nested: Any, new: Callable[[Value], Any]) -> Any:
    """An argument, with `new(value)` in the place of each value."""
    if isinstance(nested, Value):
        return new(nested)
    if isinstance(nested, list | tuple):
        items = [substitute(item, new) for item in nested]
        return items if isinstance(nested, list) else tuple(items)
    if isinstance(nested, dict):
        return {key: substitute(item, new) for key, item in nested.items()}
    return nested


def is_random(op: Op) -> bool:
    if type(op.target) is Block or not _may_draw(op.target):
        return False
    off = (op.arguments.get("dropout_p") == 0, op.arguments.get("train") is False)
    return not any(off)


@functools.lru_cache(4096)  # torch compares tags slowly, and every pass asks this of every operation.
def _may_draw(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def prune(graph: Graph) -> Graph:
    """Without the operations and weights that neither an output nor a cache depends on."""
    needed = set(graph.outputs)
    kept = []
    for op in reversed(graph.ops):
        if not needed.isdisjoint(op.outputs) or op.written:
            needed.update(op.inputs)
            kept.append(op)
    weights = {value: weight for value, weight in graph.weights.items() if value in needed}
    return Graph(graph.inputs, weights, tuple(reversed(kept)), graph.outputs)


def readers(ops: Iterable[Op]) -> dict[Value, list[Op]]:
    found: dict[Value, list[Op]] = {}
    for op in ops:
        for value in op.inputs:
            found.setdefault(value, []).append(op)
    return found


def with_own_outputs(graph: Graph) -> Graph:
    """An input or a weight that is returned as it is gets an operation, so that some split makes it."""
    given = {*graph.inputs, *graph.weights}.intersection(graph.outputs)
    copies = {value: alias_of(value) for value in given}
    outputs = tuple(copies[value].outputs[0] if value in given else value for value in graph.outputs)
    return replace(graph, ops=(*graph.ops, *copies.values()), outputs=outputs)


def alias_of(value: Value) -> Op:
    return Op(aten.view.default, (value, list(value.shape)), {}, (replace(value),))
