"""Drop attention's mask where it hides nothing, or only the future.

While it is traced, transformers spells out even such a mask. Whether a mask is that plain may depend on the
length, as with a sliding window, so the question is asked again for each shape.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from potluck.backends.interface import Split
from potluck.backends.torch.codegen import compile_split
from potluck.ir.graph import Graph, is_random, prune
from potluck.ir.ops import Op, Value, aten
from potluck.ir.symbols import Binding, specialize

_ATTENTION = aten.scaled_dot_product_attention.default


class FixedMask(NamedTuple):
    """A mask that depends on sizes alone."""

    graph: Graph  # Which computes it.
    readers: list[Op]

    def kind(self, binding: Binding) -> str:
        """One of "none", "causal" and "other"."""
        graph = specialize(self.graph, binding)
        (seen,) = compile_split(Split(graph.ops, (), graph.outputs), torch.device("cpu"))()
        seen = seen[tuple(slice(None) if stride else slice(1) for stride in seen.stride()[:-2])]
        if seen.all():
            return "none"
        lengths = {binding(x.shape[-2]) for op in self.readers for x in op.args[:2]}
        square = len(lengths) == 1 and seen.shape[-2:] == (*lengths, *lengths)
        return "causal" if square and torch.equal(seen, torch.ones_like(seen).tril()) else "other"


def fixed_masks(graph: Graph) -> list[FixedMask]:
    fixed: set[Value] = set()
    readers: dict[Value, list[Op]] = {}
    for op in graph.ops:
        if fixed.issuperset(op.inputs) and not is_random(op):
            fixed.update(op.outputs)
        elif op.target is _ATTENTION and not op.arguments["is_causal"]:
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
