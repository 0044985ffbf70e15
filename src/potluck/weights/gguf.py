"""The GGUF container: metadata by key, then tensors by name. `models/gguf/` knows what they mean.

The gguf package has the tables of types, and writes. Its reader takes many seconds over a large vocabulary
and believes the sizes that a file declares, so reading is done here.
"""

import math
import mmap
import re
import struct
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from potluck.errors import Error
from potluck.storage.disk import replacing
from potluck.system.files import map_privately

PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_AGAIN = "Download or make it again."


def import_gguf() -> Any:
    try:
        return import_module("gguf")
    except ImportError:
        raise Error('GGUF files need the gguf package. Install potluck with its "text" extra.') from None


def block_of(type: str) -> tuple[int, int]:
    """The elements and the bytes in a block of a type, such as "Q4_K" or "F16"."""
    gguf = import_gguf()
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]


class Stored(NamedTuple):
    """A tensor in a mapped file. Writing to its memory never changes the file."""

    type: str
    shape: tuple[int, ...]  # In torch's order: blocks run along the last axis.
    file: mmap.mmap
    start: int

    @property
    def nbytes(self) -> int:
        size, nbytes = block_of(self.type)
        return math.prod(self.shape) // size * nbytes

    def rows(self) -> Tensor:
        """uint8 [..., row bytes]."""
        return self._bytes(self.nbytes).view(*self.shape[:-1], -1)

    def beside(self, other: "Stored") -> Tensor:
        """`stack([self.rows(), other.rows()], 1)`, as a view if the other comes later in the same file."""
        rows, gap = self.rows(), other.start - self.start
        if other.file is not self.file or gap < 0:
            return torch.stack([rows, other.rows()], 1)
        shape, strides = (len(rows), 2, *rows.shape[1:]), (rows.stride(0), gap, *rows.stride()[1:])
        return self._bytes(gap + self.nbytes).as_strided(shape, strides)

    def _bytes(self, count: int) -> Tensor:
        """Each tensor has a storage of its own, so that its pickle does not hold the whole file."""
        return torch.frombuffer(self.file, dtype=torch.uint8, count=count, offset=self.start)


def read(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The metadata, as plain Python values, and the tensors of a file or of the parts that it begins."""
    metadata, tensors = _Reader(path).contents()
    number, count = metadata.get("split.no", 0), metadata.get("split.count", 1)
    if count in (0, 1):
        return metadata, tensors
    named = PART.fullmatch(path.name)
    if not named or int(named[3]) != count or int(named[2]) - 1 != number:
        raise Error(
            f"{path} is one of {count} parts, but is not named so. Give the parts their own names back, "
            "such as model-00001-of-00002.gguf."
        )
    parts = [path.with_name(f"{named[1]}-{i + 1:05}-of-{named[3]}.gguf") for i in range(int(named[3]))]
    if number:
        raise Error(f"{path} is not the model's first part. Give {parts[0]}.")
    for number, part in enumerate(parts[1:], 1):
        if not part.exists():
            raise Error(f"{part} is missing. Put all {count} parts of the model in one folder.")
        own, more = _Reader(part).contents()
        if own.get("split.no") != number or more.keys() & tensors.keys():
            raise Error(f"{part} is not part {number + 1} of this model. {_AGAIN}")
        tensors |= more
    if len(tensors) != metadata.get("split.tensors.count", len(tensors)):
        raise Error(f"The parts of {path} do not hold the tensors that it counts. Download them again.")
    return metadata, tensors


class _Reader:
    """Checks every size against the file's length before it is used."""

    def __init__(self, path: Path) -> None:
        self.path, self.at = path, 4
        if not path.is_file():
            raise Error(f"There is no file {path}. Check the name.")
        with path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                raise Error(f'{path} is a pointer of Git LFS, not a GGUF file. Run "git lfs pull".')
            if start[:4] != b"GGUF":
                raise Error(f"{path} is not a GGUF file: it does not begin with those letters. {_AGAIN}")
            self.file = map_privately(file.fileno())

    def contents(self) -> tuple[dict[str, Any], dict[str, Stored]]:
        (version,) = self._numbers("I")
        if version and not version & 0xFFFF:
            raise Error(f"{self.path} is big-endian. Convert it with gguf-convert-endian.")
        if version not in (2, 3):
            raise Error(
                f"{self.path} is of GGUF version {version}, and potluck reads versions 2 and 3. "
                "Get a file of one of those."
            )
        tensor_count, key_count = self._numbers("Q", 2)
        self._need(self.at + 32 * tensor_count + 13 * key_count)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._new_name(metadata)
            metadata[key] = self._value(key)
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 8 or alignment & alignment - 1:
            raise self._damaged(f"general.alignment is {alignment!r}")
        tensors: dict[str, Stored] = {}
        for _ in range(tensor_count):
            name = self._new_name(tensors)
            tensors[name] = self._tensor(name, alignment)
        data = self.at + -self.at % alignment
        self._need(max((data + each.start + each.nbytes for each in tensors.values()), default=0))
        return metadata, {name: each._replace(start=data + each.start) for name, each in tensors.items()}

    def _tensor(self, name: str, alignment: int) -> Stored:
        (rank,) = self._numbers("I")
        if not 1 <= rank <= 4:
            raise self._damaged(f"{name} has {rank} axes")
        shape, (code,), (start,) = self._numbers("Q", rank)[::-1], self._numbers("I"), self._numbers("Q")
        try:
            type = import_gguf().GGMLQuantizationType(code).name
        except ValueError:
            raise Error(
                f"{name} in {self.path} is of type {code}, which the gguf package does not know. "
                "Upgrade that package, or get the model in another type, such as Q4_K_M."
            ) from None
        if 0 in shape or shape[-1] % block_of(type)[0] or start % alignment:
            raise self._damaged(f"{name} cannot be {list(shape)} of {type} at byte {start}")
        return Stored(type, shape, self.file, start)

    def _value(self, key: str) -> Any:
        (kind,) = self._numbers("I")
        is_array, count = kind == _ARRAY, 1
        if is_array:
            (kind,), (count,) = self._numbers("I"), self._numbers("Q")
        if kind != _STRING and kind not in _NUMBERS:
            raise self._damaged(f"{key} is of the unknown type {kind}")
        values = self._strings(count) if kind == _STRING else list(self._numbers(_NUMBERS[kind], count))
        return values if is_array else values[0]

    def _new_name(self, known: Mapping[str, Any]) -> str:
        (name,) = self._strings(1)
        if name in known:
            raise self._damaged(f"it has {name[:80]!r} twice")
        return name

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        start, self.at = self.at, self.at + struct.calcsize(f"<{code}") * count
        self._need(self.at)
        return struct.unpack_from(f"<{count}{code}", self.file, start)

    def _strings(self, count: int) -> list[str]:
        file, end, strings = self.file, self.at, []
        self._need(end + 8 * count)
        length = len(file)
        for _ in range(count):
            start = end + 8
            end = start + int.from_bytes(file[end:start], "little")
            if end > length:
                self._need(end)
            strings.append(file[start:end].decode(errors="replace"))
        self.at = end
        return strings

    def _need(self, length: int) -> None:
        if length > len(self.file):
            raise Error(
                f"{self.path} is cut short or damaged: it has {len(self.file):,} bytes, but declares at "
                f"least {length:,}. {_AGAIN}"
            )

    def _damaged(self, cause: str) -> Error:
        return Error(f"{self.path} is damaged: {cause}. {_AGAIN}")


def write(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, tuple[str, tuple[int, ...]]],
    contents: Iterable[Tensor],
) -> None:
    """`tensors` has each one's type and shape. `contents` gives their bytes in that order, one at a time."""
    gguf = import_gguf()
    kinds = gguf.GGUFValueType
    with replacing(path) as draft:
        writer = gguf.GGUFWriter(draft, metadata["general.architecture"])
        for key, value in metadata.items():
            if key != "general.architecture" and value != []:
                is_count = type(value) is int and value >= 0  # llama.cpp insists that those are unsigned.
                writer.add_key_value(key, value, kinds.UINT32 if is_count else kinds.get_type(value))
        for name, (kind, shape) in tensors.items():
            size, nbytes = block_of(kind)
            length = math.prod(shape) // size * nbytes
            writer.add_tensor_info(name, shape, None, length, gguf.GGMLQuantizationType[kind])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for _, content in zip(tensors, contents, strict=True):
                writer.write_tensor_data(content.contiguous().view(torch.uint8).numpy())
        finally:
            writer.close()
