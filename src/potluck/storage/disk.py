"""Keeping other runs out of a folder, and making writes to it last."""

import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from potluck.errors import Error


@contextmanager
def locked(descriptor: int, busy: str) -> Iterator[None]:
    """Lock an open file or folder, and close it afterwards. If another run holds it, `busy` is the error."""
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(busy) from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        with suppress(OSError):  # Closing alone leaves it locked by any process forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the path's place at once: a reader sees the old or the new."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
