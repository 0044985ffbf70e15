"""The update as one Triton kernel, for NVIDIA and AMD. It follows reference.py.

A program updates a tile of BLOCKS blocks, and finds its tensor in work.py's table.
The tricks of arithmetic are those of csrc/update.h, which explains them.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from potluck.optim import codecs, noise, work

BLOCK = tl.constexpr(codecs.BLOCK)
V_FLOOR = tl.constexpr(codecs.V_FLOOR)
SCALE_FLOOR = tl.constexpr(codecs.SCALE_FLOOR)
LOG_RANGE = tl.constexpr(codecs.LOG_RANGE)
GRADIENT_LIMIT = tl.constexpr(work.GRADIENT_LIMIT)
STRIDE = tl.constexpr(noise.STRIDE)
MIXER = tl.constexpr(noise.MIXER)
RULE_WORDS = tl.constexpr(work.RULE.size // 4)
PARAM, GRAD, FIRST, SECOND, COUNT, FIRST_TILE, SALT, RULE_INDEX, IS_FP32, COLUMNS = map(
    tl.constexpr, range(work.COLUMNS + 1)
)
EDGE_BLOCKS = tl.constexpr(2)  # The masked paths loop over this many blocks, which keeps their code short.

Tile: TypeAlias = tl.tensor


@triton.jit
def _float(bits: Tile) -> Tile:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _bits(value: Tile) -> Tile:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _with_sign(positive: Tile, sign: Tile) -> Tile:
    return _float(_bits(positive) | (_bits(sign) & -0x80000000))


@triton.jit
def _pointers(address: Tile, index: Tile, element: tl.constexpr, ALIGNED: tl.constexpr) -> Tile:
    """ALIGNED is the bytes that a thread moves at once, or 0. The compiler cannot see through the table."""
    base = address.to(tl.pointer_type(element))
    if ALIGNED:
        base = tl.multiple_of(base, ALIGNED)
    return base + index


@triton.jit
def _widen(stored: Tile, DTYPE: tl.constexpr) -> Tile:
    if DTYPE == "bfloat16":
        return _float(stored.to(tl.int32) << 16)
    else:
        return stored.to(tl.float32)


@triton.jit
def _narrow(p: Tile, noise: Tile, DTYPE: tl.constexpr) -> Tile:
    # A GPU's NaN has every bit set, and noise would carry it over to zero.
    if DTYPE == "bfloat16":
        return (tl.where(p == p, _bits(p) + (noise & 0xFFFF), _bits(p)) >> 16).to(tl.int16)
    elif DTYPE == "float16":
        lift = _with_sign(tl.where(tl.abs(p) < 2.0**-14, 2.0**-14, 0.0), p)
        rounded = _float((_bits(p + lift) + (noise & 0x1FFF)) & -0x2000) - lift
        return tl.where(p == p, rounded, p).to(tl.float16)
    else:
        return p


@triton.jit
def _noise(seed: Tile, index: Tile) -> Tile:
    word = index.to(tl.uint32) * STRIDE + seed
    return ((word ^ (word >> 16)) * MIXER).to(tl.int32)


@triton.jit
def _adamw(p: Tile, raw: Tile, decayed_m: Tile, v: Tile, rule: Tile) -> tuple[Tile, Tile, Tile, Tile]:
    """The new p, m, v and 1 / sqrt(v)."""
    lr, weight_decay, gain1 = tl.load(rule), tl.load(rule + 1), tl.load(rule + 3)
    beta2, gain2 = tl.load(rule + 4), tl.load(rule + 5)
    unbias1, unbias2, eps = tl.load(rule + 6), tl.load(rule + 7), tl.load(rule + 8)
    g = tl.where(tl.abs(raw) < GRADIENT_LIMIT, raw, 0.0)
    m = tl.fma(g, gain1, decayed_m)
    v = tl.maximum(beta2 * v + gain2 * g * g, V_FLOOR)
    inverse = tl.rsqrt(v)
    divisor = tl.fma(v * inverse, unbias2, eps)
    direction = m * tl.rsqrt(divisor * divisor)  # two instructions, where a division is eight
    p = tl.fma(direction, -lr * unbias1, p * tl.fma(-lr, weight_decay, 1.0))
    return tl.fma(raw, 0.0, p), m, v, inverse


@triton.jit
def _largest(x: Tile) -> Tile:
    return tl.max(tl.max(x, 1, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _spacing(bounds: Tile) -> Tile:
    return tl.maximum((((bounds & -65536) - (bounds << 16)).to(tl.uint32) // 15).to(tl.int32), 1)


@triton.jit
def _decode_log(code: Tile, m_scale: Tile, bounds: Tile) -> tuple[Tile, Tile]:
    v = _float((bounds & -65536) + (code >> 4) * -_spacing(bounds))
    return (_float((code & 15) | 0x4B000000) - (2.0**23 + 7)) * (m_scale * (1 / 7)) * tl.sqrt(v), v


@triton.jit
def _encode_log(u: Tile, v: Tile, noise: Tile) -> tuple[Tile, Tile, Tile]:
    scale = tl.maximum(_largest(tl.abs(u)), SCALE_FLOOR)
    top = (_bits(_largest(v)) + 65535) & -65536
    least = tl.min(tl.min(v, 1, keep_dims=True), 2, keep_dims=True)
    bounds = top | (tl.maximum(_bits(least), top - LOG_RANGE) >> 16)
    m_code = tl.fma(u, 7 / scale, _float((noise.to(tl.uint32) >> 16) | 0x43070000))
    v_rate = 1 / _spacing(bounds).to(tl.float32)
    v_code = tl.fma((top - _bits(v)).to(tl.float32), v_rate, _float((noise & 0xFFFF) | 0x43000000))
    return (((_bits(tl.minimum(v_code, 143.0)) << 4) & 0xF00000) | _bits(m_code)) >> 16, scale, bounds


@triton.jit
def _decode_classic(code: Tile, m_scale: Tile, v_scale: Tile) -> tuple[Tile, Tile]:
    signed = _float((code & 15) | 0x4B000000) - (2.0**23 + 7)
    rank = tl.abs(signed)
    # Magnitudes 0 to 3 lie on a cubic, and 4 to 7 on a line.
    cubic = rank * tl.fma(tl.fma(rank, -0.0035 / 6, 0.0125), rank, -0.0385 / 6)
    level = tl.minimum(tl.maximum(cubic, tl.fma(rank, 0.225, -0.6875)), 1.0)
    sixteenths = _float((code & 0xF0) | 0x49000000) - (2.0**19 - 1)
    return _with_sign(level, signed) * m_scale, sixteenths * (_float(v_scale) * (1 / 16))


@triton.jit
def _encode_classic(m: Tile, v: Tile) -> tuple[Tile, Tile, Tile]:
    size = tl.abs(m)
    m_scale, v_scale = tl.maximum(_largest(size), SCALE_FLOOR), _largest(v)
    rate = 1 / m_scale
    rank = tl.minimum(
        tl.fma(size, rate * (1 / 0.01625), 0.5 - 0.00275 / 0.01625),
        tl.fma(size, rate * (1 / 0.09), 2.5 - 0.055 / 0.09),
    )
    rank = tl.minimum(rank, tl.minimum(tl.fma(size, rate * (1 / 0.225), 4.5 - 0.325 / 0.225), 7.0))
    m_code = tl.where(m > 0.94375 * m_scale, 8.0, _with_sign(rank, m)) + (2.0**23 + 7)
    v_code = tl.maximum(tl.fma(v, 16 / v_scale, 1.5 * 2.0**23 - 1), 1.5 * 2.0**23)
    return _bits(v_code) * 16 + _bits(m_code), m_scale, _bits(v_scale)


@triton.jit
def _update_blocks(
    param: Tile,
    grad: Tile,
    codes: Tile,
    scales: Tile,
    rule: Tile,
    seed: Tile,
    block: Tile,
    count: Tile,
    STORED: tl.constexpr,
    DTYPE: tl.constexpr,
    LOG: tl.constexpr,
    FOLDS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """A block is folded into rows, so that fewer threads share it and reductions take fewer shuffles."""
    block = block[:, None, None]
    row: tl.constexpr = BLOCK // FOLDS
    index = block * BLOCK + tl.arange(0, FOLDS)[None, :, None] * row + tl.arange(0, row)[None, None, :]
    inside, block_inside = None, None
    if not WHOLE:  # What lies past the end repeats the last element, which moves no extreme.
        inside, block_inside = index < count, block * BLOCK < count
        index, block = tl.minimum(index, count - 1), tl.minimum(block, (count - 1) // BLOCK)
    param = _pointers(param, index, STORED, 16 * WHOLE)
    codes = _pointers(codes, index, tl.uint8, 128 // STORED.primitive_bitwidth * WHOLE)
    scales = scales.to(tl.pointer_type(tl.int64)) + block
    raw = _widen(tl.load(_pointers(grad, index, STORED, 16 * WHOLE)), DTYPE)
    p, code = _widen(tl.load(param), DTYPE), tl.load(codes).to(tl.int32)
    pair = tl.load(scales)
    m_scale, v_scale = _float(pair.to(tl.int32)) * tl.load(rule + 2), (pair >> 32).to(tl.int32)

    if LOG:
        m, v = _decode_log(code, m_scale, v_scale)
    else:
        m, v = _decode_classic(code, m_scale, v_scale)
    p, m, v, inverse = _adamw(p, raw, m, v, rule)
    noise = _noise(seed, index)
    tl.store(param, _narrow(p, noise, DTYPE), inside)
    if LOG:
        code, m_scale, v_scale = _encode_log(m * inverse, v, noise)
    else:
        code, m_scale, v_scale = _encode_classic(m, v)
    tl.store(codes, code.to(tl.uint8), inside)
    tl.store(scales, _bits(m_scale).to(tl.int64) | (v_scale.to(tl.int64) << 32), block_inside)


@triton.jit(do_not_specialize=["rules_at"])
def adamw(
    table: Tile,
    rules_at: Tile,
    owners: Tile,
    DTYPE: tl.constexpr,
    LOG: tl.constexpr,
    BLOCKS: tl.constexpr,
    FOLDS: tl.constexpr,
) -> None:
    STORED: tl.constexpr = (
        tl.float32 if DTYPE == "float32" else tl.float16 if DTYPE == "float16" else tl.int16
    )
    width: tl.constexpr = STORED.primitive_bitwidth // 8
    row = table + tl.load(owners + tl.program_id(0)) * COLUMNS
    start = (tl.program_id(0) - tl.load(row + FIRST_TILE)) * (BLOCKS * BLOCK)
    count = tl.minimum(tl.load(row + COUNT) - start, BLOCKS * BLOCK).to(tl.int32)
    param, grad = tl.load(row + PARAM) + start * width, tl.load(row + GRAD) + start * width
    first, second = tl.load(row + FIRST), tl.load(row + SECOND)
    rule = (table + rules_at).to(tl.pointer_type(tl.float32)) + tl.load(row + RULE_INDEX) * RULE_WORDS
    seed = (_bits(tl.load(rule + 9)) + tl.load(row + SALT) + start * STRIDE).to(tl.uint32)

    at = 0
    if tl.load(row + IS_FP32) != 0:
        while at < count:
            index = at + tl.arange(0, EDGE_BLOCKS * BLOCK)
            inside = index < count
            p_at = _pointers(param, index, STORED, 0)
            m_at, v_at = (
                _pointers(first, start + index, tl.float32, 0),
                _pointers(second, start + index, tl.float32, 0),
            )
            raw = _widen(tl.load(_pointers(grad, index, STORED, 0), inside), DTYPE)
            m, v = tl.load(m_at, inside) * tl.load(rule + 2), tl.load(v_at, inside)
            p, m, v, _ = _adamw(_widen(tl.load(p_at, inside), DTYPE), raw, m, v, rule)
            tl.store(p_at, _narrow(p, _noise(seed, index), DTYPE), inside)
            tl.store(m_at, m, inside)
            tl.store(v_at, v, inside)
            at += EDGE_BLOCKS * BLOCK
    else:
        codes, scales = first + start, second + start // (BLOCK // 8)
        if count == BLOCKS * BLOCK and (param | grad | codes) & 15 == 0:
            tile = tl.arange(0, BLOCKS)
            _update_blocks(
                param, grad, codes, scales, rule, seed, tile, count, STORED, DTYPE, LOG, FOLDS, True
            )
        else:
            while at * BLOCK < count:
                few = at + tl.arange(0, EDGE_BLOCKS)
                _update_blocks(
                    param, grad, codes, scales, rule, seed, few, count, STORED, DTYPE, LOG, 1, False
                )
                at += EDGE_BLOCKS
