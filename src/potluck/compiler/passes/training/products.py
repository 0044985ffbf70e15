"""Give matrix products the operands that a GPU multiplies fastest: 16-bit, aligned, and in enough pieces."""

import math
from collections import Counter
from collections.abc import Callable

import torch

from potluck.backends.blocks import LARGEST_OPERAND
from potluck.compiler.passes.attention.structure import full
from potluck.compiler.passes.training.magnitudes import Magnitude, Magnitudes
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD
from potluck.ir.builder import VIEWS, Builder, begin_copy
from potluck.ir.graph import Graph
from potluck.ir.ops import Op, Value, aten
from potluck.ir.sizes import Varying
from potluck.weights.backward import QUANTIZED_LINEAR_BACKWARD
from potluck.weights.cross_entropy import CROSS_ENTROPIES, LINEAR_CROSS_ENTROPY
from potluck.weights.operations import QUANTIZED_LINEAR

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
_CONVOLUTION = aten.convolution.default
_ON_BLOCKS = (QUANTIZED_LINEAR, QUANTIZED_LINEAR_BACKWARD)
_SCORE_GAIN = 8.0  # Of queries and of keys. They overflow if their bounds make a product above 2^24.
_TILE = 128
# A quicker product gains less from being cut.
_WANTED_TILES = {torch.float32: 768, torch.float16: 384, torch.bfloat16: 384}
_SHORTEST_PART = 512
_USUAL_ROWS = 4096
_WORTH_PADDING = 1 << 28  # Multiplications.


def narrow_products(
    graph: Graph, halves: bool, supports: Callable[[Op], bool], multiplies_bf16: bool = False
) -> Graph:
    """With `halves`, fp32 operands are rounded to 16 bits. Sums, biases and results stay fp32.

    A product or attention then gives another dtype than its operands', which only the Vulkan backend takes.
    """
    if not (halves or any(op.target is aten.addmm.default for op in graph.ops)):
        return graph
    builder, new = begin_copy(graph)
    dtype = _frozen_dtype(graph) or (torch.bfloat16 if multiplies_bf16 else torch.float16)
    operands = _Operands(builder, dtype, scaled=not (multiplies_bf16 and dtype == torch.bfloat16))
    for old in graph.ops:
        builder.module, builder.recomputed = old.module, old.recomputed
        wide, op = old.outputs[0].dtype == torch.float32, old.reading(new)
        if halves and old.target in (ATTENTION, ATTENTION_BACKWARD) and wide and supports(old):
            outputs = _narrowed_attention(builder, operands.magnitudes, op)
        elif halves and old.target in CROSS_ENTROPIES and supports(old):
            outputs = _narrowed_loss(builder, operands, op)
        elif halves and old.target in _ON_BLOCKS and wide and supports(old):
            outputs = (_narrowed_on_blocks(builder, operands, op),)
        elif (old.target in _PRODUCTS or (halves and old.target is _CONVOLUTION and supports(old))) and (
            wide and _plain(old)
        ):
            outputs = (_narrowed_product(builder, operands if halves else None, op),)
        else:
            outputs = builder.copy(old, new)
        new.update(zip(old.outputs, outputs, strict=True))
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def _frozen_dtype(graph: Graph) -> torch.dtype | None:
    """That of most frozen 16-bit matrices. Products take those as they are, so other operands must match."""
    sizes: Counter[torch.dtype] = Counter()
    for value, weight in graph.weights.items():
        if not weight.is_cache and len(value.shape) == 2 and type(value.numel) is int:
            sizes[value.dtype] += value.numel
    return next((dtype for dtype, _ in sizes.most_common(1) if dtype in LARGEST_OPERAND), None)


class _Operands:
    """Rounds tensors to one 16-bit dtype. If `scaled`, each is in units of a power of two that suits it.

    So nothing overflows, gradients need no loss scale, and 28 octaves below the bound keep all 11 bits.
    It is the tensor behind the views that is rounded, so every product that reads it shares one copy.
    """

    def __init__(self, builder: Builder, dtype: torch.dtype, scaled: bool) -> None:
        self.magnitudes = Magnitudes(builder)
        self._builder, self._dtype, self._scaled = builder, dtype, scaled

    def narrowed(self, x: Value, dtype: torch.dtype | None = None) -> tuple[Value, list[Magnitude]]:
        """Also what to multiply a product of it by."""
        builder, dtype, views, units = self._builder, dtype or self._dtype, [], []
        while (op := builder.maker.get(x)) and (op.target in VIEWS or op.target is aten.unfold.default):
            views.append(op)
            x = op.args[0]
        if op and op.target is aten._to_copy.default and op.args[0].dtype == dtype:
            x = op.args[0]
        elif x.dtype != dtype:
            if self._scaled or dtype == torch.float16:
                units.append(_unit(builder, self.magnitudes.of(x), dtype))
                x = _apply(builder, aten.div.Tensor, x, *units)
            x = builder.cast(x, dtype)
        for op in reversed(views):
            x = builder.one(op.target, (x, *op.args[1:]), op.outputs[0].shape, dtype)
        return x, units


def _narrowed_product(builder: Builder, operands: _Operands | None, op: Op) -> Value:
    (out,), units = op.outputs, []
    rest: tuple[object, ...]
    if op.target in _PRODUCTS:
        *bias, a, b = op.args
        target, rest = aten.bmm.default if len(a.shape) == 3 else aten.mm.default, ()
    else:
        a, b, given, *options = op.args
        bias = [builder.view(given, given.shape + (1,) * (len(out.shape) - 2))] if given else []
        target, rest = op.target, (None, *options)
    if operands:
        (a, of_a), (b, of_b) = operands.narrowed(a), operands.narrowed(b)
        units = of_a + of_b
    result = _times(builder, builder.one(target, (a, b, *rest), out.shape, out.dtype), units)
    result = _apply(builder, aten.add.Tensor, result, *bias) if bias else result
    if operands:
        operands.magnitudes.products.add(result)
    return result


def _narrowed_on_blocks(builder: Builder, operands: _Operands, op: Op) -> Value:
    """The weight is unpacked to the input's dtype. It needs no unit, as its blocks' scales are float16."""
    (out,), arguments, bias = op.outputs, op.arguments, op.arguments.get("bias")
    x, units = operands.narrowed(op.args[0])
    _, *rest = (arguments | {"bias": None} if bias else arguments).values()
    result = _times(builder, builder.one(op.target, (x, *rest), out.shape, out.dtype), units)
    result = _apply(builder, aten.add.Tensor, result, bias) if bias else result
    operands.magnitudes.products.add(result)
    return result


def _narrowed_loss(builder: Builder, operands: _Operands, op: Op) -> tuple[Value, ...]:
    """The operands' units go into each term's scale, and into the gradients that are products of them."""
    given, inputs, weights, scales, of_inputs, of_weights = op.arguments, [], [], [], [], []
    for x, weight, scale in zip(given["inputs"], given["weights"], given["scales"], strict=True):
        own: list[Magnitude] = []
        its: list[Magnitude] = []
        if x.dtype == torch.float32:
            x, own = operands.narrowed(x, weight.dtype if weight.dtype in LARGEST_OPERAND else None)
            weight, its = operands.narrowed(weight) if weight.dtype == torch.float32 else (weight, [])
        if own or its:
            scale = _times(builder, scale or full(builder, (), 1.0, torch.float32), own + its)
        for found, item in zip(
            (inputs, weights, scales, of_inputs, of_weights), (x, weight, scale, own, its), strict=True
        ):
            found.append(item)
    arguments = given | {"inputs": inputs, "weights": weights, "scales": scales}
    if op.target is LINEAR_CROSS_ENTROPY:
        units = [[]] * (len(op.outputs) - 1) + [of_weights[0] if given["slopes"] else []]
    else:
        units = [[*of_weights, *of_inputs, []][place] for place in given["wanted"]]
    results = builder.emit(op.target, tuple(arguments.values()), {}, [(x.shape, x.dtype) for x in op.outputs])
    return tuple(_times(builder, result, own) for result, own in zip(results, units, strict=True))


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


def _times(builder: Builder, x: Value, factors: list[Magnitude]) -> Value:
    for factor in factors:
        x = _apply(builder, aten.mul.Tensor, x, factor)
    return x


def _halved(builder: Builder, x: Value, unit: Magnitude) -> Value:
    return builder.cast(_apply(builder, aten.div.Tensor, x, unit), torch.float16)


def _unit(builder: Builder, largest: Magnitude, dtype: torch.dtype = torch.float16) -> Magnitude:
    if not isinstance(largest, Value):
        return 2.0 ** math.ceil(math.log2(largest)) / LARGEST_OPERAND[dtype]
    return _power_of_two(builder, _octaves(builder, largest), 1 / LARGEST_OPERAND[dtype])


def _octaves(builder: Builder, largest: Magnitude) -> Value:
    largest = largest if isinstance(largest, Value) else full(builder, (), largest, torch.float32)
    return _apply(builder, aten.log2.default, _apply(builder, aten.clamp.default, largest, 2.0**-100))


def _power_of_two(builder: Builder, octaves: Value, factor: float) -> Value:
    power = _apply(builder, aten.exp2.default, _apply(builder, aten.ceil.default, octaves))
    # Rounding to 8 bits takes out the exponential's error.
    return builder.cast(builder.cast(_times(builder, power, [factor]), torch.bfloat16), torch.float32)


def _narrowed_attention(builder: Builder, magnitudes: Magnitudes, op: Op) -> tuple[Value, ...]:
    """The scores' scale is a constant, so the queries' unit times the keys' must be one too."""
    given = op.arguments
    queries, keys = (_octaves(builder, magnitudes.of(given[name])) for name in ("query", "key"))
    ahead = _times(builder, _apply(builder, aten.sub.Tensor, queries, keys), [0.5])
    of_query = _power_of_two(builder, ahead, 1 / _SCORE_GAIN)
    of_key = _apply(builder, aten.div.Tensor, full(builder, (), _SCORE_GAIN**-2, torch.float32), of_query)
    largest = magnitudes.of(given["value"])
    units = {"query": of_query, "key": of_key, "value": _unit(builder, largest)}
    arguments = given | {"scale": given["scale"] / _SCORE_GAIN**2}
    if op.target is ATTENTION_BACKWARD:
        units["grad"] = _unit(builder, magnitudes.of(given["grad"]))
        arguments["result"] = builder.maker[given["result"]].args[0]  # In the values' unit.
    arguments |= {name: _halved(builder, given[name], unit) for name, unit in units.items()}
    results = builder.emit(op.target, tuple(arguments.values()), {}, [(x.shape, x.dtype) for x in op.outputs])
    if op.target is ATTENTION:
        result = _times(builder, results[0], [units["value"]])
        if isinstance(largest, Value):
            magnitudes.known[result] = _times(builder, largest, [1 / (1 - given["dropout"])])
        return result, results[1]
    of_queries, of_keys = (
        _times(builder, _apply(builder, aten.div.Tensor, x, unit), [units["value"], units["grad"]])
        for x, unit in zip(results, (of_query, of_key), strict=False)
    )
    gradients = of_queries, of_keys, _times(builder, results[2], [units["grad"]])
    magnitudes.products.update(gradients)
    return gradients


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
