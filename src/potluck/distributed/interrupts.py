"""Ctrl-C, or another signal, as a request to stop after the current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupt(number: signal.Signals = signal.SIGINT) -> Iterator[threading.Event]:
    """An event that the first such signal sets. The second has its usual effect.

    A handler that the caller installed stays in charge, and off the main thread there is none to install.
    """
    received = threading.Event()
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(number) is not usual:
        yield received
        return

    def handle(number: int, frame: object) -> None:
        signal.signal(number, usual)
        received.set()

    signal.signal(number, handle)
    try:
        yield received
    finally:
        signal.signal(number, usual)


def interruption(result: object) -> KeyboardInterrupt:
    """What a run raises after a deferred Ctrl-C. Its `result` attribute holds the result so far."""
    interrupt = KeyboardInterrupt()
    interrupt.result = result  # type: ignore[attr-defined]
    return interrupt
