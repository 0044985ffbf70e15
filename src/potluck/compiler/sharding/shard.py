"""Divide a graph's weights over devices.

A value is divided (each device has its columns), partial (the devices' terms add up to it) or whole.
An operation that cannot run in parts reads its inputs whole, and runs on every device that needs it.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch

from potluck.compiler.sharding.axes import LINEARS, name_of
from potluck.compiler.sharding.columns import Columns, divided_weight, find_columns
from potluck.compiler.sharding.labels import Division, Labels, can_localise, localise, take
from potluck.compiler.sharding.owners import deal, families
from potluck.ir.builder import begin_copy
from potluck.ir.graph import Graph, Ranges, is_random
from potluck.ir.ops import Op, Value, aten
from potluck.weights.formats import FORMATS
from potluck.weights.operations import QUANTIZED_LINEAR

_HEAVY = 1 << 18  # Bytes. A smaller weight is never worth the transfers that storing it once would cost.


def shard(graph: Graph, shares: Sequence[float]) -> tuple[Graph, dict[Op, int]]:
    """The divided graph, and each operation's place among the shares. Outputs end on the first in use."""
    active = [device for device, share in enumerate(shares) if share]
    if len(active) == 1:
        return graph, dict.fromkeys(graph.ops, active[0])
    shares = [shares[device] for device in active]
    refused: set[Op] = set()
    gathered: set[Value] = set()
    while True:
        found = find_columns(graph, len(shares), refused, gathered)
        collapsed = {w for family in families(found) if len(family.units) < 2 for w in family.weights}
        if collapsed - gathered:
            gathered |= collapsed
            continue
        alone, owed = _stored_once(graph, found, shares)
        writer = _Writer(graph, found, deal(found, shares, owed), len(shares))
        if not (awkward := {op for op in graph.ops if not writer.can_write(op)}):
            break
        refused |= awkward
    for op in graph.ops:
        writer.write(op, 0 if is_random(op) else alone.get(op))
    divided = writer.builder.graph(graph.inputs, [writer.whole(value)[0] for value in graph.outputs])
    return divided, {op: active[writer.builder.devices[op]] for op in divided.ops}


def _stored_once(graph: Graph, found: Columns, shares: Sequence[float]) -> tuple[dict[Op, int], np.ndarray]:
    """Weights that cannot be divided are copied to each device, smallest first, up to a 50th of the model.

    The rest have one home each, where their operations run. Also gives the bytes that each device is owed.
    """
    reads = [
        (op, value)
        for op in graph.ops
        if op not in found.makes and not any(v in found.rows or v in found.columns for v in op.inputs)
        for value in op.inputs
        if value in graph.weights and not graph.weights[value].is_cache
    ]
    smallest = sorted(dict.fromkeys(value for _, value in reads), key=lambda value: value.nbytes)
    totals = itertools.accumulate(value.nbytes for value in smallest)
    spare = sum(value.nbytes for value, weight in graph.weights.items() if not weight.is_cache) // 50
    heavy = {v for v, total in zip(smallest, totals, strict=True) if total > spare and v.nbytes >= _HEAVY}
    homes: dict[Value, int] = {}
    alone: dict[Op, int] = {}
    owed = np.zeros(len(shares))
    for op, value in reads:
        if value in heavy:
            if value not in homes:
                owed += np.array(shares) / sum(shares) * value.nbytes
                homes[value] = alone.get(op, int(owed.argmax()))
                owed[homes[value]] -= value.nbytes
            alone.setdefault(op, homes[value])
    return alone, owed


def _stored(linear: Op, columns: Ranges) -> Ranges:
    """Where some columns of a linear layer lie along its weight's last axis."""
    if linear.target is not QUANTIZED_LINEAR:
        return columns
    to_bytes = FORMATS[linear.args[3]].row_bytes
    return tuple((to_bytes(start), to_bytes(stop)) for start, stop in columns)


class _Writer:
    def __init__(self, graph: Graph, found: Columns, owners: np.ndarray, devices: int) -> None:
        self.builder, given = begin_copy(graph)
        self._graph, self._found, self._owners = graph, found, owners
        self._devices = range(devices)
        self._whole = {value: [new] * devices for value, new in given.items()}
        self._parts: dict[Value, tuple[Division, dict[int, Value]]] = {}
        self._terms: dict[Value, list[Value]] = {}

    def _division(self, labels: Labels | None) -> Division | None:
        return None if labels is None else Division.of(self._owners[labels])

    def _by_columns(self, op: Op) -> bool:
        return name_of(op) in LINEARS and op.args[1] in self._found.columns and op not in self._found.makes

    def can_write(self, op: Op) -> bool:
        """Whether the owners that were dealt suit an operation. They always suit one that reads wholes."""
        reads = self._found.reads[op]
        if all(labels is None for labels in reads):
            return True
        if self._by_columns(op):
            owners = self._owners[self._found.columns[op.args[1]]]
            return not (owners & (owners - 1)).any()  # A repeated column would be added twice.
        if op in self._found.heads:
            queries, keys = (self._owners[labels] for labels in self._found.heads[op])
            for device in self._devices:
                served = (queries >> device & 1).reshape(len(keys), -1).sum(axis=1)
                if ((served > 0) != (keys >> device & 1)).any() or len(set(served) - {0}) > 1:
                    return False
        divisions = list(map(self._division, reads))
        return self._division(self._found.makes[op]) is not None and can_localise(op, divisions)

    def whole(self, value: Value) -> list[Value]:
        """The value on each device. Every device joins or adds the pieces itself, in the same order."""
        if value not in self._whole:
            self._whole[value] = []
            for device in self._devices:
                self.builder.device = device
                terms = self._terms.get(value)
                self._whole[value].append(functools.reduce(self._add, terms) if terms else self._join(value))
        return self._whole[value]

    def _add(self, a: Value, b: Value) -> Value:
        return self.builder.one(aten.add.Tensor, (a, b), a.shape, a.dtype)

    def _join(self, value: Value) -> Value:
        division, parts = self._parts[value]
        if division.axis is None:
            return parts.get(self.builder.device) or next(iter(parts.values()))
        first = division.owners & -division.owners
        edges = [0, *(np.flatnonzero(np.diff(first)) + 1).tolist(), len(first)]
        pieces = []
        for start, stop in itertools.pairwise(edges):
            device = int(first[start]).bit_length() - 1
            offset = int(division.mask(device)[:start].sum())
            pieces.append(self.builder.slice(parts[device], division.axis, offset, offset + stop - start))
        return self.builder.cat(pieces, division.axis)

    def write(self, op: Op, only: int | None) -> None:
        builder, found = self.builder, self._found
        builder.module = op.module
        reads = list(map(self._division, found.reads[op]))
        inputs = [
            self._parts[value][1] if division else dict(enumerate(self.whole(value)))
            for value, division in zip(op.inputs, reads, strict=True)
        ]
        weight = divided_weight(self._graph, op)
        if self._by_columns(op):
            self._terms[op.outputs[0]] = self._linear_terms(op, inputs, reads[0] is not None)
        elif name_of(op) == "embedding" and weight in found.rows:
            self._terms[op.outputs[0]] = self._lookup_terms(op, inputs)
        elif output := self._division(found.makes.get(op)):
            parts: list[dict[int, Value]] = [{} for _ in op.outputs]
            for builder.device in (device for device in self._devices if output.mask(device).any()):
                own = [(pieces.get(builder.device), read) for pieces, read in zip(inputs, reads, strict=True)]
                if weight in found.rows and output.axis is not None:
                    rows = output.ranges(builder.device)
                    own[1:] = [
                        (take(builder, pieces[builder.device], 0, rows), output) for pieces in inputs[1:]
                    ]
                for part, result in zip(
                    parts, localise(builder, op, own, output, builder.device), strict=True
                ):
                    part[builder.device] = result
            self._parts.update((value, (output, part)) for value, part in zip(op.outputs, parts, strict=True))
        else:
            copies = []
            for builder.device in self._devices if only is None else [only]:
                new = {value: pieces[builder.device] for value, pieces in zip(op.inputs, inputs, strict=True)}
                copies.append(builder.copy(op, new))
            for value, results in zip(op.outputs, zip(*copies, strict=True), strict=True):
                self._whole[value] = list(results) * (len(self._devices) // len(results))

    def _linear_terms(self, op: Op, inputs: Sequence[dict[int, Value]], divided: bool) -> list[Value]:
        builder, (out,) = self.builder, op.outputs
        owners = self._owners[self._found.columns[op.args[1]]]
        division = Division(1, owners & -owners)
        terms: list[Value] = []
        for builder.device in self._devices:
            if ranges := division.ranges(builder.device):
                x, weight, *bias = (pieces[builder.device] for pieces in inputs)
                x = x if divided else take(builder, x, len(x.shape) - 1, ranges)
                own = None if terms or not bias else bias[0]
                arguments: tuple[object, ...] = (
                    x,
                    take(builder, weight, 1, _stored(op, ranges)),
                    own,
                    *op.args[3:],
                )
                terms.append(builder.one(op.target, arguments, out.shape, out.dtype))
        return terms

    def _lookup_terms(self, op: Op, inputs: Sequence[dict[int, Value]]) -> list[Value]:
        """Each device looks up the ids that it holds, and gives zeros for the others."""
        builder, (out,) = self.builder, op.outputs
        division = Division(0, self._owners[self._found.rows[op.args[0]]])
        terms = []
        for builder.device in self._devices:
            for start, stop in division.ranges(builder.device):
                table, ids = (pieces[builder.device] for pieces in inputs)
                # The two ends stay open, so that an id outside the whole table still fails.
                bounds = (start or None, stop - 1 if stop < table.shape[0] else None)
                own = builder.one(aten.clamp.default, (ids, *bounds), ids.shape, ids.dtype)
                inside = builder.one(aten.eq.Tensor, (own, ids), ids.shape, torch.bool)
                own = builder.one(aten.sub.Tensor, (own, start), ids.shape, ids.dtype) if start else own
                table = take(builder, table, 0, ((start, stop),))
                rows = builder.one(aten.embedding.default, (table, own), out.shape, out.dtype)
                (zero,) = builder.emit(aten.full.default, ([], 0), {"dtype": out.dtype}, [((), out.dtype)])
                arguments = (builder.view(inside, (*ids.shape, 1)), rows, zero)
                terms.append(builder.one(aten.where.self, arguments, out.shape, out.dtype))
        return terms
