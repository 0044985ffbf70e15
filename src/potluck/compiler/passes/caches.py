"""Turn a captured decoding step into one whose keys and values stay on the devices, at any length."""

from typing import Any

import torch

from potluck.errors import Error
from potluck.ir.builder import Builder, begin_copy
from potluck.ir.graph import Graph, Weight, substitute
from potluck.ir.ops import Op, Value, aten

# A step is captured once, for this many tokens and caches of this many slots. Both are primes, and larger
# than any real size, so a number that one of them divides is a multiple of that size, and can be rewritten.
PLACEHOLDER_TOKENS = 2_000_003
PLACEHOLDER_SLOTS = 7_000_003
_NEAR = 256  # A number this close to such a multiple is an offset from it, as the last token's index is.


def with_caches(graph: Graph, count: int, length: int, greedy: bool) -> Graph:
    """The step for `count` tokens, with caches of `length` slots. `greedy` adds an argmax.

    Its third input is the tokens' slots, and each `index_copy` into zeros there becomes a write to a cache.
    """
    slots = graph.inputs[2]

    def resized(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return type(item)(map(resized, item))
        if type(item) is not int or abs(item) < PLACEHOLDER_TOKENS // 2:
            return item
        for placeholder, size in ((PLACEHOLDER_SLOTS, length), (PLACEHOLDER_TOKENS, count)):
            times, offset = divmod(item + _NEAR, placeholder)
            if offset == _NEAR or (offset < 2 * _NEAR and abs(times) == 1):
                return resized(times) * size + offset - _NEAR
        return item

    def shape_of(value: Value) -> tuple[int, ...]:
        shape = resized(value.shape)
        sizes = zip(shape, value.shape, strict=True)
        if any(size < 0 or size == old > PLACEHOLDER_TOKENS // 2 for size, old in sizes):
            raise Error("generate cannot run this model: its attention does not fit a cache of fixed length.")
        return shape

    builder = Builder()
    new = {value: builder.weight(weight) for value, weight in graph.weights.items()}
    new |= {value: Value(value.name, shape_of(value), value.dtype) for value in graph.inputs}
    caches = 0
    for op in graph.ops:
        builder.module = op.module
        args, kwargs = substitute((resized(op.args), dict(op.kwargs)), new.__getitem__)
        results = [(shape_of(value), value.dtype) for value in op.outputs]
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
