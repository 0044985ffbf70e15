"""The table of rules."""

from collections.abc import Callable
from typing import Any, TypeVar

RULES: dict[str, Callable[..., Any]] = {}
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def rule(names: str) -> Callable[[_Rule], _Rule]:
    """Register a function for overloads such as "add.Tensor relu", where no overload means the default one.

    A name is ATen's unless it starts with "potluck.".

    It receives the first output's `Value`, then every argument in the schema's order, with tensors as nodes.
    It returns a node for each output, which is then cast and reshaped or broadcast to fit, or raises
    `Unsupported`. It is not called when every output is empty.
    """

    def register(function: _Rule) -> _Rule:
        for name in names.split():
            full = name if name.startswith("potluck.") else f"aten.{name}"
            RULES[full if full.count(".") == 2 else f"{full}.default"] = function
        return function

    return register
