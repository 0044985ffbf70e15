"""A placed graph, split, lowered and allocated: all that running it needs, and nothing on a device yet."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from potluck.backends.allocate import Spot, aligned, allocate
from potluck.backends.interface import Backend, Lowering, Temporary
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.split import Run, split
from potluck.devices.sizes import format_size
from potluck.errors import OutOfMemory
from potluck.ir.graph import Graph, Weight
from potluck.ir.ops import IN_PLACE, Op, Value

Streamed = Weight | Value  # What waits in host memory between its uses: a weight, or a saved activation.


class Move(NamedTuple):
    what: Streamed
    spot: Spot


class Traffic(NamedTuple):
    """Between the host and a device, around one run. `streaming.py` plans it."""

    spots: dict[Streamed, Spot]  # Where the run finds what is streamed.
    before: list[Move]  # Loads that the first run waits for.
    loads: list[Move]  # For the next run. These and the stores go with this one to `Backend.alongside`.
    stores: list[Move]
    after: list[Move]  # Stores that follow the last run.


@dataclass(frozen=True)
class Memory:
    """What one device holds for a schedule."""

    weights: Mapping[Weight, int]  # Caches too, each with the bytes that it takes there.
    stored: Mapping[Value, Weight]
    spots: Mapping[Value, Spot]
    scratch: Mapping[Run, Sequence[Spot]]
    blocks: tuple[int, ...]  # For activations. The spots are in these.
    private: int
    streamed: Mapping[Value, Weight] = field(default_factory=dict)  # Not among `weights` or `stored`.

    @property
    def peak(self) -> int:
        return sum(self.weights.values()) + sum(self.blocks) + self.private


@dataclass(frozen=True, eq=False)
class Schedule:
    graph: Graph
    runs: Sequence[Run]
    lowerings: Mapping[Run, Lowering]
    memory: Sequence[Memory]
    fallbacks: Mapping[Op, int]  # With the device that lacks each.
    parallel: bool
    direct: Collection[tuple[Value, Run]]  # The uploads that a run pulls from another device by itself.
    joined: bool  # Whether the runs replay as one, with all uploads before and all downloads after.
    traffic: Mapping[Run, Traffic] = field(default_factory=dict)  # For each run of a device that streams.
    overlaps: bool = False  # Whether that traffic crosses during its run. If not, it crosses afterwards.

    def homes(self) -> dict[Weight, list[int]]:
        homes: dict[Weight, list[int]] = {}
        for device, memory in enumerate(self.memory):
            for weight in memory.weights:
                homes.setdefault(weight, []).append(device)
        return homes

    def writes_every_cache(self) -> bool:
        """Whether each device that holds a cache writes to it too. If not, it would read a stale copy."""
        written = {
            (self.memory[run.device].stored[value], run.device)
            for run in self.runs
            for op in run.split.ops
            for value in op.written
        }
        return all((w, d) in written for w, devices in self.homes().items() if w.is_cache for d in devices)

    def excess(self, machine: Machine) -> list[int]:
        return [max(0, own.peak - limit) for own, limit in zip(self.memory, machine.limits, strict=True)]


def assemble(
    graph: Graph,
    wanted: Mapping[Op, int],
    machine: Machine,
    parallel: bool,
    pause: int = 0,
    cuts: Sequence[int] = (),
    trains: bool = False,
) -> Schedule:
    placement = {op: machine.runs(op, wanted[op]) for op in graph.ops}
    runs = split(graph, placement, parallel, pause, cuts)
    runs = [replace(run, split=replace(run.split, trains=True)) for run in runs] if trains else runs
    lowerings = {run: machine.backends[run.device].lower(run.split) for run in runs}
    direct, lent = _direct(runs, machine.backends)
    used = [machine.backends[device] for device in {run.device for run in runs}]
    joined = parallel and len(used) > 1 and all(a.id == b.id and a.reaches(b) for a in used for b in used)
    if joined:
        for device in range(len(machine.backends)):
            if own := [run for run in runs if run.device == device]:
                lent[own[0]] += [v for run in own for v in run.uploads if (v, run) not in direct]
                lent[own[-1]] += [v for run in own for v in run.downloads if v in graph.outputs]
    memory = [
        memory_of(graph, {run: lowerings[run] for run in runs if run.device == device}, lent, backend)
        for device, backend in enumerate(machine.backends)
    ]
    fallbacks = {op: wanted[op] for op in graph.ops if placement[op] != wanted[op]}
    return Schedule(graph, runs, lowerings, memory, fallbacks, parallel, direct, joined)


def _direct(
    runs: Sequence[Run], backends: Sequence[Backend]
) -> tuple[set[tuple[Value, Run]], dict[Run, list[Value]]]:
    """The uploads that are pulled, and for each run the values that others may be pulling while it runs.

    A device learns that a value has been read when it pulls from the run that read it, or a later one.
    """
    makers = {value: (i, run.device) for i, run in enumerate(runs) for value in run.downloads}
    direct = set()
    unread: list[list[tuple[Value, int, int]]] = [[] for _ in backends]  # With the reader's device and run.
    for i, run in enumerate(runs):
        for value in run.uploads:
            if value in makers and backends[run.device].reaches(backends[makers[value][1]]):
                direct.add((value, run))
                unread[makers[value][1]].append((value, run.device, i))
    lent: dict[Run, list[Value]] = {}
    seen = [[-1] * len(backends) for _ in backends]
    for i, run in enumerate(runs):
        own = seen[run.device]
        # The run's own pulls do not count yet: its other uploads land before they are waited for.
        unread[run.device] = [entry for entry in unread[run.device] if own[entry[1]] < entry[2]]
        lent[run] = [value for value, _, _ in unread[run.device] if makers[value][0] < i]
        for value in run.uploads:
            if (value, run) in direct:
                own[makers[value][1]] = max(own[makers[value][1]], makers[value][0])
    return direct, lent


def memory_of(
    graph: Graph, lowerings: Mapping[Run, Lowering], lent: Mapping[Run, Sequence[Value]], backend: Backend
) -> Memory:
    """Time is counted in the device's steps. What enters or leaves a split lives through all of it."""
    stored: dict[Value, Weight] = {}
    spans: dict[Value, tuple[int, int]] = {}
    lives: list[Temporary] = []
    now = 0
    for run, lowering in lowerings.items():
        end = now + max([lowering.steps, *(life.last for life in lowering.temporaries)])
        stored |= {value: graph.weights[value] for value in run.split.inputs if value in graph.weights}
        for op in run.split.ops:
            if op.target in IN_PLACE:
                stored[op.outputs[0]] = stored[op.inputs[0]]
        for value in (*run.split.inputs, *run.split.outputs, *lent[run]):
            if value not in stored:
                spans[value] = spans.get(value, (now, end))[0], end
        lives += [Temporary(life.nbytes, now + life.first, now + life.last) for life in lowering.temporaries]
        now = end + 1
    lives += [Temporary(backend.size_of(value), *span) for value, span in spans.items()]
    spots, blocks = allocate(lives, backend.alignment, backend.largest_block)
    weights = {weight: aligned(backend.size_of(value), backend.alignment) for value, weight in stored.items()}
    if (largest := max([0, *blocks, *weights.values()])) > backend.largest_block:
        raise OutOfMemory(
            f"The model needs a tensor of {format_size(largest)}, but {backend.id} allocates at most "
            f"{format_size(backend.largest_block)} at once. Use a smaller batch or dtype, or potluck.shard."
        )
    weights |= {weight: 0 for weight in weights if weight.mapped and backend.reads_host}
    remaining = iter(spots)
    scratch = {run: [next(remaining) for _ in lowering.temporaries] for run, lowering in lowerings.items()}
    private = max((lowering.private_bytes for lowering in lowerings.values()), default=0)
    return Memory(weights, stored, dict(zip(spans, remaining, strict=True)), scratch, tuple(blocks), private)


class DoesNotFit(OutOfMemory):
    """The best layout that was found is over a memory limit. A program adds that layout's `plan`."""

    __slots__ = ("plan", "schedule")  # Which keeps them out of a pickle.
    plan: Any

    def __init__(self, schedule: Schedule, machine: Machine) -> None:
        self.schedule = schedule
        excess = schedule.excess(machine)
        needs = "; ".join(
            f"{machine.ids[d]} (device {d}) would need {format_size(schedule.memory[d].peak)}, and has "
            f"{format_size(machine.limits[d])}"
            for d in range(len(excess))
            if excess[d]
        )
        super().__init__(
            f"The model does not fit in memory: {format_size(sum(excess))} is missing. {needs}. "
            "Raise memory=, add a device, or use a smaller batch or dtype."
        )
