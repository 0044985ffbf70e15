"""Give matrix products the shapes that a GPU multiplies fastest: aligned, and in enough pieces."""

import math

import torch

from potluck.ir.builder import Builder, begin_copy
from potluck.ir.graph import Graph
from potluck.ir.ops import Op, Value, aten
from potluck.ir.sizes import Varying

_TILE = 128
# A quicker product gains less from being cut.
_WANTED_TILES = {torch.float32: 768, torch.float16: 384, torch.bfloat16: 384}
_SHORTEST_PART = 512
_USUAL_ROWS = 4096
_WORTH_PADDING = 1 << 28  # Multiplications.


def tile_products(graph: Graph) -> Graph:
    """Pad odd rows, and cut long sums into parts. This needs a call's own sizes."""
    builder, new = begin_copy(graph)
    for op in graph.ops:
        if (
            op.target in (aten.mm.default, aten.bmm.default)
            and is_plain(op)
            and op.outputs[0].dtype == torch.float32
        ):
            builder.recomputed = op.recomputed
            new[op.outputs[0]] = _product(builder, *op.reading(new).args)
        else:
            new.update(zip(op.outputs, builder.copy(op, new), strict=True))
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def is_plain(op: Op) -> bool:
    return not op.kwargs and all(value.numel for value in op.inputs)


def _product(builder: Builder, a: Value, b: Value) -> Value:
    rows, columns = a.shape[-2], b.shape[-1]
    if len(a.shape) == 2 and a.numel * columns >= _WORTH_PADDING:
        a, b = _aligned(builder, a, b)
    *batch, m, k = a.shape
    n = b.shape[-1]
    # Each number of parts is another kernel, so it must not follow the batch's size. The backend cuts a sum
    # whose own length varies.
    tiles = math.prod(math.ceil((_USUAL_ROWS if type(size) is Varying else size) / _TILE) for size in (m, n))
    wanted, parts = 0 if type(k) is Varying else _WANTED_TILES[a.dtype], 1
    while tiles * parts < wanted and k % (16 * parts) == 0 and k >= 2 * parts * _SHORTEST_PART:
        parts *= 2
    if parts == 1 or math.prod(batch) > 1:
        result = builder.one(
            aten.bmm.default if batch else aten.mm.default, (a, b), (*batch, m, n), torch.float32
        )
    else:
        # A weight's gradient is a long sum into few tiles, which would leave most of a GPU idle.
        a = builder.permute(builder.view(a, (m, parts, k // parts)), (1, 0, 2))
        b = builder.view(b, (parts, k // parts, n))
        pieces = builder.one(aten.bmm.default, (a, b), (parts, m, n), torch.float32)
        if parts > 4:
            result = builder.one(aten.sum.dim_IntList, (pieces, [0]), (m, n), torch.float32)
        else:
            result = builder.select(pieces, 0, 0)
            for part in range(1, parts):
                result = builder.one(
                    aten.add.Tensor, (result, builder.select(pieces, 0, part)), (m, n), torch.float32
                )
        result = builder.view(result, (*batch, m, n))
    return builder.slice(builder.slice(result, len(batch), 0, rows), len(batch) + 1, 0, columns)


def _aligned(builder: Builder, a: Value, b: Value) -> tuple[Value, Value]:
    """Rows of an odd length, such as a vocabulary of 50,257, cannot be read 16 bytes at a time: pad them."""

    def stored(x: Value) -> tuple[Value, bool]:
        op = builder.maker.get(x)
        return (op.args[0], True) if op and op.target is aten.permute.default else (x, False)

    sizes = [*a.shape, b.shape[1]]  # M, K and N.
    for first, x in enumerate((a, b)):
        axis = first + (not stored(x)[1])
        if sizes[axis] % 8:
            sizes[axis] += -sizes[axis] % (256 if sizes[axis] > 8192 else 8)

    def padded(x: Value, shape: list[int]) -> Value:
        base, flipped = stored(x)
        shape = shape[::-1] if flipped else shape
        if tuple(shape) == base.shape:
            return x
        padding = [0, shape[1] - base.shape[1], 0, shape[0] - base.shape[0]]
        base = builder.one(aten.constant_pad_nd.default, (base, padding), shape, x.dtype)
        return builder.permute(base, (1, 0)) if flipped else base

    return padded(a, sizes[:2]), padded(b, sizes[1:])
