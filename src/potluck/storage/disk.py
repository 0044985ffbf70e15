"""Keeping other runs out of a folder, and writing files and folders that appear whole or not at all."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from potluck.errors import Error
from potluck.system.files import lock, rename, sync, unlock


@contextmanager
def locked(descriptor: int, busy: str) -> Iterator[None]:
    """Lock an open file or folder, and close it afterwards. If another run holds it, `busy` is the error."""
    try:
        try:
            lock(descriptor)
        except BlockingIOError:
            raise Error(busy) from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        with suppress(OSError):  # Closing alone leaves it locked by any process forked meanwhile.
            unlock(descriptor)
        os.close(descriptor)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """A draft file to write, which then takes the path's place. Several processes may do this at once."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        commit({draft: path}, durable=durable)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def draft_folder(draft: Path) -> Iterator[Path]:
    """An empty folder, for the caller to fill and `commit`. What is left of it afterwards is removed.

    So is what a killed process left under this name, which one process at a time may therefore use.
    """
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary one. Windows cannot delete a file that is still open, which must not fail finished work."""
    with tempfile.TemporaryDirectory(prefix="potluck-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def commit(drafts: Mapping[Path, Path], *, durable: bool = True) -> None:
    """Rename each draft, a file or a folder, to its path, in order. A reader never sees half of one.

    If `durable`, all are on the disk before the first is renamed, so that holds after a power cut too.
    """
    for draft in drafts if durable else ():
        for part in (*draft.rglob("*"), draft):
            sync(part)
    for draft, path in drafts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        if draft.is_dir() and path.is_dir():  # A rename replaces only an empty folder.
            shutil.rmtree(_previous(path), ignore_errors=True)
            rename(path, _previous(path))
        rename(draft, path)
    for parent in {path.parent for path in drafts.values()} if durable else ():
        sync(parent)
    for path in drafts.values():
        if _previous(path).is_dir() and path.is_dir():
            remove_folder(_previous(path))


def present(path: Path) -> Path:
    """The folder, or its last version if a `commit` that was to replace it was cut short."""
    return _previous(path) if _previous(path).exists() and not path.exists() else path


def _previous(path: Path) -> Path:
    return path.with_name(f"{path.name}.previous")


def remove_folder(path: Path) -> None:
    """Rename it before deleting it, so that a kill leaves no half of it."""
    old = path.with_name(f".{path.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    rename(path, old)
    shutil.rmtree(old, ignore_errors=True)
