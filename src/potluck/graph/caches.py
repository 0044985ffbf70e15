"""Turn a captured decoding step into one whose keys and values stay on the devices, at any length."""

from typing import Any

import torch

from potluck.backends.interface import Op, Value, aten
from potluck.errors import Error
from potluck.graph.builder import Builder, begin_copy
from potluck.graph.ir import Graph, Weight, substitute

# A step is captured once, with caches of this many slots. It is a prime and larger than any real size,
# so a size that it divides is a multiple of the caches' length, and can be rewritten for another.
PLACEHOLDER_SLOTS = 1_000_003


def with_caches(graph: Graph, slots: Value, length: int, greedy: bool) -> Graph:
    """Each `index_copy` into zeros at `slots` becomes a write to a cache. `greedy` adds an argmax."""

    def resized(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return type(item)(map(resized, item))
        if type(item) is not int or item < PLACEHOLDER_SLOTS // 2:
            return item
        if 0 < min(item % PLACEHOLDER_SLOTS, -item % PLACEHOLDER_SLOTS) < 256:
            raise Error("generate cannot run this model: its attention adds to the keys of its cache.")
        return item if item % PLACEHOLDER_SLOTS else item // PLACEHOLDER_SLOTS * length

    builder = Builder()
    new = {value: builder.weight(weight) for value, weight in graph.weights.items()}
    new |= {value: Value(value.name, resized(value.shape), value.dtype) for value in graph.inputs}
    caches = 0
    for op in graph.ops:
        builder.module = op.module
        args, kwargs = substitute((resized(op.args), dict(op.kwargs)), new.__getitem__)
        results = [(resized(value.shape), value.dtype) for value in op.outputs]
        if _fills_a_cache(op, slots):
            cache = builder.weight(Weight(f"cache {caches}", *results[0]))
            new[op.outputs[0]] = builder.emit(aten.index_copy_.default, (cache, *args[1:]), {}, results)[0]
            caches += 1
        else:
            new.update(zip(op.outputs, builder.call(op.target, args, kwargs, results), strict=True))
    if not caches:
        raise Error("generate cannot run this model: it keeps no keys and values, as a transformer does.")
    (result,) = (new[value] for value in graph.outputs)
    if greedy:
        result = builder.one(aten.argmax.default, (result, -1), result.shape[:-1], torch.int64)
    return builder.graph([new[value] for value in graph.inputs], [result])


def feeding_itself(graph: Graph) -> Graph:
    """A greedy step that keeps its choice on the devices, where a step of one token reads its input."""
    builder, new = begin_copy(graph)
    tokens, (chosen,) = graph.inputs[0], graph.outputs
    kept = builder.weight(Weight("token", (*chosen.shape, 1), chosen.dtype))
    if tokens.shape == kept.shape:
        new[tokens] = kept
    for op in graph.ops:
        new.update(zip(op.outputs, builder.copy(op, new), strict=True))
    builder.one(aten.copy_.default, (kept, builder.view(new[chosen], kept.shape)), kept.shape, kept.dtype)
    return builder.graph(graph.inputs, [new[chosen]])


def _fills_a_cache(op: Op, slots: Value) -> bool:
    return op.target is aten.index_copy.default and op.args[2] is slots
