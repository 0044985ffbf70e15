"""Ctrl-C, or another signal, as a request to stop after the current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Cluster schedulers and containers send SIGTERM ahead of a kill, and a terminal that closes sends SIGHUP.
TERMINATIONS = (signal.SIGTERM, signal.SIGHUP)


class Signalled(threading.Event):
    number = 0  # of the signal that set it


@contextmanager
def deferred_interrupt(*numbers: signal.Signals) -> Iterator[Signalled]:
    """An event that any of these signals sets. The second of a kind has its usual effect.

    A handler that the caller installed stays in charge, and off the main thread there is none to install.
    """
    received = Signalled()
    usual = {n: signal.default_int_handler if n == signal.SIGINT else signal.SIG_DFL for n in numbers}
    on_main = threading.current_thread() is threading.main_thread()
    usual = {n: handler for n, handler in usual.items() if on_main and signal.getsignal(n) is handler}

    def handle(number: int, frame: object) -> None:
        if number != signal.SIGHUP:  # One hangup often comes twice: from the shell, and from the kernel.
            signal.signal(number, usual[signal.Signals(number)])
        received.number = number
        received.set()

    for number in usual:
        signal.signal(number, handle)
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
