"""A set of open devices, and all that is on them. Inference and training both run their graphs here.

A session loads the weights that a schedule names, keeps recent schedules bound to memory within the devices'
limits, and runs them. It also holds tensors that its caller fills, such as the weights that training changes.
"""

import contextlib
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from potluck import torch_private
from potluck.compiler.compile import compiling
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import Schedule
from potluck.errors import Error
from potluck.interrupts import shielded
from potluck.ir.graph import Source, Weight
from potluck.runtime.binding import bind
from potluck.runtime.device_memory import DeviceMemory
from potluck.runtime.executor import Executor, Route
from potluck.runtime.tensors import DeviceTensor, allocate_tensors, upload

SHAPES = 16  # How many of the latest shapes stay compiled and bound.
T = TypeVar("T")


class Session:
    def __init__(self, machine: Machine, shapes: int = SHAPES) -> None:
        self.machine, self._shapes = machine, shapes
        self.memories = [DeviceMemory(backend) for backend in machine.backends]
        self._bound: OrderedDict[Schedule, Route] = OrderedDict()
        self._versions: dict[Source, int] = {}  # Of the host's tensors, when they were last uploaded.
        self._remembered: OrderedDict[Hashable, Any] = OrderedDict()
        self._executor, self._lock, self._process = Executor(), threading.RLock(), os.getpid()
        self._generating = False
        self.changes = 0  # How often memory has been laid out again, or `refreshes` has risen.
        self.refreshes = 0  # How often weights have been found changed.
        self._has_queues = not all(backend.blocking for backend in machine.backends)
        parts = (self._executor, self._bound, self.memories, machine)
        self._release = weakref.finalize(self, _release, self._process, self._lock, *parts)

    def use(self, work: Callable[[], T], alone: bool = False) -> T:
        """Calls take turns, since they share the devices' memory. With `alone`, none may nest in this one.

        It is no context manager, since a Ctrl-C can come between entering one and the block that it guards.
        """
        if os.getpid() != self._process:
            raise Error("A program does not survive a fork. Make it in the process that calls it.")
        with self._lock, torch_private.inference_mode(False), torch_private.without_autocast():
            torch.set_grad_enabled(False)
            if not self._release.alive:
                raise Error("This program is closed. Make another with potluck.schedule or potluck.shard.")
            if self._generating:  # Another shape could take the place of the caches.
                raise Error("A program cannot be used from inside its own generate. Make a second program.")
            self._executor.settle()
            self.refresh()
            try:
                self._generating = alone
                return work()
            finally:
                self._generating = False

    def driving(self, work: Callable[[], T]) -> T:
        """For work that starts calls and waits for them. A CPU's can stop anywhere, and a GPU's cannot."""
        return shielded(work) if self._has_queues else work()

    def known(self, key: Hashable) -> Any:
        """What `remembered` holds under a key, or None."""
        if (found := self._remembered.get(key)) is not None:
            self._remembered.move_to_end(key)
        return found

    def remembered(self, key: Hashable, compile: Callable[[], T]) -> T:
        if (found := self.known(key)) is None:
            with compiling():
                found = self._remembered[key] = compile()
            if len(self._remembered) > self._shapes:
                self._remembered.popitem(last=False)
        return found

    def keep_shapes(self, count: int) -> None:
        """For a caller that takes turns among more graphs than stay compiled and bound by default."""
        self._shapes = max(self._shapes, count)

    def hold(self, device: int, weights: Sequence[Weight], alignment: int = 0) -> list[DeviceTensor]:
        """Allocate state that the caller fills. It lasts as long as the session."""
        tensors = allocate_tensors(self.machine.backends[device], weights, alignment)
        self.adopt(device, dict(zip(weights, tensors, strict=True)))
        return tensors

    def adopt(self, device: int, tensors: Mapping[Weight, DeviceTensor]) -> None:
        """Let state lie in memory that the caller has taken from the device."""
        self.memories[device].tensors |= tensors

    def homes(self) -> dict[Weight, list[int]]:
        """The devices that hold each of the model's weights."""
        homes: dict[Weight, list[int]] = {}
        for device, memory in enumerate(self.memories):
            for weight in memory.tensors:
                if not weight.is_cache:
                    homes.setdefault(weight, []).append(device)
        return homes

    def refresh(self) -> None:
        """Upload again the weights that were changed in place, as by `load_state_dict`."""
        if stale := {
            source for source, seen in self._versions.items() if torch_private.version(source.tensor) != seen
        }:
            self.changes, self.refreshes = self.changes + 1, self.refreshes + 1
            for memory in self.memories:
                shielded(upload, ((t, w.load()) for w, t in memory.tensors.items() if w.source in stale))
            self._versions |= {source: torch_private.version(source.tensor) for source in stale}

    def reserve(self, *schedules: Schedule) -> None:
        """Make these ready together. That may undo earlier reservations, and lose their caches."""
        if not all(schedule in self._bound for schedule in schedules):
            with compiling():
                shielded(self._admit, schedules)
        for schedule in schedules:
            self._bound.move_to_end(schedule)

    def start(self, schedule: Schedule, inputs: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """Queue a call. The function returned waits for its outputs; later calls may start before that."""
        self.reserve(schedule)
        return self._executor.start(self._bound[schedule], inputs)

    def route(self, schedule: Schedule) -> Route | None:
        """How a schedule is bound now. While that is the same object, so is the memory that it uses."""
        if schedule in self._bound:
            self._bound.move_to_end(schedule)
        return self._bound.get(schedule)

    def run(self, route: Route, inputs: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """As `start`, for a route that is made of some of a bound one's tasks."""
        return self._executor.start(route, inputs)

    def drop_arenas(self) -> None:
        """Free the activations' memory, until a schedule needs it again."""
        self.changes += 1
        _unbind(self._bound, list(self._bound))
        for memory in self.memories:
            memory.drop_arena()

    def vacate(self) -> None:
        """Free all but what the caller holds. Weights are loaded again when a schedule needs them."""
        self.drop_arenas()
        for memory in self.memories:
            memory.keep_only(())

    def drop(self, weights: Collection[Weight]) -> None:
        """Free these now, with the schedules that read them."""

        def work() -> None:
            _unbind(
                self._bound, [each for each in self._bound if not each.homes().keys().isdisjoint(weights)]
            )
            for memory in self.memories:
                memory.keep_only([memory.tensors.keys() - weights])

        self.changes += 1
        shielded(work)

    def _admit(self, schedules: Sequence[Schedule]) -> None:
        self.changes += 1
        self.refresh()
        others = [schedule for schedule in self._bound if schedule not in schedules]
        _unbind(self._bound, others[: max(0, len(others) + len(schedules) - self._shapes)])
        for device, limit in enumerate(self.machine.limits):
            self._make_room(device, limit, schedules)
        # Only now, so that weights which move are never in two places.
        needs = [[schedule.memory[device] for schedule in schedules] for device in range(len(self.memories))]
        if any(
            memory.grown(own) != memory.arena_sizes for memory, own in zip(self.memories, needs, strict=True)
        ):
            _unbind(self._bound, list(self._bound))
        for memory, own in zip(self.memories, needs, strict=True):
            memory.take(own)
        self._versions = {
            source: torch_private.version(source.tensor)
            for source in {weight.source for memory in self.memories for weight in memory.tensors}
            if isinstance(source, Source) and source.has_version
        }
        for schedule in schedules:
            if schedule not in self._bound:
                self._bound[schedule] = bind(schedule, self.memories)

    def _make_room(self, device: int, limit: int, schedules: Sequence[Schedule]) -> None:
        """Give up what nothing needs; if that is too little, other shapes; and at last all weights."""
        memory = self.memories[device]
        idle = not any(run.device == device for schedule in schedules for run in schedule.runs)
        if idle and any(weight.is_cache for weight in memory.tensors):
            return  # A replica keeps its cache through the steps that it has no part in.

        def fits_without_the_unused() -> bool:
            needs, met = ([each.memory[device] for each in group] for group in (schedules, self._bound))
            memory.keep_only([need.weights for need in (*needs, *met)])
            return memory.bytes_with(needs, met) <= limit

        if not fits_without_the_unused():
            _unbind(self._bound, list(self._bound))
            memory.drop_arena()
            if not fits_without_the_unused():
                memory.keep_only(())

    def close(self) -> None:
        self._release()
        with self._lock:
            self._remembered.clear()
            self._versions.clear()


def _unbind(bound: dict[Schedule, Route], schedules: Iterable[Schedule]) -> None:
    for schedule in schedules:
        for task in bound.pop(schedule).tasks:
            task.replay.close()


def _release(
    process: int,
    lock: threading.RLock,
    executor: Executor,
    bound: dict[Schedule, Route],
    memories: Sequence[DeviceMemory],
    machine: Machine,
) -> None:
    if os.getpid() == process:  # A forked child has neither the threads nor the devices.
        with lock, contextlib.closing(machine):
            executor.close()
            _unbind(bound, list(bound))
            for memory in memories:
                memory.close()
