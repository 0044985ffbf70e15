"""Codes and bfloat16 to and from 32-bit numbers, for triton_kernel.py.

Left to the compiler, this takes several instructions a byte on NVIDIA. So each function has a
form in PTX that moves four bytes at once, beside the portable one.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Tile: TypeAlias = tl.tensor

_SPLIT_CODES = tl.constexpr("""{
    .reg .b32 m, v;
    and.b32 m, $8, 0x0F0F0F0F;        shr.u32 v, $8, 4;                 and.b32 v, v, 0x0F0F0F0F;
    prmt.b32 $0, m, $9, 0x7440;       prmt.b32 $1, m, $9, 0x7441;
    prmt.b32 $2, m, $9, 0x7442;       prmt.b32 $3, m, $9, 0x7443;
    prmt.b32 $4, v, $13, 0x7440;      prmt.b32 $5, v, $13, 0x7441;
    prmt.b32 $6, v, $13, 0x7442;      prmt.b32 $7, v, $13, 0x7443;
}""")
_JOIN_CODES = tl.constexpr("""{
    .reg .b32 a, b, m, v;
    prmt.b32 a, $1, $2, $9;           prmt.b32 b, $3, $4, $9;           prmt.b32 m, a, b, 0x5410;
    prmt.b32 a, $5, $6, $9;           prmt.b32 b, $7, $8, $9;           prmt.b32 v, a, b, 0x5410;
    mad.lo.u32 $0, v, 16, m;
}""")


@triton.jit
def split_codes(
    codes: Tile, M_TOP: tl.constexpr, V_TOP: tl.constexpr, PTX: tl.constexpr
) -> tuple[Tile, Tile]:
    """Each byte's low and high half, in words whose highest byte is M_TOP and V_TOP."""
    if PTX:
        tops = tl.full(codes.shape, M_TOP << 24, tl.int32), tl.full(codes.shape, V_TOP << 24, tl.int32)
        kinds: tl.constexpr = "=r," * 8 + "r," * 8 + "r"
        return tl.inline_asm_elementwise(
            _SPLIT_CODES, kinds, [codes, tops[0], tops[1]], (tl.int32, tl.int32), True, 4
        )
    else:
        return (codes.to(tl.int32) & 15) | (M_TOP << 24), (codes.to(tl.int32) >> 4) | (V_TOP << 24)


@triton.jit
def join_codes(m: Tile, v: Tile, BYTE: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """From the words' byte number BYTE, which is under 16."""
    if PTX:
        choice = tl.full(m.shape, 0x40 + 0x11 * BYTE, tl.int32)
        kinds: tl.constexpr = "=r" + ",r" * 12
        return tl.inline_asm_elementwise(_JOIN_CODES, kinds, [m, v, choice], tl.uint8, True, 4)
    else:
        return ((v >> 8 * BYTE) * 16 + (m >> 8 * BYTE)).to(tl.uint8)


@triton.jit
def to_high_half(halves: Tile, PTX: tl.constexpr) -> Tile:
    if PTX:
        code: tl.constexpr = "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, 0xFFFF0000; }"
        return tl.inline_asm_elementwise(code, "=r,=r,r", [halves], tl.int32, True, 2)
    else:
        return halves.to(tl.int32) << 16


@triton.jit
def from_high_half(words: Tile, PTX: tl.constexpr) -> Tile:
    if PTX:
        return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x7632;", "=r,r,r", [words], tl.int16, True, 2)
    else:
        return (words >> 16).to(tl.int16)


@triton.jit
def half_under(words: Tile, HIGH: tl.constexpr, TOP: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """Each word's high or low half, as the low half of a word whose high half is TOP."""
    if PTX:
        code: tl.constexpr = "prmt.b32 $0, $1, $2, 0x7632;" if HIGH else "prmt.b32 $0, $1, $2, 0x7610;"
        top = tl.full(words.shape, TOP << 16, tl.int32)
        return tl.inline_asm_elementwise(code, "=r,r,r", [words, top], tl.int32, True, 1)
    else:
        return ((words >> 16 * HIGH) & 0xFFFF) | (TOP << 16)


@triton.jit
def lane(like: Tile) -> Tile:
    """NVIDIA only: the place in its warp of the thread that holds each element."""
    zero = tl.zeros(like.shape, tl.int32)
    return tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r,r", [zero], tl.int32, True, 1)


@triton.jit
def from_lane(values: Tile, index: Tile) -> Tile:
    """NVIDIA only: the values of the lane that the index's low five bits name."""
    code: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return tl.inline_asm_elementwise(code, "=r,r,r", [values, index], tl.float32, False, 1)
