"""Take the tensors out of objects that a call may change, such as a model's cache, and put them back.

`compiler/trace/tree_spec.py` does this for values. These objects have identities too: the model changes its
cache in place, and whoever holds that cache must see the change. So lists, dicts and instances are numbered,
and a call's result names them by the numbers that they had among its arguments.

A cache may count its tokens in a Python int. As a constant of the graph, that would need a new trace for
each token, so it travels as the length of an empty tensor, which a trace can hold as a symbol.
"""

import enum
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from potluck.compiler.trace.tree_spec import flatten

Layout = tuple[Any, ...]  # All of an object but its tensors. The first item says what kind of thing it is.
_CONSTANTS = (str, int, float, type(None), torch.dtype, torch.device)


@dataclass(frozen=True)
class _Reference:
    """Something that no call changes, such as a function or a configuration. It equals only itself."""

    identity: int
    item: Any = field(compare=False)


class Packing:
    """The tensors and objects of one call, in the order in which they were met.

    `counters` names the attributes whose ints travel as tensors. `unpack` adds those that it sees change.

    >>> caller, callee, cache = Packing(set()), Packing(set()), {"keys": torch.ones(1)}
    >>> layout = caller.pack(cache)
    >>> callee.tensors += caller.tensors
    >>> copy = callee.unpack(layout)
    >>> copy["values"] = copy["keys"] + 1
    >>> layout = callee.pack(copy)
    >>> caller.tensors += callee.tensors[1:]
    >>> caller.unpack(layout) is cache, cache["values"]
    (True, tensor([2.]))
    """

    def __init__(self, counters: set[str], unchanging: Collection[type] = ()) -> None:
        self.tensors: list[torch.Tensor] = []
        self._objects: list[Any] = []
        self._counters, self._unchanging = counters, (torch.nn.Module, enum.Enum, *unchanging)

    def pack(self, item: Any) -> Layout:
        self._numbers = {id(each): i for held in (self.tensors, self._objects) for i, each in enumerate(held)}
        self._met: set[int] = set()
        return self._pack(item)

    def _pack(self, item: Any, name: Hashable = None) -> Layout:
        if isinstance(item, torch.Tensor):
            return "tensor", self._number(item, self.tensors)
        if type(item) is torch.SymInt or (type(item) is int and name in self._counters and item >= 0):
            return "count", self._number(torch.empty(0, item, dtype=torch.int64), self.tensors)
        if type(item) in _CONSTANTS or type(item) is bool:
            return "constant", type(item), item
        if isinstance(item, tuple):
            return "tuple", type(item), tuple(map(self._pack, item))
        if callable(item) or isinstance(item, self._unchanging):
            return "reference", _Reference(id(item), item)
        if not (isinstance(item, list | dict) or hasattr(item, "__dict__")):
            return "value", flatten(item)[1]
        number = self._number(item, self._objects)
        if number in self._met:
            return "again", number
        self._met.add(number)
        entries = item.items() if isinstance(item, dict) else enumerate(item) if type(item) is list else ()
        return (
            "object",
            number,
            type(item),
            getattr(item, "default_factory", None),
            tuple([(key, self._pack(each)) for key, each in entries]),
            tuple([(key, self._pack(each, key)) for key, each in getattr(item, "__dict__", {}).items()]),
        )

    def _number(self, item: Any, held: list[Any]) -> int:
        if id(item) not in self._numbers:
            self._numbers[id(item)] = len(held)
            held.append(item)
        return self._numbers[id(item)]

    def unpack(self, layout: Layout) -> Any:
        """The objects that this packing has met are changed in place, and the others are made."""
        match layout:
            case "tensor", number:
                return self.tensors[number]
            case "count", number:
                return self.tensors[number].shape[1]
            case "constant", _, item:
                return item
            case "tuple", kind, items:
                values = [self.unpack(each) for each in items]
                return kind(*values) if hasattr(kind, "_fields") else kind(values)
            case "reference", reference:
                return reference.item
            case "value", spec:
                return spec.fill(())
            case "again", number:
                return self._objects[number]
        return self._unpack_object(*layout[1:])

    def _unpack_object(self, number: int, kind: Any, factory: Any, entries: Any, attributes: Any) -> Any:
        if number == len(self._objects):
            self._objects.append(defaultdict(factory) if kind is defaultdict else kind.__new__(kind))
        item = self._objects[number]
        contents = {key: self.unpack(each) for key, each in entries}
        if kind is list:
            item[:] = contents.values()
        elif isinstance(item, dict):
            if kind in (dict, defaultdict):  # transformers' outputs are dicts that let nothing be removed.
                item.clear()
            for key, each in contents.items():
                item[key] = each
        if hasattr(item, "__dict__"):
            old, new = vars(item), {key: self.unpack(each) for key, each in attributes}
            ints = [key for key, each in new.items() if type(each) is int and type(old.get(key)) is int]
            self._counters.update(key for key in ints if old[key] != new[key])
            old.clear()
            old.update(new)
        return item
