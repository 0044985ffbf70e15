"""The host's memory, in bytes."""

import contextlib
import mmap
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import psutil

_ALIGNMENT = 1 << 16  # No driver asks more of memory that it pins.
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# In versions 2 and 1: the files of the limit and of the use, and the counts of cached pages, which can go.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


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
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    """Under each limit of a container, a batch job or a service. Linux ends a process that passes one."""
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in _CGROUP_FILES:
                continue
            limit, used, cached = _CGROUP_FILES[controllers]
            own = PurePosixPath(path.lstrip("/"))
            for folder in (_CGROUPS / controllers / each for each in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError, KeyError):  # The limit may be "max".
                    room = int((folder / limit).read_text()) - int((folder / used).read_text())
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield max(room + sum(int(counts[name]) for name in cached), 0)


def held_memory() -> int:
    """What this process holds that is not counted as available. Linux does count the pages of files."""
    held = psutil.Process().memory_info()
    return held.rss - getattr(held, "shared", 0)
