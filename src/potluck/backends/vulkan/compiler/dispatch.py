"""One launch of a shader, and the numbers that Python shares with the shaders."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from potluck.backends.vulkan.compiler.views import Storage, View

_SOURCE = (Path(__file__).parents[1] / "shaders" / "codes.glsl").read_text()
CODES = {name: int(number) for name, number in re.findall(r"(\w+) = (\d+)", _SOURCE)}
TYPES = {
    torch.float32: CODES["F32"],
    torch.float16: CODES["F16"],
    torch.bfloat16: CODES["BF16"],
    torch.int64: CODES["I64"],
    torch.int32: CODES["I32"],
    torch.int16: CODES["I16"],
    torch.int8: CODES["I8"],
    torch.uint8: CODES["U8"],
    torch.bool: CODES["U8"],
}
ARGUMENTS = struct.Struct(f"{CODES['ADDRESSES']}Q2I")  # The push constants of memory.glsl.


class Operand(NamedTuple):
    type: int
    strides: tuple[int, ...]  # Innermost first.
    wide: bool  # Four neighbours move as one.


class Instruction(NamedTuple):
    op: int
    args: tuple[int, ...]
    word: int  # An input's place, a reduction's number, or the step's immediate.
    whole: bool


class Listing(NamedTuple):
    """A program apart from its memory, and from its outermost size, so that many shapes share it."""

    sizes: tuple[int, ...]  # Innermost first.
    inputs: tuple[Operand, ...]
    output: Operand
    steps: tuple[Instruction, ...]
    width: int
    collapsed: bool
    result: int
    target: int | None
    accumulate: bool


class Kernel(NamedTuple):
    """A shader with its specialization constants: the key of a pipeline."""

    shader: str
    threads: int
    constants: tuple[tuple[str, float], ...]
    listing: Listing | None = None


@dataclass(frozen=True, eq=False)
class Dispatch:
    kernel: Kernel
    operands: Mapping[int, View]  # By place in the table of addresses. Only the one at OUTPUT is written.
    groups: int
    count: int
    piece_of: object = None  # Dispatches that share this write different parts of one storage.
    table: bytes = b""  # Sizes that the shader reads as it runs, as uint32 words.

    @property
    def reads(self) -> set[Storage]:
        return {v.storage for slot, v in self.operands.items() if v.storage and slot != CODES["OUTPUT"]}

    @property
    def writes(self) -> Storage:
        storage = self.operands[CODES["OUTPUT"]].storage
        assert storage is not None
        return storage

    def arguments(self, addresses: Mapping[Storage, int], fault: int, table_address: int) -> bytes:
        table = [0] * CODES["ADDRESSES"]
        table[CODES["FAULT"]] = fault
        for slot, view in self.operands.items():
            table[slot] = (
                addresses[view.storage] + view.offset * view.dtype.itemsize
                if view.storage
                else view.offset % (1 << 32)
            )
        return ARGUMENTS.pack(*table, self.groups, self.count)

    def grid(self, limit: int) -> tuple[int, int]:
        """The groups on two axes, neither above the device's limit."""
        rows = ceil_div(self.groups, limit)
        return ceil_div(self.groups, rows), rows


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
