"""The table of rules."""

from collections.abc import Callable
from typing import Any, TypeVar

RULES: dict[str, Callable[..., Any]] = {}
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def rule(names: str) -> Callable[[_Rule], _Rule]:
    """Register a function for overloads such as "add.Tensor relu", where no overload means the default one.

    It receives the first output's `Value`, then every argument in the schema's order, with tensors as nodes.
    It returns a node for each output, which is then cast and reshaped or broadcast to fit, or raises
    `Unsupported`. It is not called when every output is empty.
    """

    def register(function: _Rule) -> _Rule:
        for name in names.split():
            RULES[f"aten.{name}" if "." in name else f"aten.{name}.default"] = function
        return function

    return register
