"""Which file a tensor's memory is mapped from, so that it can be mapped again and need not be copied.

Linux lists a process's mappings, whichever library made them. Elsewhere no tensor is found in a file.
"""

import bisect
import mmap
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from potluck import torch_private
from potluck.errors import Error
from potluck.system.files import map_privately

# A private mapping of a file, none of whose pages has been written: those would be anonymous, or in swap.
_UNWRITTEN = re.compile(
    rb"^(\w+)-(\w+) r..p (\w+) \S+ (\d+) +(/.*)\n"
    rb"(?:[A-Z].*\n)*?Anonymous: +0 kB\n(?:[A-Z].*\n)*?Swap: +0 kB$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class File:
    """A file as it was at one time."""

    path: str
    inode: int
    size: int
    modified_ns: int
    changed_ns: int = field(compare=False)  # No program can set this time back, but a chmod moves it too.

    @classmethod
    def of(cls, path: str, stat: os.stat_result) -> "File":
        return cls(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


class FileRange(NamedTuple):
    file: File
    start: int
    size: int


def address_of(tensor: Tensor) -> int:
    """`data_ptr`, for reading only. That one would give a copy-on-write tensor a copy of its own."""
    start = torch_private.storage_address(tensor)
    return start and start + int(tensor.storage_offset()) * tensor.element_size()


class Mappings:
    """This process's mappings, as they are at the first question, and the new ones that `reopen` makes."""

    def __init__(self) -> None:
        self._reopened: dict[File, mmap.mmap] = {}

    @cached_property
    def _found(self) -> list[tuple[int, int, int, int, bytes]]:
        """By address: each one's first and last, its offset in its file, and that file's inode and path."""
        with suppress(OSError):
            rows = _UNWRITTEN.findall(Path("/proc/self/smaps").read_bytes())
            return [(int(a, 16), int(b, 16), int(at, 16), int(inode), path) for a, b, at, inode, path in rows]
        return []

    def find(self, tensor: Tensor) -> FileRange | None:
        """Where the tensor's whole storage is, if a file that can still be opened holds the same bytes."""
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return None
        if (storage := tensor.untyped_storage()).resizable() or not storage.nbytes():
            return None  # What can be resized is torch's own memory.
        address, size = torch_private.storage_address(tensor), storage.nbytes()
        if not (after := bisect.bisect(self._found, address, key=lambda row: row[0])):
            return None
        first, last, offset, inode, path = self._found[after - 1]
        with suppress(OSError):
            file = File.of(os.fsdecode(path), os.stat(path))
            start = offset + address - first
            inside = address + size <= last and start + size <= file.size
            if inside and file.inode == inode and os.access(path, os.R_OK):
                return FileRange(file, start, size)
        return None

    def reopen(self, where: FileRange) -> Tensor:
        """Those bytes. All mappings of a file share its pages, and a write changes only its own mapping."""
        file = where.file
        if file not in self._reopened:
            with suppress(FileNotFoundError), open(file.path, "rb") as opened:
                if File.of(file.path, os.fstat(opened.fileno())) == file:
                    self._reopened[file] = map_privately(opened.fileno())
        if file not in self._reopened:
            raise Error(f"{file.path} has changed or gone since it was opened. Put it back, and run again.")
        return torch.frombuffer(self._reopened[file], dtype=torch.uint8, offset=where.start, count=where.size)

    def private_view(self, tensor: Tensor) -> Tensor:
        """The same values in the same memory, until either tensor is written, which the other never sees.

        Memory that is neither torch's own nor an unwritten mapping of a file has to be copied.
        """
        if where := self.find(tensor):
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return tensor.new_empty(0).set_(self.reopen(where).untyped_storage(), *layout)  # type: ignore[call-overload]
        storage = tensor.untyped_storage()
        if storage.resizable() and not storage.is_shared():  # One that NumPy has a view of is not resizable.
            with suppress(RuntimeError):  # The allocator is not a plain one, as for pinned memory.
                return torch_private.copy_on_write(tensor.detach())
        return tensor.detach().clone()
