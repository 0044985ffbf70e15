"""Keep quantized weights in their blocks. Earlier passes take them for the tensors that they stand for."""

from collections import ChainMap
from dataclasses import replace

import torch

from potluck.ir.builder import Builder
from potluck.ir.experts import EXPERT_LINEAR
from potluck.ir.graph import Graph, Source, Weight
from potluck.ir.ops import Op, Value, aten
from potluck.weights.formats import FLOATS, FORMATS
from potluck.weights.operations import DEQUANTIZE, QUANTIZED_EXPERT_LINEAR, QUANTIZED_LINEAR


def with_blocks(graph: Graph) -> Graph:
    """Linear layers and lookups read the blocks. For any other reader, the weight is unpacked just before."""
    quantized = {
        value: weight
        for value, weight in graph.weights.items()
        if isinstance(weight.source, Source) and weight.source.quantized
    }
    if not quantized:
        return graph
    builder = Builder()
    new = {value: builder.weight(weight) for value, weight in graph.weights.items() if value not in quantized}
    new |= {value: value for value in graph.inputs}
    for op in graph.ops:
        builder.module, builder.recomputed = op.module, op.recomputed
        own = [value for value in op.inputs if value in quantized]
        if len(own) == 1 and (result := _on_blocks(builder, op, own[0], quantized[own[0]], new)):
            new[op.outputs[0]] = result
        else:
            unpacked = {value: _unpacked(builder, quantized[value]) for value in own}
            new.update(zip(op.outputs, builder.copy(op, ChainMap(unpacked, new)), strict=True))
    outputs = [_unpacked(builder, quantized[v]) if v in quantized else new[v] for v in graph.outputs]
    return builder.graph(graph.inputs, outputs)


def rounds_activations(graph: Graph) -> bool:
    """Whether it has quantized weights that allow that."""
    sources = (weight.source for weight in graph.weights.values())
    return any(isinstance(each, Source) and each.quantized and not each.quantized.exact for each in sources)


def _on_blocks(
    builder: Builder, op: Op, value: Value, weight: Weight, new: dict[Value, Value]
) -> Value | None:
    assert isinstance(weight.source, Source) and weight.source.quantized
    form, flipped, exact, _ = weight.source.quantized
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
