"""Run a split while the tensors of its neighbours come from the host and go to it.

The host queues some turns ahead of the device, and then waits for the oldest: it lands that turn.
"""

import time
from collections.abc import Callable

from torch import Tensor

from potluck.backends.allocate import Spot
from potluck.backends.interface import Copy, InTurn, Region, Replay
from potluck.compiler.planning.schedule import Move, Schedule
from potluck.compiler.planning.split import Run
from potluck.compiler.planning.streaming import STAGED_TURNS, host_layout, turns
from potluck.ir.graph import Weight
from potluck.ir.ops import Value
from potluck.runtime.device_memory import DeviceMemory
from potluck.runtime.host_memory import Flight, view

_IDLE = InTurn(())
_AHEAD = 8  # Turns, where nothing is staged. The device has that much to do while the host is busy.
_BUSY = 0.25  # Staging holds the device up at times, if it takes this part of the time spent waiting for it.
_TRIALS = 2  # The first calls, which show that. Later ones are spared the delay of making pinned copies.


class Crossing:
    """One schedule's traffic. `find` gives a weight's tensor on the host, which a store overwrites."""

    def __init__(self, schedule: Schedule, memory: DeviceMemory, find: Callable[[Weight], Tensor]) -> None:
        self._memory, self._host, self._find = memory, memory.host, find
        self._turns, self._layout = turns(schedule), host_layout(schedule, memory.backend)
        self._places = {run: turn for turn, run in enumerate(schedule.traffic, 1)}
        self._frozen: dict[Weight, None] = {}  # Those that this call has staged.
        self._staging = self._waiting = 0.0  # Its seconds.
        self._calls, self._overlaps = 0, schedule.overlaps
        last: dict[Weight, int] = {}
        for run, turn in self._places.items():
            stored = schedule.memory[run.device].stored
            last |= {stored[v]: turn + 1 for op in run.split.ops for v in op.written if v in stored}
        for turn, (loads, stores) in enumerate(self._turns):
            last |= {what: turn for what, _ in (*loads, *stores) if isinstance(what, Weight)}
        self._finished: list[list[Weight]] = [[] for _ in self._turns]  # Once each turn has landed.
        for weight, turn in last.items():
            self._finished[turn].append(weight)

    def run(self, run: Run, replay: Replay) -> None:
        if (turn := self._places[run]) == 1:
            self._host.settle()
            self._frozen, self._staging, self._waiting = {}, 0.0, 0.0
            self._take(0, _IDLE)
        self._take(turn, replay)
        if turn == len(self._places):
            self._take(turn + 1, _IDLE)
            self._land(turn + 1)
            self._calls += 1
            if self._frozen and self._calls <= _TRIALS and self._staging > _BUSY * self._waiting:
                self._host.keep_frozen(self._frozen, self._find)

    def _take(self, turn: int, replay: Replay) -> None:
        loads, stores = self._turns[turn]
        host = self._host
        weights = [what for what, _ in (*loads, *stores) if isinstance(what, Weight)]
        tensors = {weight: host.tensor_of(weight, self._find) for weight in weights}
        pinned = {weight: host.region_of(tensor) for weight, tensor in tensors.items()}
        # A staged store must also be in its tensor before that is loaded again.
        self._land(turn - (_AHEAD if all(pinned.values()) else STAGED_TURNS))

        def on_host(what: Weight | Value) -> Region:
            if isinstance(what, Value):
                return host.region("saved", self._layout.saved_blocks, self._layout.saved[what])
            spot = self._layout.staged[turn, what]
            return pinned[what] or host.region("staged", self._layout.staged_blocks, spot)

        def load(move: Move) -> Copy:
            source = on_host(what := move.what)
            if isinstance(what, Weight) and not pinned[what]:
                began = time.perf_counter()
                view(source, tensors[what]).copy_(tensors[what])
                self._staging += time.perf_counter() - began
                if not what.is_cache:
                    self._frozen[what] = None
            return Copy(source, self._on_device(move.spot))

        out = [Copy(self._on_device(spot), on_host(what)) for what, spot in stores]
        staged = [(tensors[w], on_host(w)) for w, _ in stores if isinstance(w, Weight) and not pinned[w]]
        # Until the copies have a flight of their own, this tells `settle` that some may be under way.
        host.flights.append(Flight(turn, lambda: None, ()))
        alongside = self._memory.backend.alongside
        if not self._overlaps:  # Then the run, the stores and the loads may share memory.
            replay()
            alongside(_IDLE, (), out)
            replay, out = _IDLE, []
        host.flights[-1] = Flight(turn, alongside(replay, map(load, loads), out), staged)

    def _land(self, last: int) -> None:
        flights = self._host.flights
        while flights and flights[0].turn <= last:
            turn, wait, staged = flights[0]
            began = time.perf_counter()
            wait()
            self._waiting += time.perf_counter() - began
            for tensor, region in staged:
                tensor.copy_(view(region, tensor))
            flights.popleft()
            if self._memory.on_finished and self._finished[turn]:
                self._memory.on_finished(self._finished[turn])

    def _on_device(self, spot: Spot) -> Region:
        return Region(self._memory.arena[spot.block], spot.offset, int(spot.nbytes))


class Streaming(Replay):
    """One run of a schedule, with its traffic."""

    def __init__(self, replay: Replay, run: Run, crossing: Crossing) -> None:
        self._replay, self._run, self._crossing = replay, run, crossing

    def __call__(self) -> None:
        self._crossing.run(self._run, self._replay)

    def close(self) -> None:
        self._replay.close()
