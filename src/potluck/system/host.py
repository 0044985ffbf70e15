"""The host's memory, in bytes."""

import contextlib
import mmap
import sys

import numpy as np
import psutil

_ALIGNMENT = 1 << 16  # No driver asks more of memory that it pins.


class Pages:
    """Whole pages that nothing else shares, as a driver wants them. Any view of `bytes` keeps them."""

    def __init__(self, nbytes: int) -> None:
        nbytes += -nbytes % _ALIGNMENT
        if sys.platform == "win32":
            self._map = mmap.mmap(-1, nbytes + _ALIGNMENT)
        else:
            self._map = mmap.mmap(-1, nbytes + _ALIGNMENT, flags=mmap.MAP_PRIVATE)
        self._advise("MADV_HUGEPAGE")
        whole = np.frombuffer(self._map, np.uint8)
        self.bytes = whole[-whole.ctypes.data % _ALIGNMENT :][:nbytes]

    def set_inherited(self, inherited: bool) -> None:
        """Whether a forked process has them too. Only Linux lets that be chosen."""
        self._advise("MADV_DOFORK" if inherited else "MADV_DONTFORK")

    def _advise(self, advice: str) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self._map.madvise(getattr(mmap, advice))


def total_memory() -> int:
    return psutil.virtual_memory().total


def available_memory() -> int:
    return psutil.virtual_memory().available


def held_memory() -> int:
    """What this process holds that is not counted as available. Linux does count the pages of files."""
    held = psutil.Process().memory_info()
    return held.rss - getattr(held, "shared", 0)
