"""What a function does besides computing. A graph repeats only what happened to the model's tensors."""

import contextlib
import functools
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from potluck.compiler.trace.tape import Tape, Untraceable

_DEPTH, _WIDTH = 4, 64  # How far to look, from the function, for numbers that it changes.


class Effects:
    """Watches one call, and then puts the model back as it was."""

    def __init__(self, function: object, model: nn.Module) -> None:
        self.changed_numbers: list[str] = []
        self._function, self._modules = function, list(model.modules())
        tables: list[dict[str, Any]] = [t for m in self._modules for t in (m._parameters, m._buffers)]
        self._tensors = [(table, dict(table)) for table in tables]
        self._attributes = [(vars(module), dict(vars(module))) for module in self._modules]

    @contextlib.contextmanager
    def watching(self, tape: Tape) -> Iterator[None]:
        own = {tensor for _, old in self._tensors for tensor in old.values() if tensor is not None}
        drawn, numbers = _host_randomness(), self._numbers()
        try:
            with torch.autograd._unsafe_preserve_version_counter(tuple(own)):
                yield
            if drawn != _host_randomness():
                raise Untraceable("it draws Python's or NumPy's random numbers, where it could draw torch's")
            for table, old in self._attributes:
                for name, was in old.items():
                    if table.get(name) is not was and isinstance(was, Tensor) and tape.has_read(was):
                        raise Untraceable(f"the model carries {name} from call to call, and it is no buffer")
            now = self._numbers()
            self.changed_numbers = [key[-1] for key, was in numbers.items() if now.get(key, was) != was]
        finally:
            for table, old in (*self._tensors, *self._attributes):
                table.clear()
                table.update(old)

    def replaced(self, tape: Tape) -> Iterator[tuple[Tensor, Tensor]]:
        """Each of the model's tensors that the call has used, and what stands in its place now."""
        for table, old in self._tensors:
            for name, new in table.items():
                was = old.get(name)
                if new is was and (new is None or not tape.has_read(new)):
                    continue
                if was is None or new is None or (was.shape, was.dtype) != (new.shape, new.dtype):
                    raise Untraceable(f"the model gives {name} another shape or dtype")
                yield was, new

    def _numbers(self) -> dict[tuple[Any, ...], str]:
        found: dict[tuple[Any, ...], str] = dict(_numbers(self._function, ("loss_fn",), _DEPTH))
        for index, module in enumerate(self._modules):
            found |= {(index, k): repr(v) for k, v in vars(module).items() if type(v) in (int, float)}
        return found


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
