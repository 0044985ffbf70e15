"""Turn a captured decoding step into one whose keys and values stay on the devices, at any length."""

from dataclasses import replace

import torch

from potluck.errors import Error
from potluck.ir.builder import begin_copy
from potluck.ir.graph import DeviceState, Graph, Weight
from potluck.ir.ops import Op, Value, aten


def with_caches(graph: Graph) -> Graph:
    """Each `index_copy` into zeros at the tokens' slots, the third input, becomes a write to a cache."""
    builder, new = begin_copy(graph)
    caches = 0
    for op in graph.ops:
        if op.target is aten.index_copy.default and op.args[2] is graph.inputs[2]:
            (out,), builder.module = op.outputs, op.module
            cache = builder.weight(Weight(DeviceState(f"cache {caches}"), out.shape, out.dtype))
            arguments = (cache, *op.reading(new).args[1:])
            new[out], caches = (
                builder.one(aten.index_copy_.default, arguments, out.shape, out.dtype),
                caches + 1,
            )
        else:
            new.update(zip(op.outputs, builder.copy(op, new), strict=True))
    if not caches:
        raise Error("generate cannot run this model: it keeps no keys and values, as a transformer does.")
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def choosing_greedily(graph: Graph) -> Graph:
    """A step that gives the likeliest token in the place of the logits."""
    (logits,) = graph.outputs
    chosen = Value("token", logits.shape[:-1], torch.int64)
    return replace(
        graph, ops=(*graph.ops, Op(aten.argmax.default, (logits, -1), {}, (chosen,))), outputs=(chosen,)
    )


def feeding_itself(graph: Graph) -> Graph:
    """A greedy step that keeps its choice on the devices, where a step of one token reads its input."""
    builder, new = begin_copy(graph)
    tokens, (chosen,) = graph.inputs[0], graph.outputs
    kept = builder.weight(Weight(DeviceState("token"), (*chosen.shape, 1), chosen.dtype))
    if tokens.shape == kept.shape:
        new[tokens] = kept
    for op in graph.ops:
        new.update(zip(op.outputs, builder.copy(op, new), strict=True))
    builder.one(aten.copy_.default, (kept, builder.view(new[chosen], kept.shape)), kept.shape, kept.dtype)
    return builder.graph(graph.inputs, [new[chosen]])
