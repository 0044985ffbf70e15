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


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "potluck"


@functools.cache
def code_digest() -> bytes:
    """Of potluck's own files, which an editable install changes without a new version."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for layer in ("ir", "backends", "compiler"):
        for path in sorted(p for p in (root / layer).rglob("*") if p.suffix in (".py", ".spv", ".glsl")):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


class Cache:
    """The entries of one kind, such as "pipelines". All kinds together keep to `limit` bytes."""

    def __init__(self, kind: str, limit: int = _DEFAULT_LIMIT) -> None:
        self._folder, self._kind, self._limit = folder() / "compiled", kind, limit

    def read(self, key: bytes) -> bytes | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            path.touch()  # The least recently used go first.
        content = stored[_DIGEST_BYTES:]
        return content if stored[:_DIGEST_BYTES] == _checksum(path, content) else None

    def write(self, key: bytes, content: bytes) -> None:
        path = self._path(key)
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(_checksum(path, content) + content)
            self._trim()

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{self._kind}-{hashlib.sha256(code_digest() + key).hexdigest()}"

    def _trim(self) -> None:
        entries = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if total <= self._limit:
                break
            Path(path).unlink(missing_ok=True)
            total -= size


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
