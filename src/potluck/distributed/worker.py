"""A worker process: it runs the function that its caller sends, and keeps the caller informed.

Its channel carries lists of `(kind, body)` messages. `monitor.py` is the other end.
"""

import os
import queue
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from potluck.devices.faults import lost_device
from potluck.distributed.process_group import ProcessGroup
from potluck.errors import Error, builtin_base
from potluck.system import processes

HEARTBEAT_SECONDS = 0.1
_PATIENCE_SECONDS = 5.0  # how long a worker that has failed waits for the others, to save the run with them


@dataclass(frozen=True)
class Failure:
    """An exception in a form that can always be pickled."""

    builtin: type[BaseException]  # its nearest built-in class
    ours: type[Error] | None  # its nearest class of potluck's
    message: str
    trace: str
    details: dict[str, Any] = field(default_factory=dict)  # the attributes that `ours.details` names


class Channel:
    """The worker's end of its connection to the caller. A thread listens on it, and sends heartbeats."""

    def __init__(self, connection: Connection, group: ProcessGroup) -> None:
        self._connection, self._group = connection, group
        self._sending = threading.RLock()
        self._posted: list[tuple[str, Any]] = []
        self._answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._status: Callable[[], Any] = lambda: None
        self.stop_requested = False
        threading.Thread(target=self._listen, daemon=True).start()

    def ready(self, status: Callable[[], Any]) -> None:
        """End the time that is allowed for starting. From now on each heartbeat carries `status()`."""
        self._status = status
        self._beat()

    def post(self, kind: str, body: Any) -> None:
        """Send this with the next message or heartbeat, which wakes the caller less often."""
        self._posted.append((kind, body))

    def send(self, kind: str, body: Any) -> None:
        with self._sending:
            count = len(self._posted)  # Another thread may post meanwhile.
            self._connection.send([*self._posted[:count], (kind, body)])
            del self._posted[:count]

    def ask(self, kind: str, body: Any) -> bool:
        """All workers call this together. Rank 0's message goes, and all get the handler's answer."""
        with self._group.excuse(busy=False):
            if self._group.rank == 0:
                self.send("ask", (kind, body))
            return self._answers.get()

    def _beat(self) -> None:
        with self._sending:  # The state is read under the lock, so that an older never follows a newer.
            self.send("beat", (self._group.ticks, self._group.excused, self._group.busy, self._status()))

    def _listen(self) -> None:
        due, sound_at = 0.0, time.monotonic()
        with suppress(OSError, EOFError):
            while True:
                if time.monotonic() >= due:
                    self._beat()
                    due = time.monotonic() + HEARTBEAT_SECONDS
                if (error := self._group.failure) is None:
                    sound_at = time.monotonic()
                elif time.monotonic() > sound_at + _PATIENCE_SECONDS:
                    self.send("failure", failure_of(error))
                if self._connection.poll(HEARTBEAT_SECONDS):
                    kind, body = self._connection.recv()
                    if kind == "answer":
                        self._answers.put(body)
                    else:
                        self.stop_requested = True
        os.kill(os.getpid(), processes.KILL)  # The caller is gone.


def serve(rank: int, size: int, handle: int) -> None:
    """Run `main(group, channel)` as the caller sends it, and send back rank 0's result or any failure.

    It never returns: the worker waits to be killed, so that its end is not mistaken for a fault.
    """
    connection = processes.pipe_end(handle)
    processes.keep_from_children(handle)
    # If user code forked and the child kept the connection open, the caller would miss this worker's death.
    processes.after_fork(connection.close)
    main = connection.recv()
    group = ProcessGroup(rank, size)
    channel = Channel(connection, group)
    warnings.showwarning = lambda message, category, *_, **__: channel.send(
        "warning", (str(message), builtin_base(category))
    )
    try:
        result = main(group, channel)
        _flush()
        group.excused = True
        if rank == 0:
            channel.send("result", result)
    except BaseException as error:
        _flush()
        channel.send("failure", failure_of(error))
    group.excused = True
    threading.Event().wait()


def failure_of(error: BaseException) -> Failure:
    trace, error = "".join(traceback.format_exception(error)), lost_device(error) or error
    kind = type(error)
    if not isinstance(error, Error):
        return Failure(builtin_base(kind), None, f"{kind.__name__}: {error}", trace)
    ours = next((base for base in kind.__mro__ if base.__module__.startswith("potluck.")), Error)
    details = {name: getattr(error, name) for name in getattr(ours, "details", ())}
    return Failure(builtin_base(kind), ours, str(error), trace, details)


def _flush() -> None:
    """What a worker has printed would be lost when it is killed."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
