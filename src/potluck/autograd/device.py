"""The session of a wrapped model, and who may use which part of its arena."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

from potluck import torch_private
from potluck.backends.allocate import aligned
from potluck.checks.first_use import check_devices
from potluck.compiler.calls import Passes
from potluck.compiler.passes.decompose import decompose
from potluck.compiler.passes.training.stores import fetching_for_the_host
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import Schedule, assemble
from potluck.devices.eager import is_eager
from potluck.devices.listing import DeviceRequest, resolve_devices
from potluck.devices.sizes import format_size, memory_limits
from potluck.errors import OutOfMemory
from potluck.interrupts import shielded
from potluck.ir.builder import Builder
from potluck.ir.graph import Weight
from potluck.ir.ops import Value
from potluck.optim.kernels.vulkan import ALIGNMENT
from potluck.runtime.executor import Route
from potluck.runtime.session import Session
from potluck.runtime.tensors import DeviceTensor
from potluck.training.planning.limits import limit_of

_SHAPES = 256  # How many of the latest graphs and shapes stay ready.
T = TypeVar("T")


def one_device(devices: DeviceRequest, memory: Any) -> tuple[str, int | None]:
    """Its id and its limit."""
    ids = resolve_devices(devices, vulkan=True)
    if len(ids) > 1 and not (isinstance(devices, str) and devices.strip().lower() == "auto"):
        raise ValueError(
            f"In a loop of your own, a model runs on one device, not on {', '.join(ids)}. Name one, give "
            "each of several models its own, or use potluck.train, which divides a batch among them."
        )
    return ids[0], memory_limits(memory, 1)[0]


@dataclass(eq=False)
class Frame:
    """The blocks of the arena that hold one call's activations, for as long as this object lives."""

    blocks: range
    schedule: Schedule
    route: Route | None  # What the session had bound when the forward pass ran. None once overwritten.
    carried: Sequence[Tensor] = ()


class Device:
    """The arena's first block is for chores. A forward pass takes the next that no earlier one still needs.

    Activations can be lost, when the arena grows or is full. The forward pass is then run again.
    """

    def __init__(self, name: str, limit: int | None) -> None:
        check_devices([name])
        self.session = Session(Machine([name], [limit_of(name, limit)]), _SHAPES)
        self.machine, self.memory = self.session.machine, self.session.memories[0]
        self.backend, self.limit = self.machine.backends[0], self.machine.limits[0]
        self.in_torch = is_eager(name)
        self._frames: weakref.WeakSet[Frame] = weakref.WeakSet()
        self._placed: weakref.WeakKeyDictionary[Passes, dict[int, Schedule]] = weakref.WeakKeyDictionary()
        self._halves: weakref.WeakKeyDictionary[Route, tuple[Route, Route]] = weakref.WeakKeyDictionary()

    def use(self, work: Callable[[], T]) -> T:
        """All that touches the device goes through here. Watched tensors are plain ones meanwhile."""
        with torch_private.without_subclasses():
            return self.session.use(lambda: shielded(work))

    def hold(self, weights: Sequence[Weight]) -> list[DeviceTensor]:
        """State, of any contents."""
        self.reserve(sum(aligned(weight.nbytes, ALIGNMENT) for weight in weights))
        tensors = self.session.hold(0, weights, ALIGNMENT)
        for tensor in tensors if self.backend.blocking else ():
            self.view(tensor)  # The CPU makes a tensor when it is first viewed.
        return tensors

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
        self.memory.reserved += nbytes

    @property
    def room(self) -> int:
        return self.limit - self.memory.held_bytes

    def peak(self, passes: Passes) -> int:
        return self.memory.reserved + passes.nbytes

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
        self.overwrite(range(len(schedule.memory[0].blocks)))
        return [each.cpu() for each in self.session.start(schedule, inputs)()]

    def overwrite(self, blocks: range) -> None:
        for frame in self._frames:
            if frame.blocks.start < blocks.stop and blocks.start < frame.blocks.stop:
                frame.route = None

    def forward(self, passes: Passes, inputs: Sequence[Tensor]) -> tuple[Frame, list[Tensor]]:
        start, count = 1, max(1, len(passes.schedule.memory[0].blocks))
        for taken in sorted((frame.blocks for frame in self._frames), key=lambda blocks: blocks.start):
            start = start if taken.start >= start + count else max(start, taken.stop)
        schedule = self._place(passes, start)
        is_new = start > 1 and self.session.route(schedule) is None
        if is_new and self.memory.bytes_with([schedule.memory[0]], ()) > self.limit:
            schedule = self._place(passes, start := 1)
        self.overwrite(blocks := range(start, start + count))
        self.session.reserve(schedule)
        self._frames.add(frame := Frame(blocks, schedule, self.session.route(schedule)))
        outputs = self._run(passes, frame, 0, inputs)
        frame.carried = outputs[len(outputs) - passes.carried :]
        return frame, outputs[: len(outputs) - passes.carried]

    def is_intact(self, frame: Frame | None) -> bool:
        return (
            frame is not None
            and frame.route is not None
            and frame.route is self.session.route(frame.schedule)
        )

    def backward(
        self, passes: Passes, frame: Frame, inputs: Sequence[Tensor], tangents: Sequence[Tensor]
    ) -> list[Tensor]:
        try:
            return self._run(passes, frame, 1, [*inputs, *frame.carried, *tangents])
        finally:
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
        outputs = self.session.run(halves[half], inputs)()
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
            placed[start] = replace(passes.schedule, memory=[memory, *others])
        return placed[start]
