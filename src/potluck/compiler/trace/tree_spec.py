"""Take the tensors out of nested arguments and results, and put others in their places."""

import collections
import copy
import dataclasses
import enum
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from potluck import torch_private

_PLAIN = (str, bytes, int, type(None), enum.Enum, range, frozenset, np.generic, type(...))
_PLAIN += (torch.dtype, torch.device, torch.Size, type, types.FunctionType, types.BuiltinFunctionType)  # type: ignore[assignment]
_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@dataclasses.dataclass(frozen=True)
class TreeSpec:
    """All of a nested object but its tensors. Equal specs differ only in those."""

    kind: Any  # The type of a container or of a constant, or None for a tensor.
    key: Any = None
    children: tuple["TreeSpec", ...] = ()
    content: Any = dataclasses.field(default=None, compare=False)

    def fill(self, tensors: Sequence[Any]) -> Any:
        return self._fill(iter(tensors))

    def _fill(self, tensors: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(tensors)
        return self.content([child._fill(tensors) for child in self.children])


_TENSOR = TreeSpec(None)


def flatten(nested: Any) -> tuple[list[torch.Tensor], TreeSpec]:
    """The tensors in tuples, lists, dicts, dataclasses and whatever torch's pytree knows.

    >>> tensors, spec = flatten({"a": (torch.ones(1), 2)})
    >>> spec.fill(["x"])
    {'a': ('x', 2)}
    """
    tensors: list[torch.Tensor] = []
    return tensors, _spec(nested, tensors)


def _spec(item: Any, tensors: list[torch.Tensor]) -> TreeSpec:
    kind = type(item)
    if isinstance(item, torch.Tensor):
        if item.layout is not torch.strided or item.is_nested or item.is_quantized:
            raise TypeError(
                "A sparse, nested or quantized tensor cannot go into a program. Make it a dense one."
            )
        tensors.append(item)
        return _TENSOR
    if kind is torch.Size or kind in _SYMBOLIC:  # A size that a traced model returns is fixed in that trace.
        item = torch.Size(map(int, item)) if kind is torch.Size else _SYMBOLIC[kind](item)
        kind = type(item)
    if kind is tuple or kind is list:
        return TreeSpec(kind, None, tuple([_spec(child, tensors) for child in item]), kind)
    if kind is dict:
        keys = tuple(item)
        children = tuple([_spec(child, tensors) for child in item.values()])
        return TreeSpec(kind, keys, children, lambda values: dict(zip(keys, values, strict=True)))
    if isinstance(item, float | complex | slice):
        return TreeSpec(kind, repr(item), (), lambda _: item)
    if isinstance(item, _PLAIN):
        return TreeSpec(kind, item, (), lambda _: item)
    if isinstance(item, np.ndarray):
        held = item.copy()
        return TreeSpec(kind, (item.shape, item.dtype, item.tobytes()), (), lambda _: held.copy())
    if node := torch_private.container_type(item):
        values, context = node.flatten_fn(item)
        children = tuple(_spec(child, tensors) for child in values)
        return TreeSpec(kind, repr(context), children, lambda values: node.unflatten_fn(values, context))
    if isinstance(item, collections.UserDict):  # Such as what a tokenizer returns.
        blank = _with(item, ["data"], [{}])
        return TreeSpec(
            kind, None, (_spec(dict(item.data), tensors),), lambda values: _with(blank, ["data"], values)
        )
    if dataclasses.is_dataclass(item) or kind is types.SimpleNamespace:
        names = list(vars(item)) if hasattr(item, "__dict__") else [f.name for f in dataclasses.fields(item)]
        children = tuple(_spec(getattr(item, name), tensors) for name in names)
        blank = _with(item, names, [None] * len(names))
        return TreeSpec(kind, tuple(names), children, lambda values: _with(blank, names, values))
    advice = "For a key-value cache, use program.generate. " if "Cache" in kind.__name__ else ""
    raise TypeError(
        f"A {kind.__name__} cannot go into or come out of a program. {advice}Use tensors, numbers and "
        "strings, alone or in tuples, lists, dicts and dataclasses."
    )


def _with(item: Any, names: Sequence[str], values: Sequence[Any]) -> Any:
    item = copy.copy(item)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(item, name, value)
    return item
