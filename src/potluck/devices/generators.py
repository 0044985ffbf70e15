"""Read the state of torch's random generators safely beside other threads.

torch holds a generator's mutex while it makes the state's tensor, which on Python 3.11 can set off the
garbage collector. Freeing a tensor there gives up the GIL, and a thread that then seeds or reads the
generator waits for the mutex with the GIL in hand. So the collector is off while a state is read.
"""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator, Sequence

import torch

_reading = threading.RLock()  # Or one reader would turn the collector on again under another.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_reading.acquire, after_in_parent=_reading.release, after_in_child=_reading.release
    )


def rng_state() -> torch.Tensor:
    with _without_collector():
        return torch.get_rng_state()


@contextlib.contextmanager
def fork_rng(cards: Sequence[int] = (), enabled: bool = True) -> Iterator[None]:
    """On exit, put back the state of the CPU's generator, and of these CUDA devices'."""
    with contextlib.ExitStack() as stack:
        with _without_collector():
            stack.enter_context(torch.random.fork_rng(cards, enabled, device_type="cuda"))
        yield


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    with _reading:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()
