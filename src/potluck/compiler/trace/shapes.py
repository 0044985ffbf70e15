"""Tensors that have shapes but no values, with symbols among their sizes.

torch's fake tensors work out each result's shape, and note as a guard whatever they assume of a symbol. That
takes milliseconds, and a model's layers ask the same questions over and over, so every answer is kept.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic

from potluck import torch_private

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True, eq=False)
class Pattern:
    """All that a fake tensor consists of. Equal patterns are one object."""

    shape: tuple[Any, ...]  # With expressions for symbolic sizes.
    dtype: torch.dtype
    device: torch.device
    meta: Tensor


class Shapes:
    """The symbols of one trace, what it has assumed of them, and its fake tensors."""

    def __init__(self) -> None:
        self._env = torch_private.shape_env()
        self.mode = torch_private.FakeTensorMode(
            allow_non_fake_inputs=True, shape_env=self._env, static_shapes=True
        )
        self.mode.cache_enabled = False  # The tape has a quicker one.
        self.examples: dict[Any, int] = {}  # Each symbol's size in the traced call.
        self._node = _remembering_node()
        self._patterns: dict[Any, Pattern] = {}

    def symbol(self, example: int) -> Any:
        source = torch_private.symbol_source(f"size{len(self.examples)}")
        symbol = self._env.create_symbol(example, source, dynamic_dim=DimDynamic.DYNAMIC)
        self.examples[symbol] = example
        return symbol

    def number(self, size: Any) -> Any:
        """An expression as torch's operations take it. Any other argument stays as it is."""
        if type(size) in (list, tuple):
            return type(size)(map(self.number, size))
        if not isinstance(size, sympy.Basic):
            return size
        hint = size.xreplace({symbol: sympy.Integer(n) for symbol, n in self.examples.items()})
        kind, wrapper = (int, torch.SymInt) if hint.is_Integer else (float, torch.SymFloat)
        return wrapper(self._node(size, self._env, kind, kind(hint)))

    @property
    def equalities(self) -> dict[Any, Any]:
        """What each symbol has turned out to be: itself, a number, or an expression of the others."""
        return {symbol: self._env.replace(symbol) for symbol in self.examples}

    @property
    def guards(self) -> list[Any]:
        """What must hold of the symbols for the traced code to do the same again."""
        equal = [sympy.Eq(symbol, other) for symbol, other in self.equalities.items() if symbol != other]
        return [*equal, *(guard.expr for guard in self._env.guards)]

    def empty(self, shape: Sequence[Any], dtype: torch.dtype, device: Any, strides: Any = None) -> Tensor:
        key = ("empty", tuple(shape), dtype, device, strides)
        if key not in self._patterns:
            with torch_private.without_modes(), self.mode:
                sizes, options = self.number(tuple(shape)), {"dtype": dtype, "device": device}
                made = (
                    torch.empty_strided(sizes, strides, **options)
                    if strides
                    else torch.empty(sizes, **options)
                )
            self._patterns[key] = self.pattern_of(made)
        return self.like(self._patterns[key])

    def pattern_of(self, fake: Any) -> Pattern:
        shape = expressions(tuple(fake.shape))
        layout = expressions((*fake.stride(), fake.storage_offset())), fake.is_conj(), fake.is_neg()
        key = (shape, layout, fake.dtype, fake.fake_device)
        if key not in self._patterns:
            self._patterns[key] = Pattern(
                shape, fake.dtype, fake.fake_device, torch_private.meta_tensor(fake)
            )
        return self._patterns[key]

    def like(self, pattern: Pattern) -> Tensor:
        return torch_private.FakeTensor(self.mode, pattern.meta, pattern.device)


def expressions(nested: Any) -> Any:
    """With expressions for torch's symbolic numbers, since comparing one of those would add a guard."""
    if isinstance(nested, SYMBOLIC):
        expression = torch_private.expression(nested.node)
        return int(expression) if expression.is_Integer else expression
    if isinstance(nested, list | tuple):
        return (list if isinstance(nested, list) else tuple)(map(expressions, nested))
    return nested


def _remembering_node() -> type[SymNode]:
    """A class for one trace's symbolic numbers, which does each sum and each comparison once."""
    answers: dict[Any, Any] = {}

    class Node(SymNode):
        def maybe_as_int(self) -> int | None:
            """torch's C++ asks this of every size, many times over. Its own answer simplifies first."""
            expression = torch_private.expression(self)
            return int(expression) if expression.is_Integer else None

    def remembering(name: str, takes_place: bool) -> Callable[..., Any]:
        method = getattr(SymNode, name)

        def remembered(self: Any, *args: Any) -> Any:
            if takes_place or not args:
                key: Any = (name, torch_private.expression(self))
            elif isinstance(args[0], SymNode):
                key = (
                    name,
                    torch_private.expression(self),
                    self.pytype,
                    torch_private.expression(args[0]),
                    args[0].pytype,
                )
            else:
                key = (name, args[0])
            if (answer := answers.get(key)) is None:
                answer = answers[key] = method(self, *args)
                if type(answer) is SymNode:
                    answer.__class__ = Node
            return answer

        return remembered

    arithmetic = "add sub mul mod int_floordiv floordiv neg sym_max sym_min wrap_int wrap_bool"
    logic = "eq ne lt le gt ge sym_and sym_or and_ or_ sym_not"
    decisions = "bool_ guard_bool guard_int guard_or_false guard_or_true expect_true guard_size_oblivious"
    for name in f"{arithmetic} {logic} {decisions}".split():
        if hasattr(SymNode, name):
            setattr(Node, name, remembering(name, takes_place=name in decisions.split()))
    return Node
