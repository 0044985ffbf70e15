"""Locking, flushing, renaming and mapping files."""

import mmap
import os
import sys
import time
from pathlib import Path

LOCK_FILE = ".lock"

if sys.platform == "win32":
    import msvcrt

    def open_folder_lock(folder: Path) -> int:
        """A descriptor to `lock`. Windows locks no folder, so a file in it stands for it."""
        return os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT)

    def lock(descriptor: int) -> None:
        """Raises BlockingIOError if another holds the lock."""
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError from error

    def unlock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

    def sync(path: Path) -> None:
        """Windows flushes only a file that is open for writing, and no folder."""
        if not path.is_dir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())

    def rename(source: Path, target: Path) -> None:
        """What is open cannot be renamed or replaced, and virus scanners open each new file for a moment."""
        for pause in (0.01, 0.03, 0.1, 0.3, 1, 2):
            try:
                return os.replace(source, target)
            except PermissionError:
                time.sleep(pause)
        try:
            os.replace(source, target)
        except PermissionError as error:
            error.strerror = "Windows cannot move or replace what is in use or read-only. Close what uses it"
            raise

    def map_privately(descriptor: int) -> mmap.mmap:
        """The whole file. All mappings share its pages, and a write changes only its own mapping."""
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)

else:
    import fcntl

    # Or else Linux maps no file larger than its memory.
    _NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000) if sys.platform == "linux" else 0

    def open_folder_lock(folder: Path) -> int:
        return os.open(folder, os.O_RDONLY)

    def lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)

    def sync(path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def rename(source: Path, target: Path) -> None:
        source.replace(target)

    def map_privately(descriptor: int) -> mmap.mmap:
        return mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
