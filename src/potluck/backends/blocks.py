"""What the Vulkan and Triton kernels for quantized weights share: a format as plain integers, and limits.

A thread takes a *strip*: up to 16 neighbouring bytes of the part that holds the codes' lowest bits. A byte
holds `stacked` codes, so a strip is that many *runs* of neighbouring elements, and each run is in one group.
"""

import functools
import math
from dataclasses import dataclass

import torch

from potluck.weights.formats import FORMATS, Bits, Field, SixBits

FEW_ROWS = 16  # Up to here, unpacking in registers costs less than writing and reading an unpacked weight.
FEW_ROWS_AN_EXPERT = 6  # The same, where each row reads its expert's blocks by itself.
SCRATCH_BYTES = 128 << 20
# What a 16-bit operand's largest magnitude is scaled up to. float16 ends at 65,504. Vulkan's shaders that
# multiply bfloat16 as float16 are quickest on rows whose largest is from 2^-10 to under 2^12.
LARGEST_OPERAND = {torch.float16: 2.0**14, torch.bfloat16: 2.0**11}


@dataclass(frozen=True)
class Part:
    """`Bits`. A width of 0 is no part. One of 6 is `SixBits`, whose offsets come after eight scales."""

    start: int = 0
    width: int = 0
    span: int = 1
    skipped: int = 0


@dataclass(frozen=True)
class Numbers:
    """A `Field`. Each number is its bits, exclusive-or `flip`, less `zero`."""

    low: Part = Part()
    high: Part = Part()
    flip: int = 0
    zero: int = 0


@dataclass(frozen=True)
class Layout:
    """A `Format`."""

    size: int
    nbytes: int
    group: int
    stacked: int
    scale: int
    power_of_two: bool
    offset: int
    offset_sign: int  # 0 if there is no offset.
    codes: Numbers
    scales: Numbers
    offsets: Numbers
    # The levels of 16 codes, as signed bytes in four words. All are 0 if a code is its own level.
    levels0: int
    levels1: int
    levels2: int
    levels3: int


@functools.cache
def layout_of(format: str) -> Layout:
    form = FORMATS[format]
    codes, table = _numbers(form.codes), bytes(level & 255 for level in form.levels or ())
    low, high = codes.low, codes.high
    in_strips = low.width == 8 or low.span % 16 == 0
    assert in_strips and (high.width <= 1 or high.span > 1) and form.group % 16 == 0 and len(table) <= 16
    return Layout(
        form.size,
        form.nbytes,
        form.group,
        8 // low.width,
        form.scale,
        form.power_of_two,
        form.offset or 0,
        0 if form.offset is None else form.offset_sign,
        codes,
        _numbers(form.group_scales),
        _numbers(form.group_offsets),
        *(int.from_bytes(table[at : at + 4], "little") for at in range(0, 16, 4)),
    )


def _numbers(field: Field | None) -> Numbers:
    if field is None:
        return Numbers()
    low, high = [*map(_part, field.parts), Part()][:2]
    return Numbers(low, high, 128 * field.signed, 128 if field.signed else field.zero)


def _part(part: Bits | SixBits) -> Part:
    if isinstance(part, SixBits):
        return Part(part.start, 6, skipped=8 * part.second)
    return Part(part.start, part.width, 16 if part.width == 8 else part.span, part.skipped)


def outputs_at_once(outputs: int, bytes_each: int) -> int:
    """How many of a layer's outputs to unpack together. Pieces are about equal, and whole tiles."""
    if outputs * bytes_each <= SCRATCH_BYTES:
        return outputs
    most = max(SCRATCH_BYTES // bytes_each, 1)
    tile = 128 if most >= 128 else 1
    pieces = math.ceil(outputs / (most // tile * tile))
    return math.ceil(outputs / (pieces * tile)) * tile


def columns_at_once(format: str, columns: int, bytes_each: int) -> int:
    """Likewise of its inputs, in whole blocks. One block's may be more than the scratch is meant to hold."""
    size = FORMATS[format].size
    return size * outputs_at_once(columns // size, size * bytes_each)
