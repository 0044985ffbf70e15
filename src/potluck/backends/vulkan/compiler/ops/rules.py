"""The table of rules, and how one is applied to an operation."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from inspect import signature
from typing import Any, TypeVar

from potluck.backends.vulkan.compiler.dispatch import TYPES
from potluck.backends.vulkan.compiler.nodes import Node, Unsupported, constant, node
from potluck.backends.vulkan.compiler.views import count_of
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.ops import Op, Value

RULES: dict[str, Callable[..., Any]] = {}
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def rule(names: str) -> Callable[[_Rule], _Rule]:
    """Register a function for overloads such as "add.Tensor relu", where no overload means the default one.

    A name is ATen's unless it starts with "potluck.".

    It receives the first output's `Value`, then every argument in the schema's order, with tensors as nodes.
    It returns a node for each output, which is then cast and reshaped or broadcast to fit, or raises
    `Unsupported`. It is not called when every output is empty. One that depends on the device has the
    keyword-only parameter `limits`.
    """

    def register(function: _Rule) -> _Rule:
        for name in names.split():
            full = name if name.startswith("potluck.") else f"aten.{name}"
            RULES[full if full.count(".") == 2 else f"{full}.default"] = function
        return function

    return register


@lru_cache(1024)
def _rule_of(overload: Any) -> Callable[..., Any] | None:
    return RULES.get(str(overload))


@lru_cache(1024)
def _takes_limits(function: Callable[..., Any]) -> bool:
    return "limits" in signature(function).parameters


def has_rule(op: Op, limits: Limits) -> bool:
    """Whether a rule takes the operation with these arguments, and no tensor of it is too large."""
    if not _rule_of(op.target):
        return False
    for value in (*op.inputs, *op.outputs):
        if value.dtype not in TYPES or count_of(value.shape) * value.dtype.itemsize > limits.allocation_bytes:
            return False
    try:
        rewrite(op, lambda value: node("input", (), value.shape, value.dtype), limits)
    except Unsupported:
        return False
    return True


def rewrite(op: Op, node_of: Callable[[Value], Node], limits: Limits) -> list[Node]:
    """A node for each of the operation's outputs. Raises `Unsupported` if its rule refuses."""
    function, arguments = _rule_of(op.target), _with_nodes(op.arguments.values(), node_of)
    assert function, f"{op.name} has no rule"
    if all([0 in value.shape for value in op.outputs]):
        return [constant(0, value.dtype, value.shape) for value in op.outputs]
    results = function(op.outputs[0], *arguments, **{"limits": limits} if _takes_limits(function) else {})
    pairs = zip(results if isinstance(results, tuple) else (results,), op.outputs, strict=True)
    return [
        constant(0, value.dtype, value.shape)
        if 0 in value.shape
        else result.to(value.dtype, rounded=False).expand(value.shape)
        for result, value in pairs
    ]


def _with_nodes(arguments: Iterable[Any], node_of: Callable[[Value], Node]) -> list[Any]:
    converted = []
    for argument in arguments:
        if type(argument) is Value:
            argument = node_of(argument)
        elif isinstance(argument, (list, tuple)):
            argument = _with_nodes(argument, node_of)
        elif type(argument) is complex:
            raise Unsupported
        converted.append(argument)
    return converted
