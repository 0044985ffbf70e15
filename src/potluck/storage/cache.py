"""What took time to compile or measure, kept on disk for the next process.

An entry is bytes, under a digest of all that they depend on, so a change of any of that misses the entry.
Entries are replaced whole and checked when read: two processes may share the cache, and a damaged entry is
a missing one. A cache that cannot be written only costs time.
"""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

from potluck.storage.disk import replacing

_DEFAULT_LIMIT = 1 << 30  # Bytes.
_DIGEST_BYTES = hashlib.sha256().digest_size
_LEAST_BYTES = 4096  # What the smallest file takes of a disk.


def folder() -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "potluck"
    except RuntimeError:  # A user with no home, as in some containers. Nothing can be kept under this path.
        return Path(os.devnull) / "potluck"


@functools.cache
def code_digest() -> bytes:
    """Of potluck's own files, which an editable install changes without a new version."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for layer in ("ir", "weights", "backends", "compiler"):
        for path in sorted(p for p in (root / layer).rglob("*") if p.suffix in (".py", ".spv", ".glsl")):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


class Cache:
    """The entries of one kind, such as "pipelines". All kinds together keep to `limit` bytes."""

    def __init__(self, kind: str, limit: int = _DEFAULT_LIMIT) -> None:
        self._folder, self._kind, self._limit = folder() / "compiled", kind, limit
        self._code = code_digest()
        # Trimming lists the whole folder, so it leaves room, and is done again only when that is used up.
        self._room = 0

    def read(self, key: bytes) -> bytes | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # The least recently used go first.
        content = stored[_DIGEST_BYTES:]
        return content if stored[:_DIGEST_BYTES] == _checksum(path, content) else None

    def write(self, key: bytes, content: bytes) -> None:
        path = self._path(key)
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(path, durable=False) as draft:
                draft.write_bytes(_checksum(path, content) + content)
            self._room -= max(_DIGEST_BYTES + len(content), _LEAST_BYTES)
            if self._room < 0:
                self._room = self._limit // 16
                self._trim(self._limit - self._room)

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{self._kind}-{hashlib.sha256(self._code + key).hexdigest()}"

    def _trim(self, most: int) -> None:
        entries = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
                stat = entry.stat()
                entries.append((stat.st_mtime_ns, max(stat.st_size, _LEAST_BYTES), entry.path))
        total = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if total <= most:
                break
            Path(path).unlink(missing_ok=True)
            total -= size


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
