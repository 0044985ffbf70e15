"""Keep quantized weights in their blocks. Earlier passes take them for the tensors that they stand for."""

import math
from collections import ChainMap
from dataclasses import replace
from typing import NamedTuple

import torch

from potluck.ir.builder import VIEWS, Builder
from potluck.ir.experts import EXPERT_LINEAR
from potluck.ir.graph import Graph, Quantized, Source, Weight, prune
from potluck.ir.ops import Op, Value, aten
from potluck.weights.backward import QUANTIZED_EXPERT_LINEAR_BACKWARD, QUANTIZED_LINEAR_BACKWARD
from potluck.weights.cross_entropy import CROSS_ENTROPIES
from potluck.weights.formats import FLOATS, FORMATS
from potluck.weights.operations import DEQUANTIZE, QUANTIZED_EXPERT_LINEAR, QUANTIZED_LINEAR

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)


class _Alias(NamedTuple):
    """A quantized weight after some views and casts. Each reader repeats those, so none is kept."""

    weight: Weight
    steps: tuple[Op, ...] = ()

    @property
    def stored(self) -> Quantized:
        assert isinstance(self.weight.source, Source) and self.weight.source.quantized
        return self.weight.source.quantized

    def is_transposed(self) -> bool | None:
        """Whether it is the stored matrix's transpose, or that matrix, perhaps repeated. None if neither."""
        transposed = self.weight.transposed != self.stored.flipped
        for op in self.steps:
            before, after = op.args[0].shape, op.outputs[0].shape
            if op.target is aten.permute.default and len(after) == 2:
                transposed = not transposed
            elif op.target is aten.permute.default or before[-2:] != after[-2:]:
                return None
        return None if len(self.weight.shape) != 2 or self.weight.cuts else transposed

    def is_stack_transposed(self) -> bool | None:
        """The same of each matrix in a stack."""
        views = [op for op in self.steps if op.target in VIEWS]
        swaps = all(op.target is aten.permute.default and list(op.args[1]) == [0, 2, 1] for op in views)
        if len(self.weight.shape) != 3 or self.weight.cuts or not swaps:
            return None
        return bool((self.weight.transposed + self.stored.flipped + len(views)) % 2)


def with_blocks(graph: Graph, training: bool = False) -> Graph:
    """Linear layers and lookups read the blocks. For any other reader, the weight is unpacked just before.

    In `training`, products are exact, and the backward pass unpacks again what the forward pass did.
    """
    aliases = {value: _Alias(weight) for value, weight in graph.weights.items() if _is_logical(weight)}
    if not aliases:
        return graph
    forward = set(prune(replace(graph, outputs=graph.outputs[:1])).ops if training else graph.ops)
    builder = Builder()
    new = {value: builder.weight(weight) for value, weight in graph.weights.items() if value not in aliases}
    new |= {value: value for value in graph.inputs}
    for op in graph.ops:
        builder.module, builder.recomputed = op.module, op.recomputed
        own = {value: aliases[value] for value in op.inputs if value in aliases}
        if own and (op.target in VIEWS or _changes_precision(op)):
            alias = own[op.args[0]]
            aliases[op.outputs[0]] = alias._replace(steps=(*alias.steps, op))
            continue
        if op.target in CROSS_ENTROPIES:
            op, own = _with_stored_head(builder, op, own, new)
        if len(own) == 1 and (result := _on_blocks(builder, op, *next(iter(own.items())), new, training)):
            new[op.outputs[0]] = result
        else:
            again = op.recomputed or op not in forward
            unpacked = {value: _replayed(builder, alias, again) for value, alias in own.items()}
            new.update(zip(op.outputs, builder.copy(op, ChainMap(unpacked, new)), strict=True))
    outputs = [_replayed(builder, aliases[v], False) if v in aliases else new[v] for v in graph.outputs]
    return builder.graph(graph.inputs, outputs)


def rounds_activations(graph: Graph) -> bool:
    """Whether it has quantized weights that allow that."""
    sources = (weight.source for weight in graph.weights.values())
    return any(isinstance(each, Source) and each.quantized and not each.quantized.exact for each in sources)


def _is_logical(weight: Weight) -> bool:
    """Whether it stands for other numbers than those that are stored."""
    stored = weight.source.quantized if isinstance(weight.source, Source) else None
    return bool(stored and weight.dtype != FLOATS.get(stored.format, torch.uint8))


def _changes_precision(op: Op) -> bool:
    return op.target is aten._to_copy.default and op.outputs[0].dtype.is_floating_point


def _stored_matrix(builder: Builder, alias: _Alias) -> Value:
    """The blocks of a whole matrix, or its numbers if it is stored as floats."""
    weight, (form, flipped, _, _) = alias.weight, alias.stored
    rows, columns = weight.shape[::-1] if weight.transposed != flipped else weight.shape
    if form in FLOATS:
        return builder.weight(Weight(weight.source, (rows, columns), FLOATS[form], transposed=flipped))
    return builder.weight(Weight(weight.source, (rows, FORMATS[form].row_bytes(columns)), torch.uint8))


def _with_stored_head(
    builder: Builder, op: Op, own: dict[Value, _Alias], new: dict[Value, Value]
) -> tuple[Op, dict[Value, _Alias]]:
    """A cross-entropy that reads its weights as they are stored, and the aliases that it still reads."""
    inputs, weights, formats, *rest = op.args
    weights, formats = list(weights), list(formats)
    for term, value in enumerate(weights):
        if value in own and own[value].is_transposed() is False:
            weights[term] = stored = _stored_matrix(builder, own[value])
            formats[term] = own[value].stored.format if stored.dtype == torch.uint8 else ""
            new[stored] = stored
    op = replace(op, args=(inputs, weights, formats, *rest))
    return op, {value: alias for value, alias in own.items() if value in op.inputs}


def _product(builder: Builder, op: Op, alias: _Alias, new: dict[Value, Value], exact: bool) -> Value:
    """A product whose last argument is the alias, as autograd spells a linear layer and its gradient."""
    (*bias, x), (out,), form = [new[value] for value in op.args[:-1]], op.outputs, alias.stored.format
    x, blocks = builder.view(x, (math.prod(x.shape[:-1]), x.shape[-1])), _stored_matrix(builder, alias)
    shape = (x.shape[0], out.shape[-1])
    if alias.is_transposed():
        inner = bias.pop() if bias and bias[0].shape == shape[1:] else None
        y = builder.one(QUANTIZED_LINEAR, (x, blocks, inner, form, exact), shape, out.dtype)
    else:
        y = builder.one(QUANTIZED_LINEAR_BACKWARD, (x, blocks, form), shape, out.dtype)
    return builder.view(builder.one(aten.add.Tensor, (y, *bias), shape, out.dtype) if bias else y, out.shape)


def _experts(builder: Builder, op: Op, alias: _Alias, new: dict[Value, Value]) -> Value:
    """An exact `expert_linear` of the alias. The backward pass is the one that transposes it."""
    (x, stack, experts), (out,), form = op.args, op.outputs, alias.stored.format
    count, *sizes = stack.shape
    rows, columns = sizes[::-1] if (transposed := alias.is_stack_transposed()) else sizes
    shape = count, rows, FORMATS[form].row_bytes(columns)
    arguments = new[x], builder.weight(Weight(alias.weight.source, shape, torch.uint8)), new[experts], form
    if transposed:
        return builder.one(QUANTIZED_EXPERT_LINEAR_BACKWARD, arguments, out.shape, out.dtype)
    return builder.one(QUANTIZED_EXPERT_LINEAR, (*arguments, True), out.shape, out.dtype)


def _on_blocks(
    builder: Builder, op: Op, value: Value, alias: _Alias, new: dict[Value, Value], training: bool
) -> Value | None:
    weight, (form, flipped, exact, _) = alias.weight, alias.stored
    exact = exact or training
    if training and op.target in _PRODUCTS and op.inputs.index(value) == len(op.args) - 1 and not op.kwargs:
        plain = form not in FLOATS and alias.is_transposed() is not None and op.outputs[0].numel
        return _product(builder, op, alias, new, exact) if plain else None
    if training and op.target is EXPERT_LINEAR and op.args[1] is value:
        plain = form not in FLOATS and alias.is_stack_transposed() is not None
        return _experts(builder, op, alias, new) if plain else None
    if alias.steps:
        return None
    if form in FLOATS:
        if op.target is not aten.embedding.default:
            return None
        table, out = builder.weight(replace(weight, dtype=FLOATS[form])), op.outputs[0]
        return builder.cast(
            builder.one(op.target, (table, new[op.args[1]]), out.shape, table.dtype), out.dtype
        )
    if weight.transposed != flipped or any(axis == len(value.shape) - 1 for axis, _ in weight.cuts):
        return None
    shape = (*value.shape[:-1], FORMATS[form].row_bytes(value.shape[-1]))
    blocks = builder.weight(replace(weight, shape=shape, dtype=torch.uint8, transposed=False))
    args, out = op.reading(new).args, op.outputs[0]
    if op.target is aten.linear.default and args[1] is value:
        bias = op.arguments["bias"]
        return builder.one(
            QUANTIZED_LINEAR, (args[0], blocks, bias and new[bias], form, exact), out.shape, out.dtype
        )
    if op.target is EXPERT_LINEAR and args[1] is value:
        return builder.one(
            QUANTIZED_EXPERT_LINEAR, (args[0], blocks, args[2], form, exact), out.shape, out.dtype
        )
    if op.target is aten.embedding.default:
        rows = builder.one(op.target, (blocks, args[1]), (*out.shape[:-1], shape[-1]), torch.uint8)
        return builder.one(DEQUANTIZE, (rows, form, out.dtype), out.shape, out.dtype)
    return None


def _replayed(builder: Builder, alias: _Alias, recomputed: bool) -> Value:
    weight, builder.recomputed = alias.weight, recomputed
    casts = [op.outputs[0].dtype for op in alias.steps if op.target not in VIEWS]
    if casts and weight.dtype == torch.float32:  # Autocast's copy is made straight from what is stored.
        weight = replace(weight, dtype=casts[0])
    value = _unpacked(builder, weight)
    for op in alias.steps:
        (out,) = op.outputs
        if op.target in VIEWS:
            (value,) = builder.call(op.target, (value, *op.args[1:]), {}, [(out.shape, value.dtype)])
        else:
            value = builder.cast(value, out.dtype)
    return value


def _unpacked(builder: Builder, weight: Weight) -> Value:
    assert isinstance(weight.source, Source) and weight.source.quantized
    form, flipped, _, _ = weight.source.quantized
    if form in FLOATS:
        return builder.cast(builder.weight(replace(weight, dtype=FLOATS[form])), weight.dtype)
    rank, shape = len(weight.shape), weight.source.tensor.shape
    swap = [*range(rank - 2), rank - 1, rank - 2]
    *leading, columns = [shape[axis] for axis in swap] if flipped else shape
    blocks = builder.weight(Weight(weight.source, (*leading, FORMATS[form].row_bytes(columns)), torch.uint8))
    value = builder.one(DEQUANTIZE, (blocks, form, weight.dtype), (*leading, columns), weight.dtype)
    if weight.transposed != flipped:
        value = builder.permute(value, swap)
    for axis, ranges in weight.cuts:
        value = builder.cat([builder.slice(value, axis, *span) for span in ranges], axis)
    return value
