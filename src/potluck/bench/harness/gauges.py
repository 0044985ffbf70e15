"""The memory that a process takes, on the host or on a device."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import psutil
import torch

from potluck.backends.registry import open_backend
from potluck.devices.vulkan import adapters

_POLL = 0.01  # Seconds.


def anonymous(process: psutil.Process) -> int:
    """Only Linux tells mapped files apart. Elsewhere they count too."""
    try:
        memory = process.memory_info()
    except psutil.NoSuchProcess:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


@contextmanager
def in_use(device: str) -> Iterator[Callable[[], int]]:
    """A function for the bytes that this process has taken of a device's memory since it was opened."""
    if device.startswith("cuda"):
        torch.cuda.init()
        yield lambda: torch.cuda.max_memory_reserved(device)
    elif device == "cpu":
        before = anonymous(process := psutil.Process())
        yield lambda: anonymous(process) - before
    else:
        adapter = adapters.adapter(int(device.partition(":")[2]))
        with closing(open_backend(device)):
            before = adapters.usage(adapter)
            yield lambda: adapters.usage(adapter) - before


@contextmanager
def highest(gauge: Callable[[], int]) -> Iterator[list[int]]:
    """A list whose one item is the gauge's highest reading in the block."""
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(_POLL):
            peak[0] = max(peak[0], gauge())

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()
