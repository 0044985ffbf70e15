"""The session of one of a wrapped model's devices, and who may use which part of its arena."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from potluck import torch_private
from potluck.backends.allocate import aligned
from potluck.checks.first_use import check_devices
from potluck.compiler.calls import Passes
from potluck.compiler.passes.decompose import decompose
from potluck.compiler.passes.training.stores import fetching_for_the_host
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import Move, Schedule, Traffic, assemble
from potluck.devices.eager import is_eager
from potluck.devices.sizes import format_size
from potluck.errors import OutOfMemory
from potluck.interrupts import shielded
from potluck.ir.builder import Builder
from potluck.ir.graph import DeviceState, Source, Weight
from potluck.ir.ops import Value
from potluck.optim.kernels.vulkan import ALIGNMENT
from potluck.runtime.executor import Route
from potluck.runtime.session import Session
from potluck.runtime.tensors import DeviceTensor, free_tensors
from potluck.training.planning.host import may_stream

_SHAPES = 256  # How many of the latest graphs and shapes stay ready.
T = TypeVar("T")


@dataclass(eq=False)
class Frame:
    """The blocks of the arena that hold one call's activations, for as long as this object lives."""

    blocks: range
    schedule: Schedule
    route: Route | None  # What the session had bound when the forward pass ran. None once overwritten.
    saves_on_host: bool
    carried: Sequence[Tensor] = ()


class Device:
    """The arena's first block is for chores. A forward pass takes the next that no earlier one still needs.

    Activations can be lost, when the arena grows or is full. The forward pass is then run again.
    """

    def __init__(self, name: str, limit: int) -> None:
        check_devices([name])
        self.session = Session(Machine([name], [limit]), _SHAPES)
        self.machine, self.memory = self.session.machine, self.session.memories[0]
        self.backend, self.limit = self.machine.backends[0], self.machine.limits[0]
        self.in_torch, self.may_stream = is_eager(name), may_stream(name, True)
        self.streams = False  # Whether any call has.
        self.streamed: set[Source | DeviceState] = set()  # The frozen weights that stay on the host.
        self.on_host = False  # Whether trained weights, their gradients and the optimizer do.
        self.revision = 0  # Rises when either changes, which puts earlier schedules out of date.
        self._trained: dict[Weight, DeviceTensor] = {}
        self.optimizer_bytes = self._chore_bytes = 0
        self._frames: weakref.WeakSet[Frame] = weakref.WeakSet()
        self._placed: weakref.WeakKeyDictionary[Passes, dict[int, Schedule]] = weakref.WeakKeyDictionary()
        self._halves: weakref.WeakKeyDictionary[Route, tuple[Route, Route]] = weakref.WeakKeyDictionary()

    def use(self, work: Callable[[], T]) -> T:
        """All that touches the device goes through here. Watched tensors are plain ones meanwhile."""
        with torch_private.without_subclasses():
            return self.session.use(lambda: shielded(work))

    def hold(self, weights: Sequence[Weight], trained: bool = False) -> list[DeviceTensor]:
        """State, of any contents. `trained` is for parameters and gradients, which `evict` frees."""
        self.reserve(self.size_of(weights))
        tensors = self.session.hold(0, weights, ALIGNMENT)
        self._trained.update(zip(weights, tensors, strict=True) if trained else ())
        for tensor in tensors if self.backend.blocking else ():
            self.view(tensor)  # The CPU makes a tensor when it is first viewed.
        return tensors

    @staticmethod
    def size_of(weights: Iterable[Weight]) -> int:
        return sum(aligned(weight.nbytes, ALIGNMENT) for weight in weights)

    @property
    def trained_bytes(self) -> int:
        """With the optimizer's state."""
        return self.size_of(self._trained) + self.optimizer_bytes

    def evict(self) -> None:
        """From now on, what is trained stays on the host. The caller has fetched it."""
        self.session.drop_arenas()
        free_tensors([self.memory.tensors.pop(weight) for weight in self._trained])
        self.memory.reserved -= self.size_of(self._trained)
        self._trained, self.on_host, self.revision = {}, True, self.revision + 1

    def reserve(self, nbytes: int) -> None:
        """Count state against the limit, and make room for it."""
        if (needed := self.memory.reserved + nbytes) > self.limit:
            raise OutOfMemory(
                f"{self.backend.id} is out of memory: weights, gradients and optimizer state need "
                f"{format_size(needed)}, and the limit is {format_size(self.limit)}. Raise memory=, or train "
                "an adapter in the place of all the weights."
            )
        if nbytes > self.room:
            self.session.drop_arenas()
        if nbytes > self.room:
            self.session.vacate()
        self.memory.reserved += nbytes

    @property
    def room(self) -> int:
        return self.limit - self.memory.held_bytes

    @property
    def budget(self) -> int:
        """For a call's activations and frozen weights."""
        return self.limit - self.memory.reserved - self._chore_bytes

    def takes(self, passes: Passes) -> bool:
        """Whether passes that once fitted still do. The optimizer's state, say, may have come since."""
        return passes.revision == self.revision and passes.nbytes <= self.budget

    def view(self, tensor: DeviceTensor) -> Tensor:
        return self.backend.view(tensor.region, Value("", tensor.shape, tensor.dtype))

    def chore(
        self, key: Hashable, write: Callable[..., Sequence[Value]], inputs: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Run a small graph over state. `write` gets a builder and the inputs, and gives the outputs."""

        def compile() -> Schedule:
            builder, given = Builder(), [Value("", tuple(each.shape), each.dtype) for each in inputs]
            graph = decompose(builder.graph(given, write(builder, *given)), self.machine.all_support)
            graph = fetching_for_the_host(graph, self.machine.all_support)
            return assemble(graph, dict.fromkeys(graph.ops, 0), self.machine, parallel=True)

        schedule = self.session.remembered(key, compile)
        self._chore_bytes = max(self._chore_bytes, sum(schedule.memory[0].blocks))
        self.overwrite(range(len(schedule.memory[0].blocks)))
        return [each.cpu() for each in self.session.start(schedule, inputs)()]

    def overwrite(self, blocks: range) -> None:
        for frame in self._frames:
            if frame.blocks.start < blocks.stop and blocks.start < frame.blocks.stop:
                frame.route = None

    def forward(self, passes: Passes, inputs: Sequence[Tensor]) -> tuple[Frame, list[Tensor]]:
        assert passes.revision == self.revision, "the passes may name state that is gone"
        start, count = 1, max(1, len(passes.schedule.memory[0].blocks))
        for taken in sorted((frame.blocks for frame in self._frames), key=lambda blocks: blocks.start):
            start = start if taken.start >= start + count else max(start, taken.stop)
        schedule = self._place(passes, start)
        is_new = start > 1 and self.session.route(schedule) is None
        if is_new and self.memory.bytes_with([schedule.memory[0]], ()) > self.limit:
            schedule = self._place(passes, start := 1)
        self.overwrite(blocks := range(start, start + count))
        if passes.saves_on_host:  # All calls have one place for that.
            for other in (other for other in self._frames if other.saves_on_host):
                other.route = None
        self.session.reserve(schedule)
        self._frames.add(frame := Frame(blocks, schedule, self.session.route(schedule), passes.saves_on_host))
        outputs = self._run(passes, frame, 0, inputs)
        frame.carried = outputs[len(outputs) - passes.carried :]
        return frame, outputs[: len(outputs) - passes.carried]

    def is_intact(self, frame: Frame) -> bool:
        return frame.route is not None and frame.route is self.session.route(frame.schedule)

    def backward(
        self, passes: Passes, frame: Frame, inputs: Sequence[Tensor], tangents: Sequence[Tensor]
    ) -> list[Tensor]:
        hosted = {w: torch.empty(w.shape, dtype=w.dtype, device="cpu") for w in passes.hosted}
        self.memory.on_host |= hosted
        try:
            return [*hosted.values(), *self._run(passes, frame, 1, [*inputs, *frame.carried, *tangents])]
        finally:
            for weight in hosted:
                del self.memory.on_host[weight]
            # Activations last through one split on a GPU. The CPU frees them, and later splits reuse them.
            if self.backend.blocking or [run.device for run in frame.schedule.runs[passes.pause :]] != [0]:
                frame.route = None

    def _run(self, passes: Passes, frame: Frame, half: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        assert frame.route is not None
        if (halves := self._halves.get(frame.route)) is None:
            tasks = frame.route.tasks
            halves = self._halves[frame.route] = (
                Route(passes.forward, tasks[: passes.pause], True),
                Route(passes.backward, tasks[passes.pause :], True),
            )
        try:
            outputs = self.session.run(halves[half], inputs)()
        finally:
            self.memory.host.settle()  # Another call may stream next, or the caller write to a weight.
        shared = any(task.backend.blocking for task in halves[half].tasks)  # The CPU gives its own tensors.
        return [each.to("cpu", copy=shared).data for each in outputs]

    def _place(self, passes: Passes, start: int) -> Schedule:
        """The schedule, with its activations in the arena's blocks from `start` on."""
        placed = self._placed.setdefault(passes, {})
        if start not in placed:
            memory, *others = passes.schedule.memory

            def moved(spot: Any) -> Any:
                return replace(spot, block=spot.block + start)

            memory = replace(
                memory,
                spots={value: moved(spot) for value, spot in memory.spots.items()},
                scratch={run: list(map(moved, spots)) for run, spots in memory.scratch.items()},
                blocks=(0,) * start + memory.blocks,
            )
            traffic = {
                run: Traffic(
                    {what: moved(spot) for what, spot in spots.items()},
                    *([Move(what, moved(spot)) for what, spot in own] for own in moves),
                )
                for run, (spots, *moves) in passes.schedule.traffic.items()
            }
            placed[start] = replace(passes.schedule, memory=[memory, *others], traffic=traffic)
        return placed[start]
