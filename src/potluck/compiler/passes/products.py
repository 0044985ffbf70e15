"""Give matrix products the operands that a GPU multiplies fastest: 16-bit, aligned, and in enough pieces."""

import math
from collections.abc import Callable

import torch

from potluck.compiler.passes.recompute import SOFTMAXES
from potluck.ir.builder import VIEWS, Builder, begin_copy
from potluck.ir.graph import Graph
from potluck.ir.ops import Op, Value, aten
from potluck.ir.sizes import Varying

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
_CONVOLUTION = aten.convolution.default
_HALF_TOP = 2.0**14  # What an operand's largest magnitude is scaled up to, at most. float16 ends at 65,504.
_TILE = 128
_WANTED_TILES = {torch.float32: 768, torch.float16: 384}  # A quicker product gains less from being cut.
_SHORTEST_PART = 512
_USUAL_ROWS = 4096
_WORTH_PADDING = 1 << 28  # Multiplications.


def narrow_products(graph: Graph, halves: bool, supports: Callable[[Op], bool]) -> Graph:
    """With `halves`, fp32 operands are rounded to float16. Sums, biases and results stay fp32.

    A product's result then has another dtype than its operands, which only the Vulkan backend takes.
    """
    if not (halves or any(op.target is aten.addmm.default for op in graph.ops)):
        return graph
    builder, new = begin_copy(graph)
    for old in graph.ops:
        out = old.outputs[0]
        wanted = old.target in _PRODUCTS or (halves and old.target is _CONVOLUTION and supports(old))
        if not (wanted and _plain(old) and out.dtype == torch.float32):
            new.update(zip(old.outputs, builder.copy(old, new), strict=True))
            continue
        args = old.reading(new).args
        rest: tuple[object, ...]
        if old.target in _PRODUCTS:
            *bias, a, b = args
            target, rest = aten.bmm.default if len(a.shape) == 3 else aten.mm.default, ()
        else:
            a, b, given, *options = args
            bias = [builder.view(given, given.shape + (1,) * (len(out.shape) - 2))] if given else []
            target, rest = old.target, (None, *options)
        operands, units = _narrowed(builder, a, b) if halves else ([a, b], [])
        result = _times(builder, builder.one(target, (*operands, *rest), out.shape, out.dtype), units)
        new[out] = _apply(builder, aten.add.Tensor, result, *bias) if bias else result
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def tile_products(graph: Graph) -> Graph:
    """Pad odd rows, and cut long sums into parts. This needs a call's own sizes."""
    builder, new = begin_copy(graph)
    for op in graph.ops:
        if (
            op.target in (aten.mm.default, aten.bmm.default)
            and _plain(op)
            and op.outputs[0].dtype == torch.float32
        ):
            builder.recomputed = op.recomputed
            new[op.outputs[0]] = _product(builder, *op.reading(new).args)
        else:
            new.update(zip(op.outputs, builder.copy(op, new), strict=True))
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def _plain(op: Op) -> bool:
    return not op.kwargs and all(value.numel for value in op.inputs)


def _apply(builder: Builder, target: object, x: Value, *others: object) -> Value:
    return builder.one(target, (x, *others), x.shape, x.dtype)


def _times(builder: Builder, x: Value, factors: list[Value | float]) -> Value:
    for factor in factors:
        x = _apply(builder, aten.mul.Tensor, x, factor)
    return x


def _narrowed(builder: Builder, *operands: Value) -> tuple[list[Value], list[Value | float]]:
    """Each operand in float16, in units of a power of two that suits its largest magnitude.

    So nothing overflows, gradients need no loss scale, and 28 octaves below the largest keep all 11 bits.
    It is the tensor behind the views that is rounded, so every product that reads it shares one copy.
    """
    halves, units = [], []
    for x in operands:
        views = []
        while (op := builder.maker.get(x)) and (op.target in VIEWS or op.target is aten.unfold.default):
            views.append(op)
            x = op.args[0]
        unit: Value | float
        if bound := _bound(builder, x):
            unit = 2.0 ** math.ceil(math.log2(bound)) / _HALF_TOP
            scaled = _apply(builder, aten.mul.Tensor, x, 1 / unit)
        else:
            unit = _unit(builder, x)
            scaled = _apply(builder, aten.div.Tensor, x, unit)
        x = builder.cast(scaled, torch.float16)
        for op in reversed(views):
            x = builder.one(op.target, (x, *op.args[1:]), op.outputs[0].shape, torch.float16)
        halves.append(x)
        units.append(unit)
    return halves, units


def _unit(builder: Builder, x: Value) -> Value:
    sizes = _apply(builder, aten.abs.default, builder.view(x, [x.numel]))
    largest = builder.one(aten.amax.default, (sizes, [0]), (), x.dtype)
    unit = _apply(builder, aten.clamp.default, largest, 2.0**-100)
    for target in (aten.log2.default, aten.ceil.default, aten.exp2.default):
        unit = _apply(builder, target, unit)
    # Rounding to 8 bits takes out the exponential's error.
    unit = builder.cast(_apply(builder, aten.mul.Tensor, unit, 1 / _HALF_TOP), torch.bfloat16)
    return builder.cast(unit, x.dtype)


def _bound(builder: Builder, x: Value | float) -> float | None:
    """A bound on the magnitudes that takes no pass over them: attention's weights have one."""
    if not isinstance(x, Value):
        return abs(x) if isinstance(x, int | float) else None
    op = builder.maker.get(x)
    if x.dtype == torch.bool or (op and op.target in SOFTMAXES):
        return 1.0
    if op and op.target in (aten.mul.Tensor, aten.mul.Scalar):
        first, second = (_bound(builder, factor) for factor in op.args)
        return first and second and first * second
    return None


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
                result = _apply(builder, aten.add.Tensor, result, builder.select(pieces, 0, part))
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
