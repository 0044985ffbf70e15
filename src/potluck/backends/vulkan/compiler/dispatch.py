"""One launch of a shader, and the numbers that Python shares with the shaders.

A `Kernel` is what the driver compiles, and a `Dispatch` is one use of it. A size that is `Varying` belongs to
the dispatch: the kernel holds only a code that says where to find it, so a new length needs no new kernel.
"""

import re
import struct
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from potluck.backends.vulkan.compiler.views import Storage, View
from potluck.ir.sizes import Varying, marked_like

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
OUTPUT, OPERANDS, _AT_RUN_TIME = CODES["OUTPUT"], CODES["OPERANDS"], CODES["AT_RUN_TIME"]
OWN_OPERANDS = CODES["TABLE"] - OPERANDS
_OPERAND_SLOTS = (*range(OUTPUT), *range(OPERANDS, CODES["TABLE"]))


def operand_slot(index: int) -> int:
    """The place of a kernel's own operand. After four, they take the last places of a program's inputs."""
    return OPERANDS + index if index < OWN_OPERANDS else OUTPUT - 1 - (index - OWN_OPERANDS)


class Operand(NamedTuple):
    """How a program reads one input, or writes its output."""

    type: int
    strides: tuple[int, ...]  # Codes of sizes, innermost first.
    wide: bool  # Whether four neighbouring elements are aligned, so that one access moves them.


class Instruction(NamedTuple):
    op: int
    args: tuple[int, ...]
    word: int  # An input's place, a reduction's number, or the code of the step's immediate.
    whole: bool  # The arguments are integers.


class Listing(NamedTuple):
    """A program apart from its memory, and from its outermost size, so that many shapes share it."""

    sizes: tuple[int, ...]  # Their codes, innermost first.
    inverses: tuple[int, ...]  # For each size that varies, the code of its `inverse`.
    inputs: tuple[Operand, ...]
    output: Operand
    steps: tuple[Instruction, ...]
    widths: tuple[int, ...]  # Elements that a thread computes together: 1, 4, or both for a choice.
    collapsed: bool  # As in `Term`. The rest are as in `ShaderProgram`.
    result: int
    target: int | None
    accumulate: bool


class Kernel(NamedTuple):
    """A shader with its specialization constants: the key of a pipeline."""

    shader: str
    threads: int
    constants: tuple[tuple[str, float], ...]
    listing: Listing | None = None


class Sizes:
    """Turns one dispatch's numbers into the codes that `size_from` in memory.glsl turns back.

    Push constants cost a shader nothing to read, so varying numbers first fill the slots of addresses that
    are not `taken`, two to a slot. The rest go to a table in device memory.
    """

    def __init__(self, taken: Container[int]) -> None:
        self._spare = [slot for slot in _OPERAND_SLOTS if slot not in taken]
        self._words: list[int] = []

    def code(self, number: int) -> int:
        """A constant is its own code, unless it looks like that of a place."""
        if type(number) is not Varying and (0 <= number < 1 << 31 or not varies(number)):
            return number
        slot, half = divmod(len(self._words), 2)
        self._words.append(number & 0xFFFFFFFF)
        beyond = slot - len(self._spare)
        return (
            _AT_RUN_TIME << 8 | 2 * (self._spare[slot] if beyond < 0 else CODES["ADDRESSES"] + beyond) + half
        )

    def constants(self, sizes: Mapping[str, int]) -> list[tuple[str, int]]:
        """The specialization constants for what a shader declares with SIZE."""
        return [(f"{name}_CODE", self.code(number)) for name, number in sizes.items()]

    @property
    def pushed(self) -> dict[int, int]:
        pairs = zip(self._spare, self._words[::2], [*self._words[1::2], 0], strict=False)
        return {slot: low | high << 32 for slot, low, high in pairs}

    @property
    def table(self) -> bytes:
        rest = self._words[2 * len(self._spare) :]
        return struct.pack(f"{len(rest)}I", *rest)


def varies(code: int) -> bool:
    return (code & 0xFFFFFFFF) >> 8 == _AT_RUN_TIME


def inverse(divisor: int) -> int:
    """What `divided` in memory.glsl multiplies by: 2^31 over the divisor's mantissa, rounded up."""
    return marked_like(divisor, ceil_div(1 << 31 + (divisor - 1).bit_length(), divisor))


@dataclass(frozen=True, eq=False)
class Dispatch:
    kernel: Kernel
    operands: Mapping[int, View]  # By place in the table of addresses. The result is at OUTPUT.
    groups: int  # Workgroups.
    count: int  # The outermost size, which each shader explains: elements, rows or queries.
    piece_of: object = None  # Dispatches that share this write different parts of one storage.
    table: bytes = b""  # Sizes that the shader reads as it runs, as uint32 words.
    pushed: Mapping[int, int] = field(default_factory=dict)  # Pairs of sizes, in place of unused addresses.
    flops: int = 0  # Of a product or attention. Other kernels wait for memory, not for arithmetic.
    alternatives: tuple[Kernel, ...] = ()  # What other lengths would use in this kernel's place.
    also_written: tuple[int, ...] = ()  # The places of a second result, or of memory that it works in.

    @property
    def reads(self) -> set[Storage]:
        return {view.storage for slot, view in self.operands.items() if view.storage and slot != OUTPUT}

    @property
    def writes(self) -> Storage:
        storage = self.operands[OUTPUT].storage
        assert storage is not None
        return storage

    @property
    def changes(self) -> list[Storage]:
        """All that it writes."""
        return [self.writes, *filter(None, (self.operands[slot].storage for slot in self.also_written))]

    def arguments(self, addresses: Mapping[Storage, int], fault: int, table_address: int) -> bytes:
        slots = [0] * CODES["ADDRESSES"]
        slots[CODES["FAULT"]], slots[CODES["TABLE"]] = fault, table_address
        for slot, pair in self.pushed.items():
            slots[slot] = pair
        for slot, view in self.operands.items():
            offset = int(view.offset)
            slots[slot] = (
                addresses[view.storage] + offset * view.dtype.itemsize if view.storage else offset % (1 << 32)
            )
        return ARGUMENTS.pack(*slots, self.groups, self.count)

    def grid(self, limit: int) -> tuple[int, int]:
        """The groups on two axes, neither above the device's limit."""
        rows = ceil_div(self.groups, limit)
        return ceil_div(self.groups, rows), rows


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
