"""One set of worker processes, from their start to their end or their first fault."""

import builtins
import json
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from potluck.compiler.trace.export import CaptureError
from potluck.errors import Error
from potluck.storage.encoding import from_bytes
from potluck.training.observer import Observer
from potluck.training.parallel.data_parallel import RunEnding
from potluck.training.parallel.worker import HEARTBEAT_SECONDS, Failure
from potluck.training.records import DeviceSummary
from potluck.waiting import waiting_for

_START_SECONDS = 120.0  # the least time allowed for imports and for opening a device
_CAUSE_SECONDS = 5.0  # how long a broken link waits for the fault that broke it to show


@contextmanager
def started(
    size: int, pickles: Sequence[int], imports: Sequence[str], scratch: Path
) -> Iterator[list[Connection]]:
    """A channel to each of `size` new workers. On exit they, and all that they started, are gone."""
    with ExitStack() as stack:
        pairs = [socket.socketpair() for _ in range(size + 1)]
        for pair in pairs:
            for end in pair:
                end.setblocking(True)  # whatever default timeout the caller has set
        *channels, lifeline = (stack.enter_context(Connection(ours.detach())) for ours, _ in pairs)
        *theirs, their_lifeline = (end.fileno() for _, end in pairs)
        orders = {
            "path": [entry or os.getcwd() for entry in map(os.fspath, sys.path)],
            "imports": imports,
            "channels": theirs,
            "lifeline": their_lifeline,
            "caller": os.getpid(),
            "scratch": str(scratch),
        }
        try:
            server = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("forkserver.py")), json.dumps(orders)],
                pass_fds=[*theirs, their_lifeline, *pickles],
                env=_environment(),
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C reaches only the caller
            )
        finally:
            for _, end in pairs:
                end.close()
        try:
            yield channels
        finally:
            try:
                with suppress(OSError):
                    lifeline.send_bytes(b"farewell")
                    lifeline.poll(10)  # It closes when the server has reaped the workers and ended.
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(server.pid, signal.SIGKILL)
                server.wait()


def _environment() -> dict[str, str]:
    return {
        "PYTHONUNBUFFERED": "1",
        **os.environ,
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_RAS_ENABLE": "0",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking for CUDA in any other way would break it in forks.
    }


@dataclass
class _Vitals:
    """Times are seconds of the caller's watching, so a slow callback or a suspended caller adds none."""

    silent: float = 0.0
    stuck: float = 0.0
    ticks: int = -1
    excused: bool = False
    summary: DeviceSummary | None = None  # None until the worker is ready to train


class Monitor:
    """Relays the workers' messages to the caller, and notices those that die or freeze."""

    def __init__(
        self,
        channels: list[Connection],
        devices: Sequence[str],
        observer: Observer,
        warn: Callable[[str, type[Warning]], None],
        timeout: float,
    ) -> None:
        self._channels, self._devices, self._observer = channels, devices, observer
        self._warn, self._timeout = warn, timeout
        self._vitals = [_Vitals() for _ in channels]
        for channel in channels:
            _limit_reads(channel, max(timeout, 10.0))
        self._starting = ExitStack()  # open until the workers have something to show
        self._broken: tuple[float, Error] | None = None
        self.outcome: RunEnding | None = None
        self.weights: dict[str, Any] = {}
        self.lost: dict[int, str] = {}  # ranks, and what became of each

    @property
    def summaries(self) -> Sequence[DeviceSummary | None]:
        return self.outcome.devices if self.outcome else [vitals.summary for vitals in self._vitals]

    def tell(self, rank: int, message: Any) -> None:
        with suppress(OSError):  # The next read finds the worker gone.
            self._channels[rank].send(message)

    def watch(self) -> None:
        """Return with an `outcome`, or with workers `lost`. A worker's exception is raised here."""
        with self._starting:
            self._starting.enter_context(waiting_for("starting the workers and their first step"))
            self._watch()

    def _watch(self) -> None:
        stopping = False
        while self.outcome is None and not self.lost:
            if not stopping and self._observer.stop_requested():
                stopping = True
                self._tell_all(("stop", True))
            began = time.monotonic()
            ready = wait(self._channels, HEARTBEAT_SECONDS)
            self._age(min(time.monotonic() - began, 1.0))
            for rank, channel in enumerate(self._channels):
                if channel in ready:
                    self._read(rank)
            if self._broken and not self.lost and time.monotonic() > self._broken[0]:
                raise self._broken[1]

    def _tell_all(self, message: Any) -> None:
        for rank in range(len(self._channels)):
            self.tell(rank, message)

    def _age(self, seconds: float) -> None:
        # While all compute, none is held up, and a step may take as long as it needs.
        awaited = any(vitals.excused for vitals in self._vitals)
        for rank, vitals in enumerate(self._vitals):
            vitals.silent += seconds
            vitals.stuck = vitals.stuck + seconds if awaited and not vitals.excused else 0.0
            limit = self._timeout if vitals.summary else max(self._timeout, _START_SECONDS)
            if max(vitals.silent, vitals.stuck) > max(limit, 5 * HEARTBEAT_SECONDS):
                self.lost[rank] = f"was frozen for {limit:g} s (worker_timeout)"

    def _read(self, rank: int) -> None:
        vitals = self._vitals[rank]
        try:
            kind, body = self._channels[rank].recv()
        except (EOFError, OSError):
            self.lost[rank] = "was killed, or crashed"
            return
        vitals.silent = 0.0
        if kind not in ("beat", "warning"):
            self._starting.close()
        match kind:
            case "beat":
                if body[0] != vitals.ticks or (vitals.summary is None) != (body[2] is None):
                    vitals.stuck = 0.0
                vitals.ticks, vitals.excused, vitals.summary = body
            case "records":
                for record in body:
                    self._observer.report(record)
            case "step":
                self._tell_all(("word", self._observer.report(body)))
            case "warning":
                self._warn(body[0], getattr(builtins, body[1]))
            case "tensor":
                self.weights[body[0]] = from_bytes(body[1])
            case "extra":
                self.weights[body[0]] = pickle.loads(body[1])
            case "outcome":
                self.outcome = self.outcome or body
            case "failure" if body.secondhand:
                self._broken = self._broken or (time.monotonic() + _CAUSE_SECONDS, self._error(rank, body))
            case "failure":
                raise self._error(rank, body)

    def _error(self, rank: int, failure: Failure) -> Error:
        """A potluck.Error that is also of the original's built-in kind, as on one device."""
        worker = f"Worker {rank} on {self._devices[rank]}"
        kind = getattr(builtins, failure.kind)
        simple = issubclass(kind, Exception) and not issubclass(kind, UnicodeError | BaseExceptionGroup)
        ours = CaptureError if failure.uncapturable else Error
        bases = (ours, kind) if simple and kind is not Exception else (ours,)
        error_class = type("WorkerError", bases, {"__str__": Exception.__str__, "__module__": "potluck"})
        if not failure.ours:
            return error_class(f"{worker} failed with {failure.message}\n\n{failure.trace}")
        error = error_class(failure.message)
        error.add_note(f"{worker}:\n{failure.trace}")
        return error


def _limit_reads(channel: Connection, seconds: float) -> None:
    """Make a worker that freezes in the middle of a message an OSError, not a hang."""
    with socket.socket(fileno=os.dup(channel.fileno())) as end:
        end.setblocking(True)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(min(seconds, 1e6)), 0))
