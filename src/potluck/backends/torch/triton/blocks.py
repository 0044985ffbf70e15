# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs
"""Unpacks any of ggml's block formats in Triton. `F` is a `Layout`, of which the compiler leaves no trace.

`backends/blocks.py` explains strips and runs. Here a strip is always four words, and blocks are aligned
as if the first were at address 0. Loads that the runs or words of a strip repeat are merged by the compiler.
"""

import triton
import triton.language as tl


@triton.jit
def _as_words(at):
    return at.to(tl.pointer_type(tl.uint32))


@triton.jit
def _select(words, index):
    """With a constant index, this only names one of a thread's registers."""
    return tl.sum(tl.where(tl.arange(0, 4) == index, words, 0), -1).to(tl.uint32)


@triton.jit
def _strip_word(at, word, START: tl.constexpr, F: tl.constexpr, WHOLE: tl.constexpr):
    """A word of the strip at `at`, which is a whole number of strips past byte START of a block."""
    if WHOLE and (F.nbytes | START) % 16 == 0:
        bits = _select(tl.load(tl.expand_dims(_as_words(at), -1) + tl.arange(0, 4)), word)
    elif (F.nbytes | START) % 4 == 0:
        bits = tl.load(_as_words(at) + word)
    else:
        # Aligned words are shifted into place. The last is the one with the strip's last byte, so it exists.
        excess = at.to(tl.int64).to(tl.int32) & 3
        first = _as_words(at - excess)
        if WHOLE and word < 3:
            above = tl.load(first + (word + 1))
        else:
            above = tl.load(first + (word + (excess > 0).to(tl.int32)))
        both = above.to(tl.uint64) << 32 | tl.load(first + word).to(tl.uint64)
        bits = (both >> (8 * excess).to(tl.uint64)).to(tl.uint32)
    return bits


@triton.jit
def _fixed(block, BYTE: tl.constexpr, SIZE: tl.constexpr, F: tl.constexpr, WHOLE: tl.constexpr):
    """The two or four bytes at a constant place. Those that lie in the same 16 aligned bytes share a load."""
    if F.nbytes % 4 == 0 and BYTE % SIZE == 0:
        bits = _strip_word(block + BYTE // 16 * 16, BYTE // 4 % 4, 0, F, WHOLE) >> BYTE % 4 * 8
    else:
        tl.static_assert((F.nbytes | BYTE) % 2 == 0)
        halves = (block + BYTE).to(tl.pointer_type(tl.uint16))
        bits = tl.load(halves).to(tl.uint32)
        if SIZE == 4:
            bits |= tl.load(halves + 1).to(tl.uint32) << 16
    return bits


@triton.jit
def _half(block, BYTE: tl.constexpr, F: tl.constexpr, WHOLE: tl.constexpr):
    return _fixed(block, BYTE, 2, F, WHOLE).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _byte_of(index, PART: tl.constexpr):
    place = index + PART.skipped
    return PART.start + place // (PART.span * (8 // PART.width)) * PART.span + place % PART.span


@triton.jit
def _shift_of(index, PART: tl.constexpr):
    return ((index + PART.skipped) // PART.span % (8 // PART.width) * PART.width).to(tl.uint32)


@triton.jit
def _read(block, index, PART: tl.constexpr, F: tl.constexpr, WHOLE: tl.constexpr):
    if PART.width == 6:
        own = _fixed(block, PART.start + PART.skipped // 2, 4, F, WHOLE)
        rest = _fixed(block, PART.start + 8, 4, F, WHOLE) >> PART.skipped // 2
        four = tl.where(index < 4, own, (rest & 0x0F0F0F0F) | (own >> 2 & 0x30303030))
        bits = four >> (index % 4 * 8).to(tl.uint32)
    else:
        bits = tl.load(block + _byte_of(index, PART)).to(tl.uint32) >> _shift_of(index, PART)
    return bits & (1 << PART.width) - 1


@triton.jit
def _less_zero(number, ZERO: tl.constexpr):
    """Exact for a number below 2^23, and quicker than a conversion on some GPUs."""
    return (number | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)


@triton.jit
def _by_group(factor, block, group, NUMBERS: tl.constexpr, F: tl.constexpr, WHOLE: tl.constexpr):
    LOW: tl.constexpr = NUMBERS.low
    HIGH: tl.constexpr = NUMBERS.high
    if LOW.width > 0:
        bits = _read(block, group, LOW, F, WHOLE)
        if HIGH.width > 0:
            bits |= _read(block, group, HIGH, F, WHOLE) << LOW.width
        factor *= _less_zero(bits ^ NUMBERS.flip, NUMBERS.zero)
    return factor


@triton.jit
def levels_of(codes, byte, scale, F: tl.constexpr):
    """The level of a word's `byte`, and its scale. A power of two may move from one to the other."""
    codes ^= F.codes.flip * 0x01010101
    if (F.levels0 | F.levels1 | F.levels2 | F.levels3) == 0:
        # Integer instructions are the scarcer. Read as a float, a word's low 24 bits count in units of
        # 2^-149, so three of its bytes need only a mask.
        place = tl.minimum(byte, 2) * 8
        tiny = (codes >> byte * 8 - place & tl.full((), 255, tl.uint32) << place).to(tl.float32, bitcast=True)
        levels = tiny * (254 - place << 23).to(tl.float32, bitcast=True) - F.codes.zero * 2.0**-22
        scale *= 2.0**22
    else:
        codes = codes >> byte * 8 & 15
        low = tl.full((), F.levels1 << 32 | F.levels0, tl.uint64)
        high = tl.full((), F.levels3 << 32 | F.levels2, tl.uint64)
        entry = (tl.where(codes < 8, low, high) >> ((codes & 7) * 8).to(tl.uint64)).to(tl.uint32)
        levels = _less_zero(entry & 255 ^ 128, 128)
    return levels, scale


@triton.jit
def first_column(strip, RUN: tl.constexpr, F: tl.constexpr):
    """Where a run starts. `strip` counts from the start of a row."""
    SPAN: tl.constexpr = F.codes.low.span // 16
    return (strip // SPAN * F.stacked + RUN) * (16 * SPAN) + strip % SPAN * 16


@triton.jit
def unpack(row, strip, RUN: tl.constexpr, word, F: tl.constexpr, WHOLE: tl.constexpr):
    """Four levels, along a new last axis, with their scale and offset. `unpack_word` has the arguments."""
    codes, scale, offset = unpack_word(row, strip, RUN, word, F, WHOLE)
    levels, scale = levels_of(tl.expand_dims(codes, -1), tl.arange(0, 4).to(tl.uint32), scale, F)
    return levels, scale, offset


@triton.jit
def unpack_word(row, strip, RUN: tl.constexpr, word, F: tl.constexpr, WHOLE: tl.constexpr):
    """Four codes, a byte each, and their scale and offset: an element is `scale * level + offset`.

    With WHOLE, `word` is a constant, and a thread that asks for each in turn loads its strip at once.
    """
    STRIPS: tl.constexpr = F.size // 16 // F.stacked
    LOW: tl.constexpr = F.codes.low
    HIGH: tl.constexpr = F.codes.high
    SCALES: tl.constexpr = F.scales
    OFFSETS: tl.constexpr = F.offsets
    block, own = row + strip // STRIPS * F.nbytes, strip % STRIPS
    index = first_column(own, RUN, F)
    codes = _strip_word(block + (LOW.start + own * 16), word, LOW.start, F, WHOLE)
    if LOW.width < 8:
        codes = codes >> RUN * LOW.width & ((1 << LOW.width) - 1) * 0x01010101
    if HIGH.width > 0 and HIGH.span == 1:  # A bit for each element. The product spreads four to bytes.
        bits = _fixed(block + index // 32 * 4, HIGH.start, 4, F, False) >> (index % 32 + 4 * word).to(
            tl.uint32
        )
        codes |= ((bits & 15) * 0x00204081 & 0x01010101) << LOW.width
    elif HIGH.width > 0:
        # Where a strip's runs have their high bits in the same bytes, saying so lets them share the load.
        same = index
        if LOW.span % HIGH.span == 0 and HIGH.span * (8 // HIGH.width) % (LOW.span * F.stacked) == 0:
            same = first_column(own, 0, F)
        bits = _strip_word(block + _byte_of(same, HIGH), word, HIGH.start, F, WHOLE)
        codes |= (bits >> _shift_of(index, HIGH) & ((1 << HIGH.width) - 1) * 0x01010101) << LOW.width
    if F.power_of_two:
        power = tl.load(block + F.scale).to(tl.uint32)
        scale = tl.where(power < 2, (power + 1) << 21, (power - 1) << 23).to(tl.float32, bitcast=True)
    else:
        scale = _half(block, F.scale, F, WHOLE)
    offset = tl.zeros_like(scale)
    if F.offset_sign != 0:
        offset = _half(block, F.offset, F, WHOLE) * F.offset_sign
        offset = _by_group(offset, block, index // F.group, OFFSETS, F, WHOLE)
    scale = _by_group(scale, block, index // F.group, SCALES, F, WHOLE)
    return codes, scale, offset
