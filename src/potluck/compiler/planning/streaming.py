"""Keep some of a device's weights and activations in host memory, and bring each in just before its use.

A tensor that is streamed has a place in the arena for each of its stays on the device. It comes in while the
run before a stay computes, and if it was made or changed, goes out during the run after. A device that
cannot do both, or lacks the room, copies between the runs. No operation changes, so runs are lowered once,
whatever is streamed.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from potluck.backends.allocate import Spot
from potluck.backends.interface import Backend, Temporary
from potluck.backends.packing import pack
from potluck.backends.rates import Rates
from potluck.compiler.planning import cost
from potluck.compiler.planning.machine import Machine
from potluck.compiler.planning.schedule import Move, Schedule, Streamed, Traffic
from potluck.compiler.planning.split import estimate
from potluck.ir.graph import Weight
from potluck.ir.ops import Block, Op, Value

T = TypeVar("T")
STAGED_TURNS = 2  # For which a weight keeps its place in staging: the host fills one turn's during the last.
_GAP = 4  # Runs between two uses. With fewer, a tensor would be coming back before its place was free.
_SMALL = 1024  # Bytes that are not worth a copy.
_SMALL_PART = 64  # Nor is an activation of less than this part of the largest.


class _Stay(NamedTuple):
    """From one of the device's runs to another, both included."""

    first: int
    last: int


class Streamer:
    """For one device of a schedule whose graph is in sections, and in which no device pulls from another.

    `blank` is the state that the graph overwrites without reading it.
    """

    def __init__(
        self, schedule: Schedule, device: int, backend: Backend, blank: Collection[Weight] = ()
    ) -> None:
        assert not (schedule.direct or schedule.joined or schedule.traffic)
        self._schedule, self._device, self._backend, self._blank = schedule, device, backend, blank
        self._runs = [run for run in schedule.runs if run.device == device]
        self._memory = memory = schedule.memory[device]
        self._stays: dict[Streamed, list[_Stay]] = {}
        self._changed: dict[Streamed, list[int]] = {}  # The runs that make or write each.
        self._starts = [0]  # Of each run, in the device's steps.
        for place, run in enumerate(self._runs):
            lowering = schedule.lowerings[run]
            steps = max([lowering.steps, *(life.last for life in lowering.temporaries)])
            self._starts.append(self._starts[-1] + steps + 1)
            for value in (*run.split.inputs, *run.split.outputs):
                stays = self._stays.setdefault(memory.stored.get(value, value), [])
                first = stays.pop().first if stays and place - stays[-1].last < _GAP else place
                stays.append(_Stay(first, place))
            for value in (*run.split.outputs, *(value for op in run.split.ops for value in op.written)):
                self._changed.setdefault(memory.stored.get(value, value), []).append(place)

    def frozen_weights(self) -> list[Weight]:
        """First those that travel least. Every layer gives up its largest before any gives up a second."""
        weights = [w for w in self._memory.weights if not (w.is_cache or w.mapped) and w.nbytes >= _SMALL]
        ranks, counts = {}, [itertools.count() for _ in self._runs]
        for weight in sorted(weights, key=lambda weight: -weight.nbytes):
            ranks[weight] = next(counts[self._stays[weight][0].first])
        return sorted(weights, key=lambda weight: (len(self._stays[weight]), ranks[weight], -weight.nbytes))

    def activations(self) -> list[Value]:
        """Those that wait for a later run, the longest wait first."""
        travelling = {value for run in self._runs for value in (*run.uploads, *run.downloads)}
        saved = [v for v in self._memory.spots if len(self._stays[v]) > 1 and v not in travelling]
        least = max(_SMALL, max((value.nbytes for value in saved), default=0) // _SMALL_PART)
        return sorted(
            (value for value in saved if value.nbytes >= least),
            key=lambda value: self._stays[value][0].last - self._stays[value][-1].first,
        )

    def least(
        self, always: Collection[Streamed], candidates: Sequence[Streamed], fits: Callable[[Schedule], bool]
    ) -> Schedule:
        """With as few of the first candidates as will fit, or else with all.

        Copies that overlap with runs need room of their own, so as a last resort none does.
        """
        streaming = functools.cache(lambda n, overlap: self.schedule([*always, *candidates[:n]], overlap))

        def fewest(overlap: bool) -> Schedule:
            def enough(count: int) -> bool:
                return fits(streaming(count, overlap))

            count = 0 if enough(0) else bisect.bisect_left(range(len(candidates)), True, key=enough)
            return streaming(count, overlap)

        found = fewest(True)
        return fewest(False) if found.overlaps and not fits(found) else found

    def schedule(self, streamed: Collection[Streamed], overlap: bool = True) -> Schedule:
        overlap = overlap and self._backend.copies_alongside
        old, runs, starts, away = self._memory, self._runs, self._starts, set(streamed)
        lives = [
            Temporary(life.nbytes, start + life.first, start + life.last)
            for run, start in zip(runs, starts, strict=False)
            for life in self._schedule.lowerings[run].temporaries
        ]
        reach = int(overlap)  # The runs before and after a stay that its copies take.
        visits: list[tuple[Streamed, _Stay, bool, bool]] = []  # And whether it is loaded, and stored.
        # A run's results are downloaded after the loads for the next, so those must not take their place.
        fetched = {value: place + 1 - reach for place, run in enumerate(runs) for value in run.downloads}
        for what, stays in self._stays.items():
            if what in away:
                visits += [(what, stay, *self._copies(what, stay)) for stay in stays]
            elif isinstance(what, Value):
                last = max(stays[-1].last, fetched.get(what, 0))
                visits.append((what, _Stay(stays[0].first, last), False, False))
        for what, stay, loaded, stored in visits:
            first, last = max(stay.first - loaded * reach, 0), min(stay.last + stored * reach, len(runs) - 1)
            size = self._backend.size_of(Value("", what.shape, what.dtype))
            lives.append(Temporary(size, starts[first], starts[last + 1] - 1))
        spots, blocks = pack(lives, self._backend.alignment, self._backend.largest_block)
        remaining = iter(spots)
        scratch = {run: [next(remaining) for _ in self._schedule.lowerings[run].temporaries] for run in runs}
        traffic = [Traffic({}, [], [], [], []) for _ in runs]
        kept = {}
        for (what, stay, loaded, stored), spot in zip(visits, remaining, strict=True):
            if isinstance(what, Value) and what not in away:
                kept[what] = spot
                continue
            for own in traffic[stay.first : stay.last + 1]:
                own.spots[what] = spot
            if loaded:
                (traffic[stay.first - 1].loads if stay.first else traffic[0].before).append(Move(what, spot))
            if stored:
                later = (
                    traffic[stay.last + reach].stores if stay.last + reach < len(runs) else traffic[-1].after
                )
                later.append(Move(what, spot))
        memory = list(self._schedule.memory)
        memory[self._device] = replace(
            old,
            weights={weight: size for weight, size in old.weights.items() if weight not in away},
            stored={value: weight for value, weight in old.stored.items() if weight not in away},
            streamed={value: weight for value, weight in old.stored.items() if weight in away},
            spots=kept,
            scratch=scratch,
            blocks=tuple(blocks),
        )
        return replace(
            self._schedule, memory=memory, traffic=dict(zip(runs, traffic, strict=True)), overlaps=overlap
        )

    def _copies(self, what: Streamed, stay: _Stay) -> tuple[bool, bool]:
        new = stay == self._stays[what][0] and (isinstance(what, Value) or what in self._blank)
        return not new, any(stay.first <= place <= stay.last for place in self._changed.get(what, ()))


def moves(schedule: Schedule) -> list[Move]:
    """All that crosses the link in one call."""
    parts = ((own.before, own.loads, own.stores, own.after) for own in schedule.traffic.values())
    return [move for part in parts for moved in part for move in moved]


def turns(schedule: Schedule) -> list[tuple[list[Move], list[Move]]]:
    """The loads and the stores that go with each run, between those before the first and after the last."""
    if not (traffic := list(schedule.traffic.values())):
        return []
    every = [(traffic[0].before, []), *((own.loads, own.stores) for own in traffic), ([], traffic[-1].after)]
    return [
        ([m for m in loads if m.spot.nbytes], [m for m in stores if m.spot.nbytes]) for loads, stores in every
    ]


class HostLayout(NamedTuple):
    """Places in pinned memory, in two arenas. Only a weight that is not pinned itself uses its own."""

    saved: dict[Value, Spot]
    saved_blocks: list[int]
    staged: dict[tuple[int, Weight], Spot]  # For a turn.
    staged_blocks: list[int]


def host_layout(schedule: Schedule, backend: Backend) -> HostLayout:
    saved: dict[Value, Temporary] = {}
    staged: dict[tuple[int, Weight], Temporary] = {}
    for turn, (loads, stores) in enumerate(turns(schedule)):
        for what, spot in (*loads, *stores):
            if isinstance(what, Value):
                saved[what] = Temporary(int(spot.nbytes), saved[what].first if what in saved else turn, turn)
            else:
                staged[turn, what] = Temporary(int(spot.nbytes), turn, turn + STAGED_TURNS - 1)

    def packed(lives: dict[T, Temporary]) -> tuple[dict[T, Spot], list[int]]:
        spots, blocks = pack(list(lives.values()), backend.alignment, host_block(backend))
        return dict(zip(lives, spots, strict=True)), blocks

    return HostLayout(*packed(saved), *packed(staged))


def host_block(backend: Backend) -> int:
    """The most that is pinned in one piece, unless one tensor is larger. Some drivers fail at 2 GiB."""
    return min(1 << 30, backend.largest_block)


def host_bytes(schedule: Schedule, backend: Backend) -> int:
    """What a call takes of the host's memory: its saved activations, and room for staging."""
    layout = host_layout(schedule, backend)
    return sum(layout.saved_blocks) + sum(layout.staged_blocks)


def link_seconds(schedule: Schedule, rates: Rates) -> float:
    return _seconds(moves(schedule), rates)


def waiting_seconds(schedule: Schedule, backend: Backend, rates: Rates) -> float:
    """The part of `link_seconds` in which the device has nothing to compute."""
    if not schedule.overlaps:
        return link_seconds(schedule, rates)
    known: dict[Block | Op, float] = {}

    def seconds(op: Op) -> float:
        if (key := op.target if type(op.target) is Block else op) not in known:
            known[key] = float(cost.seconds(op, rates))
        return known[key]

    def crossing(own: Traffic) -> float:
        loads, stores = _seconds(own.loads, rates), _seconds(own.stores, rates)
        return max(loads, stores, (loads + stores) / backend.both_ways)

    return sum(
        _seconds([*own.before, *own.after], rates)
        + max(0.0, crossing(own) - sum(map(seconds, run.split.ops)))
        for run, own in schedule.traffic.items()
    )


def call_seconds(schedule: Schedule, machine: Machine, rates: Sequence[Rates]) -> float:
    """With the time in which a device waits for what it streams."""
    streaming = {run.device for run in schedule.traffic}
    waiting = sum(waiting_seconds(schedule, machine.backends[device], rates[device]) for device in streaming)
    return estimate(schedule.runs, machine.ids, rates, schedule.parallel) + waiting


def _seconds(moved: Sequence[Move], rates: Rates) -> float:
    return sum(rates.launch + int(move.spot.nbytes) / rates.streaming for move in moved)
