"""Reads and writes at computed places. Every index from a tensor is checked on the device."""

from functools import partial
from typing import Any

from potluck.backends.vulkan.compiler.nodes import (
    Node,
    broadcast,
    checked,
    constant,
    coordinate,
    gather,
    require,
    resized,
    scatter,
)
from potluck.backends.vulkan.compiler.ops.rules import rule
from potluck.backends.vulkan.compiler.views import Shape
from potluck.ir.ops import Value


def _advanced(shape: Shape, indices: list[Node | None], *, negative: bool) -> list[Node]:
    """NumPy's advanced indexing, as one index for each axis, all of the result's rank."""
    given = {
        axis: checked(index, shape[axis], negative=negative) for axis, index in enumerate(indices) if index
    }
    require(given)
    block = broadcast(*(index.shape for index in given.values()))
    rest = [axis for axis in range(len(shape)) if axis not in given]
    # The indexed axes stay in place if they are neighbours, and otherwise come first.
    at = min(given) if max(given) - min(given) + 1 == len(given) else 0
    result = (*(shape[axis] for axis in rest[:at]), *block, *(shape[axis] for axis in rest[at:]))
    placed = {
        axis: index.reshape(index.shape + (1,) * (len(rest) - at)).expand(result)
        for axis, index in given.items()
    }
    placed |= {
        axis: coordinate(result, place + len(block) * (place >= at)) for place, axis in enumerate(rest)
    }
    return [placed[axis] for axis in range(len(shape))]


def _along(x: Node, axis: int, index: Node) -> list[Node]:
    require(x.shape)
    return _advanced(x.shape, [*[None] * (axis % x.rank), index], negative=False)


def _pointwise(x: Node, axis: int, index: Node) -> list[Node]:
    require(x.shape and index.rank == x.rank)
    indices = [coordinate(index.shape, each) for each in range(x.rank)]
    indices[axis] = checked(index, x.shape[axis], negative=False)
    return indices


@rule("embedding")
def embedding(out: Value, table: Node, index: Node, *_: Any) -> Node:
    return gather(table, _along(table, 0, index))


@rule("index_select")
def index_select(out: Value, x: Node, axis: int, index: Node) -> Node:
    return gather(x, _along(x, axis, index))


@rule("index.Tensor")
def index(out: Value, x: Node, indices: list[Node | None]) -> Node:
    return gather(x, _advanced(x.shape, indices, negative=True))


@rule("gather")
def take(out: Value, x: Node, axis: int, index: Node, *_: Any) -> Node:
    return gather(x, _pointwise(x, axis, index))


@rule("index_put")
def index_put(out: Value, x: Node, indices: list[Node | None], values: Node, accumulate: bool) -> Node:
    return scatter(x, _advanced(x.shape, indices, negative=True), values, add=accumulate)


@rule("index_copy")
def index_copy(out: Value, x: Node, axis: int, index: Node, values: Node, in_place: bool = False) -> Node:
    indices = _along(x, axis, index.reshape([index.numel]))
    return scatter(x, indices, values.reshape(resized(x.shape, axis, index.numel)), in_place=in_place)


rule("index_copy_")(partial(index_copy, in_place=True))


@rule("scatter.src scatter.value")
def put(out: Value, x: Node, axis: int, index: Node, values: Node | float, add: bool = False) -> Node:
    indices = _pointwise(x, axis, index)
    if not isinstance(values, Node):
        return scatter(x, indices, constant(values, x.dtype))
    for each, size in enumerate(index.shape):
        values = values.slice(each, 0, size)
    return scatter(x, indices, values, add=add)


rule("scatter_add")(partial(put, add=True))
