"""The Python state that traces of a model have read, so that a graph is used only while it holds.

That is the modules' attributes, with the lists, dicts and plain objects in them, and the numbers that a
`forward` finds in its class, its globals or its closure. It is checked before every call, so the usual check
compares identities in loops that run in C, and values only if an identity has changed.
"""

import contextlib
import enum
import functools
import gc
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from potluck import torch_private
from potluck.compiler.trace.patches import replaced
from potluck.errors import CaptureError

_ABSENT = object()
_DEPTH = 3  # How far into an attribute to look.
_NUMBERS = (int, float, bool, str, type(None))
_PLAIN = (*_NUMBERS, complex, bytes, enum.Enum, torch.dtype, torch.device)
_OPAQUE = (nn.Module, type, types.ModuleType, types.FunctionType)
# Their hooks only change what a module computes, and keep nothing for later.
_TRACEABLE_HOOKS = ("torch.", "transformers.", "peft.", "accelerate.", "trl.", "diffusers.", "potluck.")
_requires_grad = attrgetter("requires_grad")


class Reads:
    """`names` has what stands for a tensor, by its id. Tensors that have one name are the same to a graph."""

    def __init__(self, names: Mapping[int, Hashable]) -> None:
        self._names = names
        self._slots: dict[tuple[int, str], dict[str, Any]] = {}  # By the id of a dict, and a key of it.
        self._outer: dict[tuple[int, str], tuple[Any, str, Any]] = {}  # An owner, an attribute and its value.
        self._take()

    @contextlib.contextmanager
    def recording(self, root: nn.Module) -> Iterator[None]:
        """Around a trace that leaves the modules as it found them."""
        tracer, before = threading.get_ident(), {id(m): dict(vars(m)) for m in root.modules()}
        outer = {kind: list(_outer_numbers(kind)) for kind in {type(module) for module in root.modules()}}
        met: set[int] = set()

        def read(module: nn.Module, name: str) -> Any:
            if threading.get_ident() == tracer:
                table = object.__getattribute__(module, "__dict__")
                if id(module) not in met:
                    met.add(id(module))
                    self._slots |= {(id(table), each): table for each in torch_private.MODULE_TABLES}
                    for entry in outer.get(type(module), ()):
                        self._outer.setdefault((id(entry[0]), entry[1]), entry)
                if name == "forward" and module is not root:
                    _refuse_hooks(root, module)
                # What the call itself has put there does not depend on what was there before.
                unwritten = before.get(id(module), table).get(name) is table.get(name)
                if unwritten and not name.startswith("__"):
                    self._slots[id(table), name] = table
                    if name not in table and type(value := getattr(type(module), name, _ABSENT)) in _NUMBERS:
                        self._outer.setdefault((id(type(module)), name), (type(module), name, value))
            return object.__getattribute__(module, name)

        try:
            with replaced(nn.Module, "__getattribute__", read):
                yield
        finally:
            self._take()

    def cover(self, root: nn.Module) -> None:
        """Take every attribute of every module as read, but for the training mode."""
        for table in map(vars, root.modules()):
            self._slots |= {(id(table), name): table for name in table if name != "training"}
        self._take()

    def are_identical(self) -> bool:
        return (
            all(map(is_, map(dict.get, self._tables, self._keys, repeat(_ABSENT)), self._values))
            and list(map(len, self._containers)) == self._lengths
            and len(items := gc.get_referents(*self._containers)) == len(self._items)
            and all(map(is_, items, self._items))
            and list(map(_requires_grad, self._tensors)) == self._trained
            and self._outer_holds()
        )

    def are_equal(self) -> bool:
        """The slower test, which lets equal values pass."""
        values = map(dict.get, self._tables, self._keys, repeat(_ABSENT))
        ignore: Callable[[Any], None] = lambda _: None  # noqa: E731
        same = all(
            self._describe(v, _DEPTH, ignore) == d for v, d in zip(values, self._meanings, strict=True)
        )
        if same := same and self._outer_holds():
            self._take()
        return same

    def _outer_holds(self) -> bool:
        for owner, name, value in self._outer.values():
            if type(now := _get(owner, name)) is not type(value) or (now is not value and now != value):
                return False
        return True

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Put the state back as it was, to trace a call that was made earlier."""
        with contextlib.ExitStack() as stack:
            slots = zip(self._tables, self._keys, self._values, strict=True)
            for owner, name, value in (*slots, *self._outer.values()):
                if (now := _get(owner, name)) is not value:
                    stack.callback(_put, owner, name, now)
                    _put(owner, name, value)
            for container, old in zip(self._containers, self._copies, strict=True):
                if not _same(container, old):
                    stack.callback(_refill, container, _copy(container))
                    _refill(container, old)
            for tensor, trained in zip(self._tensors, self._trained, strict=True):
                if tensor.requires_grad != trained:
                    stack.callback(tensor.requires_grad_, not trained)
                    tensor.requires_grad_(trained)
            yield

    def _take(self) -> None:
        self._tables, self._keys = list(self._slots.values()), [name for _, name in self._slots]
        self._values = list(map(dict.get, self._tables, self._keys, repeat(_ABSENT)))
        met: list[Any] = []
        self._meanings = [self._describe(value, _DEPTH, met.append) for value in self._values]
        met = list({id(item): item for item in met}.values())
        self._tensors = [item for item in met if isinstance(item, Tensor)]
        self._containers = [item for item in met if isinstance(item, dict | list | set)]
        self._trained = list(map(_requires_grad, self._tensors))
        self._lengths, self._copies = list(map(len, self._containers)), list(map(_copy, self._containers))
        self._items = gc.get_referents(*self._containers)

    def _describe(self, item: Any, depth: int, meet: Callable[[Any], None]) -> Any:
        """Equal for items that mean the same. An id is safe, since `_values` or `_items` holds its object."""
        if item is _ABSENT or isinstance(item, _PLAIN):
            return type(item), item
        if isinstance(item, Tensor):
            meet(item)
            return self._names.get(id(item), id(item)), item.requires_grad
        if isinstance(item, types.MethodType):
            return id(item.__func__), id(item.__self__)
        if not depth or isinstance(item, _OPAQUE):
            return id(item)
        if isinstance(item, dict):
            meet(item)
            return [(key, self._describe(each, depth - 1, meet)) for key, each in item.items()]
        if isinstance(item, list | tuple | set):
            meet(item)
            return type(item), [self._describe(each, depth - 1, meet) for each in item]
        return id(item), self._describe(getattr(item, "__dict__", None), depth, meet)


def _outer_numbers(kind: type) -> Iterator[tuple[Any, str, Any]]:
    """The globals and the variables of a closure that a module's `forward` names, if they are plain."""
    function = getattr(kind, "forward", None)
    while isinstance(function, types.FunctionType):
        places: list[tuple[Any, str]] = [(function.__globals__, name) for name in function.__code__.co_names]
        places += [(cell, "cell_contents") for cell in function.__closure__ or ()]
        yield from ((*place, _get(*place)) for place in places if type(_get(*place)) in _NUMBERS)
        function = getattr(function, "__wrapped__", None)


def _get(owner: Any, name: str) -> Any:
    try:
        return owner.get(name, _ABSENT) if isinstance(owner, dict) else getattr(owner, name, _ABSENT)
    except ValueError:  # A closure's variable that is not yet assigned.
        return _ABSENT


def _put(owner: Any, name: str, value: Any) -> None:
    if not isinstance(owner, dict):
        setattr(owner, name, value)
    elif value is _ABSENT:
        del owner[name]
    else:
        owner[name] = value


def _copy(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _same(container: Any, copy: Any) -> bool:
    these, those = (each.values() if isinstance(each, dict) else each for each in (container, copy))
    return len(container) == len(copy) and all(map(is_, these, those))


def _refill(container: Any, items: Any) -> None:
    container.clear()
    container.extend(items) if isinstance(container, list) else container.update(items)


def _refuse_hooks(root: nn.Module, module: nn.Module) -> None:
    for hook in torch_private.module_hooks(module):
        hook = hook.func if isinstance(hook, functools.partial) else hook
        if not f"{getattr(hook, '__module__', '')}.".startswith(_TRACEABLE_HOOKS):
            name = next((name for name, each in root.named_modules() if each is module), "a module")
            raise CaptureError(
                f"The hook {getattr(hook, '__qualname__', type(hook).__name__)} on {name} would never fire, "
                f"since {type(root).__name__} runs on the device as one graph. Remove the hook, have forward "
                "return what it collects, or call potluck.unwrap(model) first."
            )
