"""Give matrix products the operands that a GPU multiplies fastest, which are of 16 bits."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import cast

import torch

from potluck.backends.blocks import LARGEST_OPERAND
from potluck.compiler.passes.attention.structure import full
from potluck.compiler.passes.training.adapters import widens
from potluck.compiler.passes.training.magnitudes import Magnitude, Magnitudes
from potluck.compiler.passes.training.tiles import is_plain
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD
from potluck.ir.builder import VIEWS, Builder, begin_copy
from potluck.ir.graph import Graph, readers
from potluck.ir.ops import Op, Value, aten
from potluck.weights.backward import QUANTIZED_EXPERT_LINEAR_BACKWARD, QUANTIZED_LINEAR_BACKWARD
from potluck.weights.cross_entropy import CROSS_ENTROPIES, LINEAR_CROSS_ENTROPY_BACKWARD
from potluck.weights.operations import QUANTIZED_EXPERT_LINEAR, QUANTIZED_LINEAR

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
_CONVOLUTION = aten.convolution.default
_ON_BLOCKS = (
    QUANTIZED_LINEAR,
    QUANTIZED_LINEAR_BACKWARD,
    QUANTIZED_EXPERT_LINEAR,
    QUANTIZED_EXPERT_LINEAR_BACKWARD,
)
_SCORE_GAIN = 8.0  # Of queries and of keys. They overflow if their bounds make a product above 2^24.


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
    terms = _terms(graph) if halves else {}
    for old in graph.ops:
        builder.module, builder.recomputed = old.module, old.recomputed
        wide, op = old.outputs[0].dtype == torch.float32, old.reading(new)
        if halves and old.target in (ATTENTION, ATTENTION_BACKWARD) and wide and supports(old):
            outputs = _narrowed_attention(builder, operands.magnitudes, op)
        elif halves and old.target in CROSS_ENTROPIES and supports(old):
            outputs = _narrowed_loss(builder, operands, op)
        elif halves and old.target in _ON_BLOCKS and wide and supports(old):
            outputs = (operands.result(_narrowed_on_blocks(builder, operands, op), old in terms),)
        elif halves and old.target is aten.add.Tensor and wide and operands.are_results(op.args):
            outputs = (operands.result(builder.copy(old, new)[0], old in terms),)
        elif halves and old.target in (*_PRODUCTS, _CONVOLUTION) and wide and is_plain(old) and supports(old):
            of_adapter = terms.get(old) == 0 and old.target is aten.mm.default and widens(old)
            outputs = (operands.result(_narrowed_product(builder, operands, op, of_adapter), old in terms),)
        elif old.target is aten.addmm.default and wide and is_plain(old):
            outputs = (_narrowed_product(builder, None, op, False),)
        else:
            outputs = builder.copy(old, new)
        new.update(zip(old.outputs, outputs, strict=True))
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def _terms(graph: Graph) -> dict[Op, int]:
    """The operations whose result is only added to something as large, and on which side."""
    read_by, found = readers(graph.ops), {}
    for op in graph.ops:
        x, (reader, *others) = op.outputs[0], read_by.get(op.outputs[0], [op])
        if reader.target is aten.view.default and not others:
            x, (reader, *others) = reader.outputs[0], read_by.get(reader.outputs[0], [op])
        alike = [each.shape for each in reader.inputs] == [x.shape] * 2
        if reader.target is aten.add.Tensor and alike and x in reader.inputs and not others:
            found[op] = reader.inputs.index(x)
    return found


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

    def result(self, x: Value, only_added: bool) -> Value:
        """Note a product's result. Beside plain bfloat16 operands it is stored so too, as under autocast."""
        if not (self._scaled or only_added or type(x.numel) is int):  # A weight's gradient has a fixed size.
            x = self._builder.cast(self._builder.cast(x, self._dtype), x.dtype)
        self.magnitudes.products.add(x)
        return x

    def are_results(self, terms: Sequence[object]) -> bool:
        """Whether all are products' results of one size, so that one of those can write their sum."""
        if not all(isinstance(x, Value) for x in terms):
            return False
        makers = [(x, self._builder.maker.get(x)) for x in cast(Sequence[Value], terms)]
        bases = [op.args[0] if op and op.target is aten.view.default else x for x, op in makers]
        return len({x.numel for x in bases}) == 1 and self.magnitudes.products.issuperset(bases)

    def narrowed(self, x: Value, dtype: torch.dtype | None = None) -> tuple[Value, list[Magnitude]]:
        """Also what to multiply a product of it by."""
        builder, dtype, views, units = self._builder, dtype or self._dtype, [], []
        while (op := builder.maker.get(x)) and (op.target in VIEWS or op.target is aten.unfold.default):
            if _merges_heads(builder, op):
                break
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


def _merges_heads(builder: Builder, op: Op) -> bool:
    """Whether a view must copy attention's heads together. The rounding can then be that copy."""
    before = builder.maker.get(op.args[0])
    swaps = before and before.target is aten.permute.default and list(before.args[1]) == [0, 2, 1, 3]
    return op.target is aten.view.default and bool(swaps) and len(op.outputs[0].shape) == 2


def _narrowed_product(builder: Builder, operands: _Operands | None, op: Op, of_adapter: bool) -> Value:
    """An adapter's term is stored until the layer's own product adds it, so it is stored in bfloat16."""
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
    sums = builder.one(target, (a, b, *rest), out.shape, torch.bfloat16 if of_adapter else out.dtype)
    result = _times(builder, builder.cast(sums, out.dtype), units)
    return _apply(builder, aten.add.Tensor, result, *bias) if bias else result


def _narrowed_on_blocks(builder: Builder, operands: _Operands, op: Op) -> Value:
    """The weight is unpacked to the input's dtype. It needs no unit, as its blocks' scales are float16."""
    (out,), arguments, bias = op.outputs, op.arguments, op.arguments.get("bias")
    x, units = operands.narrowed(op.args[0])
    _, *rest = (arguments | {"bias": None} if bias else arguments).values()
    result = _times(builder, builder.one(op.target, (x, *rest), out.shape, out.dtype), units)
    return _apply(builder, aten.add.Tensor, result, bias) if bias else result


def _narrowed_loss(builder: Builder, operands: _Operands, op: Op) -> tuple[Value, ...]:
    """The operands' units go into each term's scale, and into the gradients that are products of them."""

    def times(factor: Value | None, units: list[Magnitude]) -> Value | None:
        return _times(builder, factor or full(builder, (), 1.0, torch.float32), units) if units else factor

    given = op.arguments
    inputs, weights = ([(x, list[Magnitude]()) for x in given[name]] for name in ("inputs", "weights"))
    for term, (x, weight) in enumerate(zip(given["inputs"], given["weights"], strict=True)):
        if x.dtype == torch.float32:
            inputs[term] = operands.narrowed(x, weight.dtype if weight.dtype in LARGEST_OPERAND else None)
            weights[term] = operands.narrowed(weight) if weight.dtype == x.dtype else (weight, [])
    scales = [times(scale, x[1] + w[1]) for scale, x, w in zip(given["scales"], inputs, weights, strict=True)]
    arguments = given | {
        "inputs": [x for x, _ in inputs],
        "weights": [w for w, _ in weights],
        "scales": scales,
    }
    if op.target is LINEAR_CROSS_ENTROPY_BACKWARD:
        units = [*(own for _, own in weights + inputs), []]
        arguments["factors"] = [
            times(factor, units[place])
            for factor, place in zip(given["factors"], given["wanted"], strict=True)
        ]
    *first, last = builder.emit(
        op.target, tuple(arguments.values()), {}, [(x.shape, x.dtype) for x in op.outputs]
    )
    return *first, _times(builder, last, weights[0][1] if given.get("slopes") else [])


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
