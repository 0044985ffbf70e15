"""What a function does besides computing. A graph repeats only what happened to the model's tensors."""

import contextlib
import functools
import itertools
import operator
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from potluck import torch_private
from potluck.compiler.trace.tape import Tape, Untraceable
from potluck.ir.ops import Value
from potluck.weights.sources import overlap

_DEPTH, _WIDTH = 4, 64  # How far to look, from the function, for numbers that it changes.
# All but the hooks, which a model may add as it runs: transformers does, to collect hidden states.
_TORCHS_OWN = frozenset(name for name in vars(nn.Module()) if not name.endswith("forward_hooks"))


class Effects:
    """Made before a call of the model, to compare with afterwards."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        tables: list[dict[str, Any]] = [
            t for m in self._modules for t in (torch_private.own_parameters(m), torch_private.own_buffers(m))
        ]
        self._tensors = [(table, dict(table.items())) for table in tables]
        self._attributes = [(vars(module), dict(vars(module))) for module in self._modules]
        held = [pair for _, old in self._attributes for pair in old.items() if pair[0] not in _TORCHS_OWN]
        self._containers = [
            (name, each, dict(each) if isinstance(each, dict) else list(each))
            for name, item in held
            if isinstance(item, list | dict | deque | tuple)
            for each in _containers([item], _DEPTH)
        ]
        if any(nn.parameter.is_lazy(tensor) for _, old in self._tensors for tensor in old.values()):
            raise Untraceable("a lazy module has no weights until the model has been called once")

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Put the model back as it was."""
        own = {t for _, old in self._tensors for t in old.values() if t is not None and not t.is_inference()}
        try:
            with torch_private.keeping_versions(tuple(own)):
                yield
        finally:
            for table, old in (*self._tensors, *self._attributes):
                for name in [name for name, _ in table.items() if name not in old]:
                    del table[name]
                for name, was in old.items():
                    table[name] = was
            for _, container, copy in self._containers:
                if _differ(container, copy):
                    container.clear()
                    container.update(copy) if isinstance(container, dict) else container.extend(copy)

    @contextlib.contextmanager
    def refused(self, tape: Tape, function: object) -> Iterator[list[str]]:
        """Raise at effects that a graph would get wrong. The list then names the counters that changed."""
        drawn, numbers = _host_randomness(), self._numbers(function)
        counters: list[str] = []
        yield counters
        if drawn != _host_randomness():
            raise Untraceable("it draws Python's or NumPy's random numbers, where it could draw torch's")
        for table, old in self._attributes:
            for name, was in old.items():
                if table.get(name) is not was and isinstance(was, Tensor) and tape.has_read(was):
                    raise Untraceable(f"the model carries {name} from call to call, and it is no buffer")
        now = self._numbers(function)
        counters += [key[-1] for key, was in numbers.items() if now.get(key, was) != was]

    def assigned(self) -> Iterator[tuple[dict[str, Any], str, Any]]:
        """The plain attributes that the call has set: a module's `vars`, a name and a value."""
        for table, old in self._attributes:
            yield from (
                (table, name, new) for name, new in table.items() if name not in old or new is not old[name]
            )

    def filled(self) -> Iterator[tuple[str, Any]]:
        """The lists and dicts that the call has changed, other than of hooks, with their names."""
        changed = ((name, now) for name, now, copy in self._containers if _differ(now, copy))
        return ((name, container) for name, container in changed if not name.endswith("forward_hooks"))

    def carried(self, tape: Tape) -> Iterator[str]:
        """The attributes, other than buffers, that the call has computed anew from what they held."""
        for table, old in self._attributes:
            for name, was in old.items():
                new = table.get(name)
                if new is was or not (isinstance(was, Tensor) and isinstance(new, Tensor)):
                    continue
                if was.dtype == new.dtype and tape.is_made_of(new, [was]):
                    yield name

    def changed(self, tape: Tape, inputs: Sequence[Tensor] | None = None) -> Iterator[tuple[Tensor, Value]]:
        """Each of the model's tensors that the call has written to or replaced, and its new contents.

        Given the call's `inputs`, the model may keep tables for later, which the graph computes every time:
        in a buffer that was empty, or in the place of a shorter table.
        """
        read = [t for _, old in self._tensors for t in old.values() if t is not None and tape.has_read(t)]
        for table, old in self._tensors:
            for name, new in table.items():
                was = old.get(name)
                written = was is not None and tape.was_written(was)
                if (
                    was is not None
                    and written
                    and any(other is not was and overlap(was, other) for other in read)
                ):
                    raise Untraceable(f"the model writes to {name}, whose memory another tensor of it shares")
                if (new is was and not written) or (inputs is not None and was is None):
                    continue
                if was is not None and new is not None:
                    if (was.shape, was.dtype) == (new.shape, new.dtype):
                        yield was, tape.value(new)
                        continue
                    if inputs is not None and not tape.is_made_of(new, (*inputs, was)):
                        continue
                raise Untraceable(f"the model gives {name} another shape or dtype")

    def _numbers(self, function: object) -> dict[tuple[Any, ...], str]:
        found: dict[tuple[Any, ...], str] = dict(_numbers(function, ("loss_fn",), _DEPTH))
        for index, module in enumerate(self._modules):
            found |= {(index, k): repr(v) for k, v in vars(module).items() if type(v) in (int, float)}
        return found


def _containers(items: Iterable[Any], depth: int) -> Iterator[Any]:
    """The lists and dicts among these and inside them, where a model may leave a fake tensor."""
    for item in items:
        if isinstance(item, list | dict | deque):
            yield item
        if depth and isinstance(item, list | dict | tuple):
            yield from _containers(itertools.islice(_items(item), _WIDTH), depth - 1)


def _differ(container: Any, copy: Any) -> bool:
    return len(container) != len(copy) or any(map(operator.is_not, _items(container), _items(copy)))


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _numbers(item: Any, path: tuple[str, ...], depth: int) -> Iterator[tuple[tuple[str, ...], str]]:
    """The counters that a function or an object holds, such as the step of an annealing schedule."""
    parts: dict[Any, Any] = {}
    if type(item) in (int, float):
        yield path, repr(item)
    elif isinstance(item, types.FunctionType):
        parts = {name: item.__globals__.get(name) for name in item.__code__.co_names}
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # Not yet assigned.
                parts[name] = cell.cell_contents
    elif isinstance(item, types.MethodType):
        parts = {"self": item.__self__, "function": item.__func__}
    elif isinstance(item, functools.partial):
        parts = {"function": item.func, **dict(enumerate(item.args)), **item.keywords}
    elif type(item) in (list, dict):
        parts = dict(enumerate(item[:_WIDTH])) if isinstance(item, list) else item
    elif not isinstance(item, types.ModuleType | type | Tensor):
        parts = getattr(item, "__dict__", {})
    for key, part in list(parts.items())[:_WIDTH] if depth else ():
        name = key if isinstance(key, str) else f"{path[-1]}[{key}]"
        yield from _numbers(part, (*path, name), depth - 1)


def _host_randomness() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]
