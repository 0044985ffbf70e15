"""`expert_linear`, as a batch of ordinary products whose matrices are picked by number."""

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
    experts = experts - arithmetic("QUOTIENT", experts, count) * count
    experts = where(experts < 0, experts + count, experts).retype(torch.int32)
    if are_few(rows, count):
        return _picked(x.reshape([rows, 1, depth]), weight, experts, out.dtype).reshape(out.shape)
    # Each expert's rows go into tiles of its own. There are enough tiles for any choice of experts.
    tiles = rows // _TILE + count
    seen = _running_sum(compare("EQ", experts.reshape([1, rows]), coordinate((count, rows), 0)))
    taken = arithmetic("QUOTIENT", seen.slice(1, rows - 1, 1).reshape([count]) + (_TILE - 1), _TILE)
    ends, row = _running_sum(taken), coordinate((rows,), 0)
    places = (gather(ends - taken, [experts]) * _TILE + gather(seen, [experts, row]) - 1).retype(torch.int32)
    sources = scatter(constant(0, torch.int32, [tiles * _TILE]), [places], row.retype(torch.int32))
    grouped = gather(x, [sources.reshape([tiles, _TILE, 1]), coordinate((tiles, _TILE, depth), 2)])
    owners = reduce("ADD", compare("LE", ends, coordinate((tiles, count), 0)), [1]).reshape([tiles])
    y = _picked(grouped, weight, owners, out.dtype).reshape([tiles * _TILE, out.shape[1]])
    return gather(y, [places.reshape([rows, 1]), coordinate(out.shape, 1)])


def _running_sum(x: Node) -> Node:
    return node("scan", [x.to(torch.int32)], x.shape, torch.int32, (x.rank - 1, False))


def _picked(x: Node, weight: Node, picks: Node, dtype: torch.dtype) -> Node:
    """Each of x's matrices, times the transpose of the one that it picks."""

    def kernel(a: View, b: View, numbers: View) -> Product:
        left, right = (
            view.restride((view.shape[0], 1, *view.shape[1:]), (view.strides[0], 0, *view.strides[1:]))
            for view in (a, b)
        )
        return Product((left, right), half=x.dtype.itemsize == 2, picks=numbers)

    return node("kernel", [x, weight, picks], (*x.shape[:2], weight.shape[1]), dtype, kernel)
