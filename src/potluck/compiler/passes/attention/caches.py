"""Turn one request's step, as transformers runs it, into a step of many requests over a paged cache.

In the trace, each layer joins its new keys and values to those of `past` earlier tokens, and attends under a
mask made from the lengths. Here the new ones are written to slots of a cache, and attention reads pages. What
remains must treat each token apart, since its neighbours may then be another request's.
"""

import functools
from typing import Any, NamedTuple

import sympy
import torch

from potluck.backends.interface import Split
from potluck.backends.torch.codegen import compile_split
from potluck.errors import NotForTheEngine
from potluck.ir.attention import ATTENTION, PAGED_ATTENTION
from potluck.ir.builder import Builder, begin_copy
from potluck.ir.graph import DeviceState, Graph, Weight, prune
from potluck.ir.ops import Op, Value, aten
from potluck.ir.symbols import Binding, specialize

_SDPA = aten.scaled_dot_product_attention.default
_PROBED = 4  # Queries.
_HIDDEN = -1e4  # A bias of this or less hides a key.


class TracedInputs(NamedTuple):
    """The model reads the first four. The passes use the others, which are traced to give them symbols."""

    tokens: Any  # [1, tokens]
    positions: Any  # [1, tokens]
    lengths: Any  # [1, tokens]: of each token's request.
    past: Any  # [earlier tokens]: only its size matters.
    pool: Any  # [slots]: only its size matters.
    slots: Any  # [tokens]: where each one's key and value go.
    spans: Any  # [tokens, 2]: 0, and one past its position. For padding, 0 and 0.
    pages: Any  # [rows, width]
    picks: Any  # [picks]: the tokens whose logits are wanted.


def with_caches(graph: Graph, context: int, halves: bool, has_window: bool) -> Graph:
    """Raises `NotForTheEngine` for any other attention.

    `context` is the most tokens that a request has. With `halves`, attention in fp32 becomes fp16.
    `has_window` says that the model's own cache forgets old keys, which some mask must then hide too.
    """
    inputs = TracedInputs(*graph.inputs)
    (past,), (builder, new) = inputs.past.shape, begin_copy(graph)
    window = functools.cache(lambda mask: _window(graph, mask, context))
    caches: dict[Value, Value] = {}
    windows = set()

    def written(fresh: Value) -> Value:
        if fresh not in caches:
            shape = (*fresh.shape[:2], *inputs.pool.shape, fresh.shape[3])
            cache = builder.weight(Weight(DeviceState(f"cache {len(caches)}"), shape, fresh.dtype))
            arguments = (cache, 2, inputs.slots, fresh)
            caches[fresh] = builder.one(aten.index_copy_.default, arguments, shape, fresh.dtype)
        return caches[fresh]

    for op in graph.ops:
        new.update(zip(op.outputs, builder.copy(op, new), strict=True))
        if op.target not in (_SDPA, ATTENTION):
            continue
        query, mask, out = new[op.args[0]], _mask(op), op.outputs[0]
        key, value = (_fresh(builder, new[joined], past) for joined in op.args[1:3])
        if key and value and mask and query.shape[::2] == inputs.tokens.shape:
            scale, softcap = op.arguments["scale"], op.arguments.get("softcap", 0.0)
            scale = query.shape[3] ** -0.5 if scale is None else float(scale)
            windows.add(window(mask))
            spans = _within(builder, inputs.spans, window(mask))
            dtype = torch.float16 if halves and out.dtype == torch.float32 else out.dtype
            query, key, value = (builder.cast(x, dtype) for x in (query, key, value))
            arguments = (query, written(key), written(value), inputs.pages, spans, scale, softcap)
            new[out] = builder.cast(builder.one(PAGED_ATTENTION, arguments, out.shape, dtype), out.dtype)
    if not caches:
        raise NotForTheEngine("its attention is not a plain softmax over cached keys and values")
    if has_window and windows == {None}:
        raise NotForTheEngine("its sliding window is in its cache, and not in its mask")
    paged = builder.graph(graph.inputs, [new[value] for value in graph.outputs])
    _check_tokens_apart(paged)
    return paged


def _mask(op: Op) -> Value | None:
    """None also if the mask is not all that changes the weights."""
    arguments = op.arguments
    if op.target is ATTENTION:
        return None if arguments["spans"] or arguments["dropout"] else arguments["mask"]
    return None if arguments["is_causal"] or arguments["dropout_p"] else arguments["attn_mask"]


def _fresh(builder: Builder, joined: Value, past: Any) -> Value | None:
    """The new tokens' part of [1, heads, past + tokens, depth], with each head once."""
    op = builder.maker.get(joined)
    if op is None or len(joined.shape) != 4:
        return None
    if op.target is aten.cat.default and len(op.inputs) == 2 and op.inputs[0].shape[2] == past:
        return op.inputs[1]
    if op.target in (aten._to_copy.default, aten.expand.default):
        fresh = _fresh(builder, op.inputs[0], past)
        return fresh and builder.cast(fresh, joined.dtype)
    return None


def _within(builder: Builder, spans: Value, window: int | None) -> Value:
    if window is None:
        return spans
    ends = builder.slice(spans, 1, 1, 2)
    firsts = builder.one(aten.sub.Tensor, (ends, window), ends.shape, ends.dtype)
    return builder.cat([builder.one(aten.clamp.default, (firsts, 0), ends.shape, ends.dtype), ends], 1)


def _window(graph: Graph, mask: Value, context: int) -> int | None:
    """How many keys a query sees under a causal mask, or None for all. The mask is computed to find out."""
    inputs, making = TracedInputs(*graph.inputs), prune(Graph((), {}, graph.ops, (mask,)))
    made = {value for op in making.ops for value in op.outputs}
    if mask not in made or not all(made.issuperset(op.inputs) for op in making.ops):
        raise NotForTheEngine("its attention has a mask or a bias that depends on more than lengths")
    count = min(_PROBED, context)

    def seen(past: int) -> torch.Tensor:
        part = specialize(making, Binding({inputs.tokens.shape[1]: count, inputs.past.shape[0]: past}))
        (found,) = compile_split(Split(part.ops, (), part.outputs), torch.device("cpu"))()
        if found.dtype != torch.bool and not ((found == 0) | (found <= _HIDDEN)).all():
            raise NotForTheEngine("its attention adds a bias to the scores")
        return found if found.dtype == torch.bool else found == 0

    last = context - count
    window = int(seen(last).flatten(0, -2)[-1].sum())
    for past in {0, min(max(window - 2, 0), last), last // 3, last}:
        distances = torch.arange(past, past + count)[:, None] - torch.arange(past + count)
        if not (seen(past) == (distances >= 0) & (distances < window)).all():
            raise NotForTheEngine("its attention's mask is neither causal nor a sliding window")
    return window if window < context else None


def _check_tokens_apart(graph: Graph) -> None:
    inputs = TracedInputs(*graph.inputs)
    (past,), count = inputs.past.shape, inputs.tokens.shape[1]
    of_positions = {inputs.positions}

    @functools.cache
    def mixes(size: Any) -> bool:
        """A shift or a convolution along the tokens makes a length such as `count - 1`."""
        return size.has(past) or (size.is_Add and size.has(count))

    for op in graph.ops:
        sizes = [size for size in _expressions([op.args, *(value.shape for value in op.outputs)])]
        if reads_positions := bool(op.inputs) and of_positions.issuperset(op.inputs):
            of_positions.update(op.outputs)
        if any(map(mixes, sizes)) or (reads_positions and not sizes):
            raise NotForTheEngine(f"{op.module or 'its code'} looks at other tokens outside plain attention")


def _expressions(items: Any) -> list[Any]:
    if isinstance(items, list | tuple):
        return [found for item in items for found in _expressions(item)]
    return [items] if isinstance(items, sympy.Basic) else []
