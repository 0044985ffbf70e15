"""`expert_linear`, as a batch of ordinary products whose matrices are picked by number."""

from collections.abc import Callable
from functools import partial

import torch

from potluck.backends.vulkan.compiler.matmul import Product
from potluck.backends.vulkan.compiler.nodes import (
    Node,
    arithmetic,
    compare,
    constant,
    coordinate,
    gather,
    node,
    reduce,
    require,
    scatter,
    where,
)
from potluck.backends.vulkan.compiler.ops.rules import rule
from potluck.backends.vulkan.compiler.views import View
from potluck.ir.experts import are_few
from potluck.ir.ops import Value

_TILE = 64  # Rows that share one expert's matrix.


@rule("potluck.expert_linear")
def expert_linear(out: Value, x: Node, weight: Node, experts: Node) -> Node:
    require(x.is_float and weight.is_float and weight.count)
    (rows, depth), count = x.shape, weight.shape[0]
    if are_few(rows, count):
        y = _picked(x.reshape([rows, 1, depth]), weight, _modulo(experts, count), out.dtype)
        return y.reshape(out.shape)
    return by_tiles(x, experts, count, lambda tiles, owners: _picked(tiles, weight, owners, out.dtype))


def _modulo(experts: Node, count: int) -> Node:
    experts = experts - arithmetic("QUOTIENT", experts, count) * count
    return where(experts < 0, experts + count, experts).retype(torch.int32)


def by_tiles(x: Node, experts: Node, count: int, multiply: Callable[[Node, Node], Node]) -> Node:
    """Each expert's rows go into tiles of its own. `multiply` gets the tiles, and the expert of each."""
    (rows, depth), experts = x.shape, _modulo(experts, count)
    tiles = rows // _TILE + count  # Enough for any choice of experts.
    seen = _running_sum(compare("EQ", experts.reshape([1, rows]), coordinate((count, rows), 0)))
    taken = arithmetic("QUOTIENT", seen.slice(1, rows - 1, 1).reshape([count]) + (_TILE - 1), _TILE)
    ends, row = _running_sum(taken), coordinate((rows,), 0)
    places = (gather(ends - taken, [experts]) * _TILE + gather(seen, [experts, row]) - 1).retype(torch.int32)
    sources = scatter(constant(0, torch.int32, [tiles * _TILE]), [places], row.retype(torch.int32))
    grouped = gather(x, [sources.reshape([tiles, _TILE, 1]), coordinate((tiles, _TILE, depth), 2)])
    owners = reduce("ADD", compare("LE", ends, coordinate((tiles, count), 0)), [1]).reshape([tiles])
    y = multiply(grouped, owners)
    y = y.reshape([tiles * _TILE, y.shape[2]])
    return gather(y, [places.reshape([rows, 1]), coordinate((rows, y.shape[1]), 1)])


def _running_sum(x: Node) -> Node:
    return node("scan", [x.to(torch.int32)], x.shape, torch.int32, (x.rank - 1, False))


def _picked(x: Node, weight: Node, picks: Node, dtype: torch.dtype) -> Node:
    kernel = partial(picked_product, half=x.dtype.itemsize == 2)
    return node("kernel", [x, weight, picks], (*x.shape[:2], weight.shape[1]), dtype, kernel)


def picked_product(x: View, weight: View, picks: View, half: bool) -> Product:
    """Each of x's matrices, times the transpose of the one that it picks."""
    left, right = (
        view.restride((view.shape[0], 1, *view.shape[1:]), (view.strides[0], 0, *view.strides[1:]))
        for view in (x, weight)
    )
    return Product((left, right), half=half, picks=picks)
