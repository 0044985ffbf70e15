"""Run attention in the 16 bits that its operands came in.

A trace takes torch's plain attention, which widens them to fp32 first. A fused kernel sums in fp32 by itself,
so the wide copies would only take memory, and keep a GPU from its matrix units.
"""

import torch

from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD
from potluck.ir.builder import VIEWS, Builder, begin_copy
from potluck.ir.graph import Graph
from potluck.ir.ops import Op, Value, aten

_HALVES = (torch.bfloat16, torch.float16)


def with_narrow_attention(graph: Graph) -> Graph:
    if not any(op.target is aten._to_copy.default and op.args[0].dtype in _HALVES for op in graph.ops):
        return graph
    builder, new = begin_copy(graph)
    for old in graph.ops:
        outputs: tuple[Value, ...] | None = None
        builder.module = old.module
        if old.target in (ATTENTION, ATTENTION_BACKWARD):
            outputs = _narrowed(builder, old.reading(new))
        elif old.target is aten._to_copy.default and old.outputs[0].dtype in _HALVES:
            narrow = _source(builder, new[old.args[0]])
            outputs = (narrow,) if narrow and narrow.dtype == old.outputs[0].dtype else None
        new.update(zip(old.outputs, outputs or builder.copy(old, new), strict=True))
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def _source(builder: Builder, x: Value) -> Value | None:
    """The same numbers in 16 bits, if x only widens those."""
    if (op := builder.maker.get(x)) is None or x.dtype != torch.float32:
        return None
    if op.target is aten._to_copy.default:
        return op.args[0] if op.args[0].dtype in _HALVES else None
    if op.target in VIEWS and (base := _source(builder, op.args[0])):
        return builder.one(op.target, (base, *op.args[1:]), x.shape, base.dtype)
    return None


def _narrowed(builder: Builder, op: Op) -> tuple[Value, ...] | None:
    operands = {name: x for name in ("query", "key", "value") if (x := _source(builder, op.arguments[name]))}
    if len(operands) < 3 or len(dtypes := {x.dtype for x in operands.values()}) > 1:
        return None
    (dtype,) = dtypes
    if op.target is ATTENTION_BACKWARD:
        for name in ("grad", "result"):
            operands[name] = builder.cast(_source(builder, op.arguments[name]) or op.arguments[name], dtype)
    # The normalizer, which has three axes, is fp32 in any case.
    results = [(x.shape, dtype if len(x.shape) == 4 else x.dtype) for x in op.outputs]
    made = builder.emit(op.target, tuple((op.arguments | operands).values()), {}, results)
    return tuple(builder.cast(x, torch.float32) for x in made)
