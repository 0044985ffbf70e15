"""Graphs whose sizes are symbols, so that one trace serves every batch size and length.

Such a graph holds sympy expressions wherever another has integers: in shapes, and in arguments. Two
expressions are `==` only if they are written alike, and `<` raises unless it holds for all sizes, so a pass
cannot come to depend on one call's sizes by accident. `specialize` gives the graph for one call.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import sympy

from potluck.ir.builder import Builder, each_block
from potluck.ir.graph import Graph
from potluck.ir.ops import Op, Value
from potluck.ir.sizes import Varying, VaryingFloat


class Binding:
    """A number, or another expression, for each symbol. What depends on those in `varying` is `Varying`."""

    def __init__(self, symbols: Mapping[Any, Any], varying: Collection[Any] = ()) -> None:
        self.symbols = {symbol: sympy.sympify(size, strict=True) for symbol, size in symbols.items()}
        self._varying = frozenset(varying)
        self._known: dict[Any, Any] = {}

    def __call__(self, item: Any) -> Any:
        """An argument or a shape, with its expressions evaluated."""
        if type(item) in (tuple, list):
            return type(item)([each if type(each) is int else self(each) for each in item])
        if not isinstance(item, sympy.Basic):
            return item
        if item not in self._known:
            self._known[item] = self._evaluate(item)
        return self._known[item]

    def _evaluate(self, expression: Any) -> Any:
        result = expression.xreplace(self.symbols)
        if result.free_symbols:
            return result
        varies = not self._varying.isdisjoint(expression.free_symbols)
        if result.is_Integer:
            return Varying(result) if varies and result not in (0, 1) else int(result)
        return (VaryingFloat if varies else float)(result) if result.is_number else bool(result)

    def value(self, value: Value) -> Value:
        return Value(value.name, self(value.shape), value.dtype)

    def op(self, op: Op) -> Op:
        """One operation apart from its graph, to ask a backend about."""
        new = {value: self.value(value) for value in (*op.inputs, *op.outputs)}
        return op.reading(new, self, outputs=tuple(new[value] for value in op.outputs))


def specialize(graph: Graph, binding: Binding) -> Graph:
    """The graph with its symbols bound, in canonical form. Each distinct block is rewritten once."""

    def rewrite(part: Graph) -> Graph:
        builder = Builder()
        new = {value: binding.value(value) for value in part.inputs}
        for value, weight in part.weights.items():
            shape = binding(weight.shape)
            new[value] = builder.weight(weight if shape == weight.shape else replace(weight, shape=shape))
        for op in part.ops:
            new.update(zip(op.outputs, builder.copy(op, new, binding), strict=True))
        return builder.graph([new[value] for value in part.inputs], [new[value] for value in part.outputs])

    return each_block(graph, rewrite)
