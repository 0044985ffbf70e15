"""The caller's end of a set of workers: it relays their messages, and notices those that die or freeze."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from potluck.distributed.process_group import LinkError, ProcessGroup
from potluck.distributed.worker import HEARTBEAT_SECONDS, Channel, Failure
from potluck.errors import DeviceLost, Error, error_class
from potluck.system.processes import limit_reads
from potluck.waiting import waiting_for

_START_SECONDS = 120.0  # the least time allowed for imports and for opening a device
_CAUSE_SECONDS = 5.0  # how long a failed collective is held back, in case the fault that caused it shows


@dataclass
class _Vitals:
    """Times are seconds of the caller's watching, so a slow callback or a suspended caller adds none."""

    silent: float = 0.0  # since any message, even a heartbeat
    stuck: float = 0.0  # since it made progress, while another worker waits
    ticks: int = -1  # this, `excused` and `busy` are its process group's, as last heard
    excused: bool = False
    busy: bool = False
    status: Any = None  # None until the worker is ready


class Monitor:
    """`handlers` take the workers' messages by kind. The one for "warning" takes a text and a category."""

    def __init__(
        self,
        connections: list[Connection],
        devices: Sequence[str],
        handlers: Mapping[str, Callable[[Any], Any]],
        timeout: float,
    ) -> None:
        self._connections, self._devices, self._handlers = connections, devices, handlers
        self._timeout = timeout
        self._vitals = [_Vitals() for _ in connections]
        for connection in connections:  # A worker that freezes in the middle of a message must not hang this.
            limit_reads(connection.fileno(), max(timeout, 10.0))
        self._stalled = 0.0  # seconds for which all have waited, and none has made progress
        self._starting = ExitStack()  # open until the workers have something to show
        self._broken: tuple[float, Error] | None = None  # a failed collective, and when to raise it
        self.result: Any = None  # what rank 0 returned
        self.lost: dict[int, str] = {}  # ranks, and what became of each
        self.lost_devices: dict[int, str] = {}  # those of them whose device was lost, and which it was

    @property
    def statuses(self) -> list[Any]:
        """What each worker's last heartbeat carried."""
        return [vitals.status for vitals in self._vitals]

    def run(self, main: Callable[[ProcessGroup, Channel], Any], stop_requested: Callable[[], bool]) -> None:
        """Have each worker call `main`, which must pickle, and on rank 0 return something other than None.

        This returns with a `result`, or with workers `lost`. A worker's exception is raised here.
        """
        self._tell_all(main)
        stopping = False
        with self._starting:
            self._starting.enter_context(waiting_for("starting the workers and their first step"))
            while self.result is None and not self.lost:
                if not stopping and (stopping := stop_requested()):
                    self._tell_all(("stop", None))
                began = time.monotonic()
                try:
                    ready = wait(self._connections, HEARTBEAT_SECONDS)
                except InterruptedError:  # On Windows, a Ctrl-C that is deferred still ends the wait.
                    continue
                self._age(min(time.monotonic() - began, 1.0))
                for rank, connection in enumerate(self._connections):
                    if connection in ready:
                        self._read(rank)
                if self._broken and not self.lost and time.monotonic() > self._broken[0]:
                    raise self._broken[1]

    def _tell_all(self, message: Any) -> None:
        for connection in self._connections:
            with suppress(OSError):  # The next read finds the worker gone.
                connection.send(message)

    def _age(self, seconds: float) -> None:
        # A worker can be stuck only while another waits. While all compute, a step may take any time.
        awaited = any(vitals.excused for vitals in self._vitals)
        for rank, vitals in enumerate(self._vitals):
            vitals.silent += seconds
            vitals.stuck = vitals.stuck + seconds if awaited and not vitals.excused else 0.0
            limit = self._timeout if vitals.status else max(self._timeout, _START_SECONDS)
            if max(vitals.silent, vitals.stuck) > max(limit, 5 * HEARTBEAT_SECONDS):
                self.lost[rank] = f"was frozen for {limit:g} s (worker_timeout)"
        # A worker that has gone silent may only seem to wait, since its last heartbeat said so.
        waiting = all(vitals.excused and not vitals.busy for vitals in self._vitals)
        self._stalled = self._stalled + seconds if waiting else 0.0
        limit = self._timeout if all(self.statuses) else max(self._timeout, _START_SECONDS)
        heard = self._stalled - max(vitals.silent for vitals in self._vitals)
        if heard > max(limit, 5 * HEARTBEAT_SECONDS) and not self.lost:
            raise Error(
                f"All workers have waited for each other for {limit:g} s (worker_timeout), so a connection "
                "or a device hangs. Run again, with fewer devices if it recurs; a checkpoint_dir resumes."
            )

    def _read(self, rank: int) -> None:
        try:
            messages = self._connections[rank].recv()
        except (EOFError, OSError):
            self.lost[rank] = "was killed, or crashed"
            return
        self._vitals[rank].silent = 0.0
        for kind, body in messages:
            if kind != "beat":
                self._stalled = 0.0
            if kind not in ("beat", "warning") and self._vitals[rank].status:
                self._starting.close()
            self._handle(rank, kind, body)

    def _handle(self, rank: int, kind: str, body: Any) -> None:
        vitals = self._vitals[rank]
        match kind:
            case "beat":
                ticks, _, _, status = body
                if ticks != vitals.ticks or (vitals.status is None) != (status is None):
                    vitals.stuck = self._stalled = 0.0
                vitals.ticks, vitals.excused, vitals.busy, vitals.status = body
            case "ask":
                self._tell_all(("answer", self._handlers[body[0]](body[1])))
            case "result":
                self.result = body
            case "failure" if body.ours is DeviceLost:
                self.lose(rank, body)
            case "failure" if body.ours is LinkError:
                self._broken = self._broken or (time.monotonic() + _CAUSE_SECONDS, self.error(rank, body))
            case "failure":
                raise self.error(rank, body)
            case _:
                self._handlers[kind](body)

    def lose(self, rank: int, failure: Failure) -> None:
        """Count a worker as lost, since its device is."""
        error = DeviceLost(failure.message)
        self.lost[rank], self.lost_devices[rank] = f"lost a device ({error.cause})", error.device

    def error(self, rank: int, failure: Failure) -> Error:
        """A potluck.Error that is also of the original's built-in class, as on one device."""
        worker = f"Worker {rank} on {self._devices[rank]}"
        kind = error_class(failure.builtin, failure.ours or Error)
        if not failure.ours:
            return kind(f"{worker} failed with {failure.message}\n\n{failure.trace}")
        error = kind(failure.message)
        vars(error).update(failure.details)
        error.add_note(f"{worker}:\n{failure.trace}")
        return error
