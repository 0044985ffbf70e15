"""What a user sees of a schedule."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import Schedule
from potluck.compiler.planning.split import estimate, split
from potluck.compiler.planning.streaming import call_seconds
from potluck.devices.sizes import format_size
from potluck.ir.graph import Graph
from potluck.ir.ops import unrolled

_BAR = 20


@dataclass(frozen=True)
class PlannedSplit:
    __module__ = "potluck"  # See pickles.py.
    device: int
    ops: list[str]
    steps: int  # Dispatches or kernel launches.


@dataclass(frozen=True)
class Copy:
    __module__ = "potluck"  # See pickles.py.
    source: int
    target: int
    bytes: int


@dataclass(frozen=True)
class Fallback:
    """An operation that runs on the CPU, because `device` lacks it for these arguments."""

    __module__ = "potluck"  # See pickles.py.
    op: str
    dtype: str
    device: int


@dataclass(frozen=True)
class Plan:
    """Where a call runs, and what that costs. Lists of bytes have one entry for each device."""

    devices: list[str]
    splits: list[PlannedSplit]
    copies: list[Copy]
    weight_bytes: list[int]
    cache_bytes: list[int]
    peak_bytes: list[int]
    limit_bytes: list[int] = field(compare=False)
    fallbacks: list[Fallback]
    notes: list[str]
    _estimate: Callable[[], tuple[float, tuple[str, float]]] = field(repr=False, compare=False)

    @cached_property
    def _estimates(self) -> tuple[float, tuple[str, float]]:
        return self._estimate()

    @property
    def seconds(self) -> float:
        """The estimated time of a call. The first estimate on a machine measures its devices."""
        return self._estimates[0]

    @property
    def best_single(self) -> tuple[str, float]:
        """The device that would be fastest alone if it had the memory, and its estimated seconds."""
        return self._estimates[1]

    def table(self) -> str:
        """What each device holds. Unlike the estimates, it needs no device to be measured."""
        rows = [("#", "device", "splits", "operations", "weights", "caches", "peak", "memory", "limit")]
        for d, device in enumerate(self.devices):
            own = [part for part in self.splits if part.device == d]
            filled = min(_BAR, -(-_BAR * self.peak_bytes[d] // max(1, self.limit_bytes[d])))
            sizes = [
                format_size(column[d]) for column in (self.weight_bytes, self.cache_bytes, self.peak_bytes)
            ]
            bar = f"[{'#' * filled}{'.' * (_BAR - filled)}]"
            counts = [str(len(own)), str(sum(len(part.ops) for part in own))]
            rows.append((str(d), device, *counts, *sizes, bar, format_size(self.limit_bytes[d])))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def __str__(self) -> str:
        lines = [self.table()]
        lines.append(
            f"copies: {len(self.copies)}, {format_size(sum(copy.bytes for copy in self.copies))} a call"
        )
        for (op, dtype, d), count in Counter((f.op, f.dtype, f.device) for f in self.fallbacks).items():
            lines.append(f"fallback: {count} x {op} ({dtype}) on cpu, since {self.devices[d]} lacks it")
        single, seconds = self.best_single
        lines.append(f"estimated time: {1e3 * self.seconds:.3g} ms")
        lines.append(f"best single device: {single}, {1e3 * seconds:.3g} ms")
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])


def describe(schedule: Schedule, whole: Graph, machine: Machine, notes: Sequence[str] = ()) -> Plan:
    """`whole` is the graph before it was divided, which is what a single device would run."""
    runs = schedule.runs
    count = max([machine.asked, *(run.device + 1 for run in runs)])
    source = {value: run.device for run in runs for value in run.downloads}
    memory = schedule.memory[:count]
    held = [
        {weight: int(value.nbytes) for value, weight in own.stored.items() if not weight.mapped}
        for own in memory
    ]

    def estimates() -> tuple[float, tuple[str, float]]:
        def alone(device: int) -> float:
            runs = split(whole, {op: machine.runs(op, device) for op in whole.ops})
            return estimate(runs, machine.ids, machine.measured, schedule.parallel)

        singles = [
            (device, alone(machine.ids.index(device)))
            for device in dict.fromkeys(machine.ids[: machine.asked])
        ]
        return call_seconds(schedule, machine, machine.measured), min(singles, key=lambda s: s[1])

    return Plan(
        devices=machine.ids[:count],
        splits=[
            PlannedSplit(r.device, [op.name for op in unrolled(r.split.ops)], schedule.lowerings[r].steps)
            for r in runs
        ],
        copies=[
            Copy(source[v], run.device, int(v.nbytes)) for run in runs for v in run.uploads if v in source
        ],
        weight_bytes=[sum(size for weight, size in own.items() if not weight.is_cache) for own in held],
        cache_bytes=[sum(size for weight, size in own.items() if weight.is_cache) for own in held],
        peak_bytes=[int(own.peak) for own in memory],
        limit_bytes=machine.limits[:count],
        fallbacks=[
            Fallback(op.name, str((op.inputs or op.outputs)[0].dtype).removeprefix("torch."), device)
            for op, device in schedule.fallbacks.items()
        ],
        notes=list(notes),
        _estimate=estimates,
    )
