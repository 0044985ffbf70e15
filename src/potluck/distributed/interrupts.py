"""Ctrl-C, or another signal, as a request to stop after the current step."""

import signal
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from potluck.system.processes import TERMINATIONS as TERMINATIONS
from potluck.system.processes import after_fork

_REPLACED: dict[signal.Signals, Any] = {}  # the usual handlers of the signals that are being deferred


class Signalled(threading.Event):
    """The event of some deferred signals."""

    def __init__(self, deferred: Collection[int]) -> None:
        super().__init__()
        self._deferred = deferred
        self.number = 0  # of the signal that set it

    def receive(self, number: int) -> None:
        """Also for a signal that reached a worker. One that is not deferred here changes nothing."""
        if number in self._deferred:
            self.number = number
            self.set()


@contextmanager
def deferred_interrupt(*numbers: signal.Signals) -> Iterator[Signalled]:
    """An event that any of these signals sets. A second Ctrl-C has its usual effect.

    A handler that the caller installed stays in charge, and off the main thread there is none to install.
    """
    usual = {n: signal.default_int_handler if n == signal.SIGINT else signal.SIG_DFL for n in numbers}
    on_main = threading.current_thread() is threading.main_thread()
    usual = {n: handler for n, handler in usual.items() if on_main and signal.getsignal(n) is handler}
    received = Signalled(usual)

    def handle(number: int, frame: object) -> None:
        # The others often come twice: to all of a job's processes, and passed on by a shell or a launcher.
        if number == signal.SIGINT:
            signal.signal(number, usual[signal.SIGINT])
        received.receive(number)

    for number in usual:
        signal.signal(number, handle)
    _REPLACED.update(usual)
    try:
        yield received
    finally:
        _restore(usual)


def _restore(numbers: Iterable[signal.Signals]) -> None:
    for number in list(numbers):
        if number in _REPLACED:
            signal.signal(number, _REPLACED.pop(number))


# A process that a data set forks must still end when its pool terminates it.
after_fork(lambda: _restore(_REPLACED))
