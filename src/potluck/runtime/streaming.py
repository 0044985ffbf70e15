"""Run a split while the tensors of its neighbours come from the host and go to it."""

from collections.abc import Callable, Sequence

from torch import Tensor

from potluck.backends.allocate import Spot
from potluck.backends.interface import Backend, InTurn, Region, Replay
from potluck.compiler.planning.schedule import Move, Schedule, Streamed
from potluck.compiler.planning.split import Run
from potluck.ir.graph import Weight
from potluck.ir.ops import Value


class HostTensors:
    """Where one schedule's streamed tensors are while the device does not have them.

    `find` gives a weight's tensor, of which stores overwrite those of trained weights and gradients. A
    saved activation is kept here until its last load.
    """

    def __init__(self, schedule: Schedule, find: Callable[[Weight], Tensor]) -> None:
        self._find = find
        self._arriving: dict[Streamed, Callable[[], Tensor]] = {}
        self._saved: dict[Value, Tensor] = {}
        self._last = {move.what: move for own in schedule.traffic.values() for move in own.loads}

    def read(self, move: Move) -> Tensor:
        if (what := move.what) in self._arriving:
            self.land()
        if isinstance(what, Value):
            return self._saved.pop(what) if self._last[what] is move else self._saved[what]
        return self._find(what).detach().cpu()

    def expect(self, what: Streamed, arrive: Callable[[], Tensor]) -> None:
        self._arriving[what] = arrive

    def land(self) -> None:
        """Wait for the stores that are under way."""
        while self._arriving:
            what, arrive = self._arriving.popitem()
            if isinstance(what, Value):
                self._saved[what] = arrive()
            else:
                self._find(what).data.copy_(arrive())

    def forget(self) -> None:
        """What a call that failed has left."""
        self._arriving.clear()
        self._saved.clear()


class Streaming(Replay):
    """One run of a schedule, with its traffic. `region` finds a spot in the device's arena."""

    def __init__(
        self,
        replay: Replay,
        backend: Backend,
        schedule: Schedule,
        run: Run,
        host: HostTensors,
        region: Callable[[Spot], Region],
    ) -> None:
        self._replay, self._backend, self._host, self._region = replay, backend, host, region
        self._traffic, runs = schedule.traffic[run], list(schedule.traffic)
        self._is_first, self._is_last = run is runs[0], run is runs[-1]

    def __call__(self) -> None:
        traffic, idle = self._traffic, InTurn(())
        if self._is_first:
            self._host.forget()
            self._alongside(idle, traffic.before, ())
        self._alongside(self._replay, traffic.loads, traffic.stores)
        if self._is_last:
            self._alongside(idle, (), traffic.after)
            self._host.land()

    def _alongside(self, replay: Replay, loads: Sequence[Move], stores: Sequence[Move]) -> None:
        if not (loads or stores):
            return replay()
        arrivals = self._backend.alongside(
            replay,
            ((self._region(move.spot), self._host.read(move)) for move in loads),
            [(self._region(spot), Value("", what.shape, what.dtype)) for what, spot in stores],
        )
        self._host.land()  # Those of an earlier run, so the device has work meanwhile.
        for move, arrive in zip(stores, arrivals, strict=True):
            self._host.expect(move.what, arrive)

    def close(self) -> None:
        self._host.forget()
        self._replay.close()
