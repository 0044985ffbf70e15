"""Find which output columns of linear layers must stay together, such as the rows of an attention head.

Label each large weight's rows, follow the labels, and unite those that an operation combines. A linear
layer that reads labelled columns is divided by its own columns, and ends the run with a sum.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from potluck.compiler.sharding.axes import CONVOLUTIONS, LINEARS, axis_maps, name_of
from potluck.compiler.sharding.labels import Labels, along, follow, varying
from potluck.ir.attention import ATTENTION, PAGED_ATTENTION
from potluck.ir.graph import Graph
from potluck.ir.ops import Op, Value, aten
from potluck.weights.formats import FORMATS
from potluck.weights.operations import QUANTIZED_LINEAR

_LARGE = 256  # Elements. Smaller weights are copied to each device.
_REARRANGEMENTS = (aten.slice.Tensor, aten.select.int, aten.cat.default)


class Groups:
    """Sets of labels that must share an owner. Each is known by its lowest label."""

    def __init__(self) -> None:
        self.parent = np.arange(0)

    def new(self, count: int) -> np.ndarray:
        labels = np.arange(len(self.parent), len(self.parent) + count)
        self.parent = np.concatenate([self.parent, labels])
        return labels

    def find(self, labels: Labels) -> Labels:
        roots = self.parent[labels]
        while ((above := self.parent[roots]) != roots).any():
            self.parent[labels] = roots = above
        return roots

    def unite(self, a: Labels, b: Labels) -> bool:
        a, b = (np.ravel(labels) for labels in np.broadcast_arrays(a, b))
        while (differ := (a := self.find(a)) != (b := self.find(b))).any():
            np.minimum.at(self.parent, np.maximum(a, b)[differ], np.minimum(a, b)[differ])
        return True


@dataclass
class Columns:
    groups: Groups = field(default_factory=Groups)
    rows: dict[Value, np.ndarray] = field(default_factory=dict)  # Labels of weights divided by rows,
    columns: dict[Value, np.ndarray] = field(default_factory=dict)  # and of those divided by columns.
    reads: dict[Op, list[Labels | None]] = field(default_factory=dict)  # None: the input is read whole.
    makes: dict[Op, Labels] = field(default_factory=dict)
    heads: dict[Op, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # Query and key-value heads.


def divided_weight(graph: Graph, op: Op) -> Value | None:
    """The weight of a linear layer, a convolution or an embedding, if it is worth dividing."""
    name = name_of(op)
    if name in CONVOLUTIONS:
        plain = op.arguments["groups"] == 1 and not op.arguments.get("transposed") and axis_maps(op)
        weight = op.args[1] if plain else None
    elif name in LINEARS:
        weight = op.args[1] if axis_maps(op) else None
    else:
        weight = op.args[0] if name == "embedding" and op.args[0].shape[0] > 4 else None
    return (
        weight
        if weight and weight in graph.weights and weight.numel >= _LARGE and op.outputs[0].numel
        else None
    )


def find_columns(graph: Graph, devices: int, refused: Collection[Op], gathered: Collection[Value]) -> Columns:
    """`refused` operations read their inputs whole. The outputs of `gathered` weights are joined at once."""
    found = Columns()
    labels: dict[Value, Labels] = {}
    tables = {divided_weight(graph, op) for op in graph.ops if name_of(op) == "embedding"}
    for op in graph.ops:
        inputs = [None if op in refused else labels.get(value) for value in op.inputs]
        weight = divided_weight(graph, op)
        linear = (
            op.args[1] if name_of(op) in LINEARS and axis_maps(op) and op.args[1] in graph.weights else None
        )
        if (
            linear
            and linear not in found.rows
            and linear not in tables
            and _reads_columns(found, op, inputs[0])
        ):
            inputs[1:] = [None] * len(inputs[1:])
        elif weight and weight not in found.columns and weight.shape[0] > 1:
            inputs = [None] * len(inputs)
            if weight not in found.rows:
                found.rows[weight] = found.groups.new(weight.shape[0])
            if name_of(op) != "embedding":
                rank = len(op.outputs[0].shape)
                found.makes[op] = along(found.rows[weight], rank - 1 if linear else 1, rank)
                if weight not in tables and weight not in gathered:
                    labels[op.outputs[0]] = found.makes[op]
        elif any(own is not None for own in inputs):
            inputs, result = ([], None) if weight or linear else _through(found, op, inputs, devices)
            if result is None:
                inputs = [None] * len(op.inputs)
            else:
                found.makes[op] = result
                labels.update((value, result) for value in op.outputs if len(value.shape) == result.ndim)
        found.reads[op] = inputs
        for value, own in zip(op.inputs, inputs, strict=True):
            if own is None:  # Once it has been joined, later readers need not keep it apart.
                labels.pop(value, None)
    return found


def _reads_columns(found: Columns, op: Op, labels: Labels | None) -> bool:
    weight = op.args[1]
    if labels is None:
        return weight in found.columns
    if varying(labels) != [labels.ndim - 1]:
        return False
    if op.target is QUANTIZED_LINEAR:  # The columns of a block stay together.
        blocks = labels.reshape(-1, FORMATS[op.args[3]].size)
        found.groups.unite(blocks, blocks[:, :1])
    return found.groups.unite(found.columns.setdefault(weight, labels.reshape(-1)), labels.reshape(-1))


def _has_grouped_heads(op: Op) -> bool:
    if op.target in (ATTENTION, PAGED_ATTENTION):
        return op.args[0].shape[1] != op.args[1].shape[1]
    return name_of(op) == "scaled_dot_product_attention" and op.arguments["enable_gqa"]


def _through(
    found: Columns, op: Op, inputs: list[Labels | None], devices: int
) -> tuple[list[Labels | None], Labels | None]:
    maps = axis_maps(op)
    if _has_grouped_heads(op):
        query, key, value = inputs[:3]
        heads = [operand.shape[-3] for operand in op.inputs[:3]]
        if query is None or key is None or value is None or heads[1] != heads[2]:
            return inputs, None
        if any(
            own.size != np.prod(own.shape[-3:]) or own.shape[-3] != n
            for own, n in zip((query, key, value), heads, strict=True)
        ):
            return inputs, None
        inputs[3:] = [None] * len(inputs[3:])
        if heads[1] < min(devices, heads[0]):
            # Too few key-value heads to go round: each is repeated wherever its query heads are.
            found.groups.unite(query, query[..., :1, :1])
            for own in (key, value):
                found.groups.unite(own, key[..., :1, :1])
            found.heads[op] = query[..., 0, 0].reshape(-1), key[..., 0, 0].reshape(-1)
            return inputs, query[..., :1, :1]
    elif maps and op.target not in _REARRANGEMENTS:
        # An input whose labels would all be united is better joined.
        for i, (read, mapping) in enumerate(zip(inputs, maps, strict=True)):
            if read is not None and read.size > 1 and all(mapping[axis] is None for axis in varying(read)):
                inputs[i] = None
    return inputs, follow(op, inputs, found.groups.unite) if any(own is not None for own in inputs) else None
