"""ggml's block formats, each described once. The reference, the quantizers and the kernels all read this.

A row of a matrix is a run of blocks, and a block is a run of groups. An element is

    scale * group's scale * level + offset * group's offset

where the level comes from the element's code. A format that lacks a group's number has 1 there.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Bits(NamedTuple):
    """Numbers of `width` bits, which fill the low bits of `span` bytes, then the next, then a new span."""

    start: int  # The first byte, within a block.
    width: int
    span: int = 1
    skipped: int = 0  # Numbers of another field that come first.

    def places(self, index: Tensor) -> list[tuple[Tensor, Tensor, int]]:
        """For each piece of these numbers, from the lowest: its byte, its shift there, and its width."""
        index, stacked = index + self.skipped, 8 // self.width
        byte = self.start + index // (self.span * stacked) * self.span + index % self.span
        return [(byte, index // self.span % stacked * self.width, self.width)]


class SixBits(NamedTuple):
    """Eight scales and eight offsets in 12 bytes.

    The first four of each are the low six bits of four bytes. The others have their low four bits in the last
    four bytes, and their high two on top of the first four.
    """

    start: int
    second: bool  # Whether these are the offsets.

    def places(self, index: Tensor) -> list[tuple[Tensor, Tensor, int]]:
        own, late = self.start + 4 * self.second + index % 4, index >= 4
        low = torch.where(late, self.start + 8 + index % 4, own), late * 4 * self.second, 4
        return [low, (own, 4 + 2 * late, 2)]


class Field(NamedTuple):
    """An integer for each element or group: the bits of its parts, from the lowest, less `zero`."""

    parts: tuple[Bits | SixBits, ...]
    zero: int = 0
    signed: bool = False  # Whether it is a byte in two's complement.

    def places(self, count: int, device: torch.device) -> list[tuple[Tensor, Tensor, int]]:
        return [place for part in self.parts for place in part.places(torch.arange(count, device=device))]

    def read(self, blocks: Tensor, count: int) -> Tensor:
        """[..., count] in int32, from blocks [..., bytes]."""
        number, position = torch.zeros((), dtype=torch.int32, device=blocks.device), 0
        for byte, shift, width in self.places(count, blocks.device):
            piece = blocks.index_select(-1, byte).int() >> shift.int() & (1 << width) - 1
            number, position = number | piece << position, position + width
        return (number ^ 128) - 128 if self.signed else number - self.zero


@dataclass(frozen=True)
class Format:
    name: str  # As llama.cpp has it.
    size: int  # Elements in a block.
    nbytes: int
    codes: Field
    scale: int  # The first byte of an fp16, or if `power_of_two`, the byte e of 2^(e - 128).
    offset: int | None = None  # The first byte of an fp16.
    offset_sign: int = 1
    group: int = 32  # Elements.
    group_scales: Field | None = None
    group_offsets: Field | None = None
    levels: tuple[int, ...] | None = None  # By code. Without them, a code is its own level.
    power_of_two: bool = False

    def row_bytes(self, columns: int) -> int:
        return columns // self.size * self.nbytes

    def columns(self, row_bytes: int) -> int:
        return row_bytes // self.nbytes * self.size

    def decode(self, rows: Tensor) -> Tensor:
        """[..., columns] in fp32, from uint8 [..., row bytes]."""
        blocks, groups = rows.unflatten(-1, (-1, self.nbytes)), self.size // self.group
        levels = self.codes.read(blocks, self.size).unflatten(-1, (groups, self.group))
        if self.levels:
            levels = torch.tensor(self.levels, dtype=torch.int32, device=rows.device)[levels]

        def by_group(factor: Tensor, field: Field | None) -> Tensor:
            return (factor if field is None else factor * field.read(blocks, groups))[..., None]

        scale = _power(blocks, self.scale) if self.power_of_two else _half(blocks, self.scale)
        values = by_group(scale, self.group_scales) * levels
        if self.offset is not None:
            values = values + by_group(_half(blocks, self.offset) * self.offset_sign, self.group_offsets)
        return values.flatten(-3)


def _half(blocks: Tensor, start: int) -> Tensor:
    return (
        blocks[..., start : start + 2]
        .clone(memory_format=torch.contiguous_format)
        .view(torch.float16)
        .float()
    )


def _power(blocks: Tensor, start: int) -> Tensor:
    return (blocks[..., start : start + 1].float() - 128).exp2()


def _field(*parts: Bits | SixBits, zero: int = 0) -> Field:
    return Field(parts, zero)


def _bytes(start: int) -> Field:
    return Field((Bits(start, 8),), signed=True)


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FOUR_BIT_FLOATS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # Doubled.

# The types that have no blocks, by llama.cpp's names.
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

FORMATS = {
    each.name: each
    for each in (
        Format("Q4_0", 32, 18, _field(Bits(2, 4, 16), zero=8), scale=0),
        Format("Q4_1", 32, 20, _field(Bits(4, 4, 16)), scale=0, offset=2),
        Format("Q5_0", 32, 22, _field(Bits(6, 4, 16), Bits(2, 1), zero=16), scale=0),
        Format("Q5_1", 32, 24, _field(Bits(8, 4, 16), Bits(4, 1)), scale=0, offset=2),
        Format("Q8_0", 32, 34, _bytes(2), scale=0),
        Format(
            "Q2_K", 256, 84, _field(Bits(16, 2, 32)), scale=80, offset=82, offset_sign=-1, group=16,
            group_scales=_field(Bits(0, 4, 16)), group_offsets=_field(Bits(0, 4, 16, skipped=16)),
        ),
        Format(
            "Q3_K", 256, 110, _field(Bits(32, 2, 32), Bits(0, 1, 32), zero=4), scale=108, group=16,
            group_scales=_field(Bits(96, 4, 8), Bits(104, 2, 4), zero=32),
        ),
        Format(
            "Q4_K", 256, 144, _field(Bits(16, 4, 32)), scale=0, offset=2, offset_sign=-1,
            group_scales=_field(SixBits(4, False)), group_offsets=_field(SixBits(4, True)),
        ),
        Format(
            "Q5_K", 256, 176, _field(Bits(48, 4, 32), Bits(16, 1, 32)), scale=0, offset=2, offset_sign=-1,
            group_scales=_field(SixBits(4, False)), group_offsets=_field(SixBits(4, True)),
        ),
        Format(
            "Q6_K", 256, 210, _field(Bits(0, 4, 64), Bits(128, 2, 32), zero=32), scale=208, group=16,
            group_scales=_bytes(192),
        ),
        Format("IQ4_NL", 32, 18, _field(Bits(2, 4, 16)), scale=0, levels=_NONLINEAR),
        Format(
            "IQ4_XS", 256, 136, _field(Bits(8, 4, 16)), scale=0, levels=_NONLINEAR,
            group_scales=_field(Bits(4, 4), Bits(2, 2), zero=32),
        ),
        Format("MXFP4", 32, 17, _field(Bits(1, 4, 16)), scale=0, levels=_FOUR_BIT_FLOATS, power_of_two=True),
    )
}  # fmt: skip
