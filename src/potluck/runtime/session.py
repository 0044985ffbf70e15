"""What a program's calls and its generation share: the devices, their lock, and the cache of shapes."""

import contextlib
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from potluck.compiler.passes.decompose import decompose
from potluck.compiler.planning.layouts import BatchAxes, CompiledGraph, Layout
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.place import Homes
from potluck.compiler.planning.plan import Plan, describe
from potluck.compiler.trace.capture import Capture, capture
from potluck.compiler.trace.tree_spec import TreeSpec
from potluck.errors import Error
from potluck.ir.graph import Graph, with_own_outputs
from potluck.runtime.device_memory import Residence
from potluck.runtime.executor import Executor, Route, plainly
from potluck.weights.sources import Sources

SHAPES = 16  # How many of the latest shapes stay captured and bound.
T = TypeVar("T")


class Engine:
    def __init__(
        self,
        machine: Machine,
        layout: Layout,
        sources: Sources,
        dtype: torch.dtype | None,
        shapes: int = SHAPES,
    ) -> None:
        self.machine, self.replicas = machine, layout.replicas
        self._layout, self._sources, self._dtype, self._shapes = layout, sources, dtype, shapes
        self._residence = Residence(machine, shapes)
        self._executor = Executor()
        self._remembered: OrderedDict[Hashable, Any] = OrderedDict()
        self._routes: weakref.WeakKeyDictionary[CompiledGraph, Route] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._generating = False
        self._release = weakref.finalize(
            self, _release, self._process, self._lock, self._executor, self._residence, machine
        )

    @contextlib.contextmanager
    def using(self, alone: bool = False) -> Iterator[None]:
        """Calls take turns, since they share the devices' memory. With `alone`, none may nest in this one."""
        if os.getpid() != self._process:
            raise Error("A program does not survive a fork. Make it in the process that calls it.")
        with self._lock, plainly():
            if not self._release.alive:
                raise Error("This program is closed. Make another with potluck.schedule or potluck.shard.")
            if self._generating:  # Another shape could take the place of the caches.
                raise Error("A program cannot be used from inside its own generate. Make a second program.")
            self._residence.refresh()
            self._generating = alone
            try:
                yield
            finally:
                self._generating = False

    def remembered(self, key: Hashable, make: Callable[[], T]) -> T:
        if (found := self._remembered.get(key)) is None:
            found = self._remembered[key] = make()
            if len(self._remembered) > self._shapes:
                self._remembered.popitem(last=False)
        self._remembered.move_to_end(key)
        return found

    def capture(self, model: Callable[..., Any], form: TreeSpec, tensors: Sequence[torch.Tensor]) -> Capture:
        return capture(model, form, tensors, self._sources, self._dtype)

    def arrange(self, graph: Graph, axes: BatchAxes | None, homes: Homes | None = None) -> CompiledGraph:
        graph = with_own_outputs(decompose(graph, self.machine.all_support))
        homes = self._residence.homes() if homes is None else homes
        return self._layout.arrange(graph, axes, self.machine, homes)

    def describe(self, arranged: CompiledGraph) -> Plan:
        return describe(arranged.schedule, arranged.whole, self.machine, arranged.notes)

    def reserve(self, *together: CompiledGraph) -> list[Route]:
        bound = self._residence.reserve(*(arranged.schedule for arranged in together))
        for arranged, steps in zip(together, bound, strict=True):
            if arranged not in self._routes or self._routes[arranged].steps is not steps:
                self._routes[arranged] = Route(arranged.schedule.graph, steps, arranged.schedule.parallel)
        return [self._routes[arranged] for arranged in together]

    def start(
        self, arranged: CompiledGraph, tensors: Sequence[torch.Tensor], device: torch.device
    ) -> Callable[[], list[torch.Tensor]]:
        """Queue a call. The function returned waits for its results, and puts them on `device`."""
        (route,) = self.reserve(arranged)
        inputs = [
            tensor if tensor.dtype == value.dtype else tensor.to(value.dtype)
            for tensor, value in zip(arranged.scatter(tensors), route.graph.inputs, strict=True)
        ]
        results = self._executor.start(route, inputs)
        return lambda: arranged.gather(results(), device)

    def close(self) -> None:
        self._release()
        with self._lock:
            self._remembered.clear()
            self._routes.clear()


def _release(process: int, lock: threading.RLock, *parts: Executor | Residence | Machine) -> None:
    if os.getpid() == process:  # A forked child has neither the threads nor the devices.
        with lock, contextlib.ExitStack() as stack:
            for part in reversed(parts):
                stack.callback(part.close)
