"""Give attention its mask as spans and padding, and drop a mask that hides nothing, or only the future.

While it is traced, transformers spells out even such a mask. Whether a mask is that plain may depend on the
length, as with a sliding window, so the question is asked again for each shape.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from potluck.backends.interface import Split
from potluck.backends.torch.codegen import compile_split
from potluck.compiler.passes.attention.fuse import attend, attend_in_torch
from potluck.compiler.passes.attention.spelled import hiding_limit
from potluck.compiler.passes.attention.structure import Structure, apply, full, structure
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD
from potluck.ir.builder import Builder, begin_copy
from potluck.ir.graph import Graph, is_random, prune
from potluck.ir.ops import Op, Value, aten
from potluck.ir.symbols import Binding, specialize

_IN_TORCH = aten.scaled_dot_product_attention.default
_SCALAR = (1, 1, 1, 1)


class FixedMask(NamedTuple):
    """A mask that depends on sizes alone."""

    graph: Graph  # Which computes it.
    readers: list[Op]

    def kind(self, binding: Binding) -> str:
        """One of "none", "causal" and "other"."""
        (queries, keys), *others = {binding(tuple(x.shape[-2] for x in op.args[:2])) for op in self.readers}
        graph = specialize(self.graph, binding)
        builder, new = begin_copy(graph)
        for op in graph.ops:
            new.update(zip(op.outputs, builder.copy(op, new), strict=True))
        if (
            others
            or len(graph.outputs[0].shape) > 4
            or not (found := structure(builder, new[graph.outputs[0]], queries, keys))
        ):
            return "other"
        spans, real = (_evaluated(builder, value) if value else None for value in (found.spans, found.real))
        if real is not None and not real.all():
            return "other"
        if spans is None or (spans[..., 1] - spans[..., 0] == keys).all():
            return "none"
        causal = not spans[..., 0].any() and (spans[..., 1] == torch.arange(queries, device="cpu") + 1).all()
        return "causal" if causal and queries == keys else "other"


def _evaluated(builder: Builder, value: Value) -> torch.Tensor:
    graph = builder.graph((), [value])
    return compile_split(Split(graph.ops, (), graph.outputs), torch.device("cpu"))()[0]


def fixed_masks(graph: Graph) -> list[FixedMask]:
    fixed: set[Value] = set()
    readers: dict[Value, list[Op]] = {}
    for op in graph.ops:
        if fixed.issuperset(op.inputs) and not is_random(op):
            fixed.update(op.outputs)
        elif op.target is _IN_TORCH and not op.arguments["is_causal"]:
            mask = op.arguments["attn_mask"]
            if mask in fixed and mask.dtype == torch.bool:
                readers.setdefault(mask, []).append(op)
    return [FixedMask(prune(Graph((), {}, graph.ops, (mask,))), ops) for mask, ops in readers.items()]


def without_plain_masks(graph: Graph, masks: Sequence[FixedMask], kinds: Sequence[str]) -> Graph:
    new = {}
    for mask, kind in zip(masks, kinds, strict=True):
        for op in mask.readers if kind != "other" else ():
            query, key, value, _, dropout, _, scale, grouped = op.arguments.values()
            arguments = (query, key, value, None, dropout, kind == "causal")
            new[op] = replace(op, args=arguments, kwargs={"scale": scale, "enable_gqa": grouped})
    return replace(graph, ops=tuple(new.get(op, op) for op in graph.ops))


def masked_in_torch(graph: Graph) -> list[Op]:
    """The calls of torch's attention that `with_spans` may replace."""
    return [op for op in graph.ops if op.target is _IN_TORCH and _mask_of(op)]


def with_spans(graph: Graph, training: bool = False) -> Graph:
    """Each mask that can be proved to be spans and padding becomes those.

    A model that hides keys by a very negative number gives the mean of all values to a query that sees none.
    That is kept. So a mask stays whole if several of its terms hide keys, when the mean is of only some.
    """
    if not any(map(_mask_of, graph.ops)):
        return graph
    builder, new = begin_copy(graph)
    proved = functools.cache(functools.partial(structure, builder))
    for old in graph.ops:
        outputs = None
        if mask := _mask_of(old):
            op, builder.module = old.reading(new), old.module
            found = proved(new[mask], op.arguments["query"].shape[2], op.arguments["key"].shape[2])
            outputs = _training(builder, op, found) if training else found and _inference(builder, op, found)
        new.update(zip(old.outputs, outputs or builder.copy(old, new), strict=True))
    return builder.graph(graph.inputs, [new[value] for value in graph.outputs])


def _mask_of(op: Op) -> Value | None:
    """The mask of an operation that `potluck.attention` could stand for, with spans."""
    if op.target in (ATTENTION, ATTENTION_BACKWARD):
        return None if op.arguments["spans"] else op.arguments["mask"]
    if op.target is not _IN_TORCH or op.arguments["is_causal"] or op.arguments["dropout_p"]:
        return None
    query, key, value = op.args[:3]
    alike = len(query.shape) == 4 and key.shape[:-1] == value.shape[:-1] and len(key.shape) == 4
    if not (alike and query.shape[0] == key.shape[0] and query.shape[1] % key.shape[1] == 0):
        return None
    sized = query.numel and key.numel and isinstance(op.arguments["scale"] or query.shape[3], int | float)
    return op.arguments["attn_mask"] if sized else None


def _training(builder: Builder, op: Op, found: Structure | None) -> tuple[Value, ...]:
    """The mask hides keys by -inf. Beside a huge number, a log-sum-exp could not tell the weights again."""
    query, value, mask, spans = (op.arguments[name] for name in ("query", "value", "mask", "spans"))
    seeing = blind = None
    if found and found.finite <= 1:
        mask, spans = _beside_spans(builder, found, query.dtype), found.spans
        seeing = _sees_a_key(builder, spans, found.real) if found.finite and spans else None
    if mask and mask.dtype != torch.bool:
        hidden = apply(builder, aten.le.Scalar, mask, hiding_limit(mask.dtype), dtype=torch.bool)
        finite, mask = mask, _filled(builder, mask, hidden, -math.inf)
        if not spans:
            # A query of zeros weighs alike the keys that are hidden least.
            blind, least = _wholly_hidden(builder, finite)
            mask, query = _filled(builder, mask, least, 0.0), _filled(builder, query, blind, 0.0)
    arguments = op.arguments | {"query": query, "mask": mask, "spans": spans}
    first, *rest = builder.emit(
        op.target, tuple(arguments.values()), {}, [(v.shape, v.dtype) for v in op.outputs]
    )
    if op.target is ATTENTION_BACKWARD and blind:
        first = _filled(builder, first, blind, 0.0)
    elif op.target is ATTENTION_BACKWARD and seeing:
        rest[1] = apply(builder, aten.add.Tensor, rest[1], _through_mean(builder, op.args[0], seeing, value))
    elif seeing:
        first = apply(builder, aten.where.self, seeing, first, _mean_value(builder, value, query.shape[1]))
    return first, *rest


def _filled(builder: Builder, x: Value, where: Value, number: float) -> Value:
    return apply(builder, aten.where.self, where, full(builder, _SCALAR, number, x.dtype), x)


def _wholly_hidden(builder: Builder, mask: Value) -> tuple[Value, Value]:
    """The rows whose highest number hides its key but is finite, and the places where they have it."""

    def test(target: object, *arguments: object) -> Value:
        return apply(builder, target, *arguments, dtype=torch.bool)

    top = builder.one(aten.amax.default, (mask, [3], True), (*mask.shape[:3], 1), mask.dtype)
    low, finite = test(aten.le.Scalar, top, hiding_limit(mask.dtype)), test(aten.gt.Scalar, top, -math.inf)
    rows = test(aten.logical_and.default, low, finite)
    return rows, test(aten.logical_and.default, rows, test(aten.eq.Tensor, mask, top))


def _through_mean(builder: Builder, grad: Value, seeing: Value, value: Value) -> Value:
    """Each value's gradient from the queries that see no key."""
    batch, groups, keys, depth = value.shape
    grad = apply(builder, aten.where.self, seeing, full(builder, _SCALAR, 0.0, grad.dtype), grad)
    grad = builder.view(grad, (batch, groups, grad.shape[1] // groups * grad.shape[2], depth))
    total = builder.one(aten.sum.dim_IntList, (grad, [2], True), (batch, groups, 1, depth), grad.dtype)
    return apply(builder, aten.div.Tensor, total, keys)


def _inference(builder: Builder, op: Op, found: Structure) -> tuple[Value, ...] | None:
    if found.finite > 1 or op.target is ATTENTION_BACKWARD or op.arguments.get("seeds"):
        return None
    query, key, value = op.args[:3]
    scale, softcap = op.arguments["scale"], op.arguments.get("softcap", 0.0)
    scale = query.shape[3] ** -0.5 if scale is None else float(scale)
    mask = _beside_spans(builder, found, query.dtype)
    if not (found.spans or softcap) and op.target is _IN_TORCH:
        return (attend_in_torch(builder, query, key, value, mask, scale),)
    result, normalizer = attend(builder, query, key, value, mask, found.spans, scale, softcap, None, 0.0)
    if found.finite and found.spans:
        seeing = _sees_a_key(builder, found.spans, found.real)
        result = apply(builder, aten.where.self, seeing, result, _mean_value(builder, value, query.shape[1]))
    return (result, normalizer)[: len(op.outputs)]


def _beside_spans(builder: Builder, found: Structure, dtype: torch.dtype) -> Value | None:
    """Padding and bias. It is booleans, unless there is a bias, or a finite number is all that hides keys."""
    finite = found.finite and not found.spans
    seen = found.bias or (full(builder, _SCALAR, 0.0, dtype) if finite else None)
    if not (found.real and seen):
        return found.real or found.bias
    fill = full(builder, _SCALAR, torch.finfo(dtype).min if finite else -math.inf, seen.dtype)
    return apply(builder, aten.where.self, found.real, seen, fill)


def _sees_a_key(builder: Builder, spans: Value, real: Value | None) -> Value:
    """For each query, as [batch or 1, heads or 1, queries, 1]."""
    batch, queries, _ = spans.shape
    ends = builder.view(builder.cast(spans, torch.int64), (batch, 1, queries, 2))
    if real and real.shape[3] != 1:
        # Each end becomes the number of real keys before it.
        counts = builder.one(aten.cumsum.default, (real, 3), real.shape, torch.int64)
        counts = builder.cat([full(builder, (*real.shape[:3], 1), 0, torch.int64), counts], 3)
        outer = (batch if real.shape[0] == 1 else real.shape[0], real.shape[1])
        places = builder.view(builder.expand(ends, (*outer, queries, 2)), (*outer, 1, 2 * queries))
        arguments = (builder.expand(counts, (*outer, *counts.shape[2:])), 3, places)
        ends = builder.one(aten.gather.default, arguments, places.shape, torch.int64)
        ends, real = builder.view(ends, (*outer, queries, 2)), None
    first, stop = (builder.slice(ends, 3, i, i + 1) for i in range(2))
    seeing = apply(builder, aten.gt.Tensor, stop, first, dtype=torch.bool)
    return apply(builder, aten.logical_and.default, seeing, real) if real else seeing


def _mean_value(builder: Builder, value: Value, heads: int) -> Value:
    batch, groups, _, depth = value.shape
    mean = builder.one(aten.mean.dim, (value, [2], True), (batch, groups, 1, depth), value.dtype)
    return builder.view(
        builder.expand(mean, (batch, groups, heads // groups, depth)), (batch, heads, 1, depth)
    )
