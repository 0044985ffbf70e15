"""Say on a terminal what a long wait is for.

Put `waiting_for` around work that may be slow. Once it has lasted two seconds, a note appears on standard
error, and it is erased when the work ends. Nothing is written to a pipe or a file. Of several processes that
share a terminal only one speaks: not a worker that was forked or spawned, nor torchrun's other ranks.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from potluck.system.terminal import obeys_escapes

_PATIENCE = 2.0  # seconds
_STDERR = 2  # The descriptor, since the tracer replaces sys.stderr while it works.


def _draw(note: str) -> None:
    """Write the note after the cursor, and leave the cursor in place, so that an unfinished line survives."""
    erase, save, restore, cut, wrap, dim = "\x1b[K", "\x1b7", "\x1b8", "\x1b[?7l", "\x1b[?7h", "\x1b[2m"
    text = f"{erase}{save}{cut}{dim} {note}\x1b[m{wrap}{restore}" if note else erase
    with suppress(OSError):  # The terminal may have been closed.
        os.write(_STDERR, text.encode(errors="replace"))


class _Waits:
    """The waits that are open in all threads of this process, and the note that is shown for them."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.show: Callable[[str], None] = _draw
        self._lock = threading.RLock()
        self._open: dict[object, tuple[float, str]] = {}  # when each is due, and its note; oldest first
        self._shown = ""
        self._timer: threading.Timer | None = None

    def begin(self, key: object, reason: str) -> None:
        note = "".join(filter(str.isprintable, f"{reason[:1].upper()}{reason[1:]}..."))
        with self._lock:
            self._open[key] = (time.monotonic() + _PATIENCE, note)
            self._update()

    def end(self, key: object) -> None:
        if os.getpid() == self.pid:  # In a fork, the lock may belong to a thread that was not copied.
            with self._lock:
                self._open.pop(key, None)
                self._update()

    def show_with(self, show: Callable[[str], None]) -> None:
        with self._lock:
            if self._shown:
                self.show("")
            self.show, self._shown = show, ""
            self._update()

    def _update(self) -> None:
        waits = list(self._open.values())
        left = waits[0][0] - time.monotonic() if waits else 0.0
        note = waits[-1][1] if waits and left <= 0 else ""
        if note != self._shown:
            self._shown = note
            self.show(note)
        # A timer is left to run out, so any number of short waits start one thread in two seconds.
        if left > 0 and self._timer is None:
            self._timer = threading.Timer(left, self._ring)
            self._timer.daemon = True
            self._timer.start()

    def _ring(self) -> None:
        with self._lock:
            self._timer = None
            self._update()


_waits = _Waits()


@contextmanager
def waiting_for(reason: str) -> Iterator[None]:
    """Show `reason`, such as "tracing the model", if the block lasts long. It also decorates a function.

    Blocks nest: the two seconds count from the outermost, and the innermost reason is shown.
    """
    if not _has_terminal():
        yield
        return
    key = object()
    try:
        _waits.begin(key, reason)
        yield
    finally:
        _waits.end(key)


@contextmanager
def waits_shown_by(show: Callable[[str], None]) -> Iterator[None]:
    """Hand the notes to a display that keeps redrawing the terminal. An empty note ends the wait."""
    before = _waits.show
    _waits.show_with(show)
    try:
        yield
    finally:
        _waits.show_with(before)


def _has_terminal() -> bool:
    if not os.isatty(_STDERR) or os.environ.get("TERM") == "dumb" or not obeys_escapes(_STDERR):
        return False
    multiprocessing = sys.modules.get("multiprocessing")
    spawned = multiprocessing is not None and multiprocessing.parent_process() is not None
    if spawned or os.getpid() != _waits.pid or os.environ.get("LOCAL_RANK", "0") != "0":
        return False
    try:
        return os.tcgetpgrp(_STDERR) == os.getpgrp()  # A shell's background job would write over its prompt.
    except (OSError, AttributeError):  # a terminal without job control
        return True
