"""The update as one Triton kernel, for NVIDIA and AMD. It follows reference.py.

A program updates a tile of ROUNDS times BLOCKS blocks, and finds its tensor in work.py's table.
The tricks of arithmetic are those of csrc/update.h, which explains them.
"""

import triton
import triton.language as tl

from potluck.optim import codecs, noise, work
from potluck.optim.kernels.triton_bytes import (
    Tile,
    from_high_half,
    from_lane,
    half_under,
    join_codes,
    lane,
    split_codes,
    to_high_half,
)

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
def _widen(stored: Tile, DTYPE: tl.constexpr, PTX: tl.constexpr) -> Tile:
    if DTYPE == "bfloat16":
        return _float(to_high_half(stored, PTX))
    else:
        return stored.to(tl.float32)


@triton.jit
def _narrow(p: Tile, noise: Tile, DTYPE: tl.constexpr, PTX: tl.constexpr) -> Tile:
    # NVIDIA's NaN has every bit but the sign set, and noise would carry it over to zero.
    if DTYPE == "bfloat16":
        low = half_under(noise, 0, 0x4300, PTX) - 0x43000000  # The log format needs that word anyway.
        return from_high_half(tl.minimum(_bits(p), 0x7FC00000) + low, PTX)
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
def _read_rule(at: Tile) -> tl.tuple:
    lr = tl.load(at)
    decay, minus_rate = tl.fma(-lr, tl.load(at + 1), 1.0), -lr * tl.load(at + 6)
    beta1, gain1, beta2, gain2 = tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)
    return decay, minus_rate, beta1, gain1, beta2, gain2, tl.load(at + 7), tl.load(at + 8)


@triton.jit
def _adamw(p: Tile, raw: Tile, decayed_m: Tile, v: Tile, rule: tl.tuple) -> tuple[Tile, Tile, Tile, Tile]:
    """The new p, m, v and m / sqrt(v)."""
    decay, minus_rate, _, gain1, beta2, gain2, unbias2, eps = rule
    g = tl.where(tl.abs(raw) < GRADIENT_LIMIT, raw, 0.0)
    m = tl.fma(g, gain1, decayed_m)
    v = tl.maximum(beta2 * v + gain2 * g * g, V_FLOOR)
    inverse = tl.rsqrt(v)
    u, divisor = m * inverse, tl.fma(inverse, eps, unbias2)
    direction = u * tl.rsqrt(divisor * divisor)  # two instructions, where a division is eight
    p = tl.fma(direction, minus_rate, p * decay)
    return tl.fma(raw, 0.0, p), m, v, u


@triton.jit
def _largest(x: Tile) -> Tile:
    return tl.max(tl.max(x, 1, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _spacing(bounds: Tile) -> Tile:
    return tl.maximum((((bounds & -65536) - (bounds << 16)).to(tl.uint32) // 15).to(tl.int32), 1)


@triton.jit
def _decode_log(codes: Tile, m_scale: Tile, bounds: Tile, PTX: tl.constexpr) -> tuple[Tile, Tile]:
    m_code, v_code = split_codes(codes, 0x4B, 0, PTX)
    v = _float((bounds & -65536) + v_code * -_spacing(bounds))
    return (_float(m_code) - (2.0**23 + 7)) * (m_scale * (1 / 7)) * tl.sqrt(v), v


@triton.jit
def _encode_log(u: Tile, v: Tile, noise: Tile, PTX: tl.constexpr) -> tuple[Tile, Tile, Tile]:
    scale = tl.maximum(_largest(tl.abs(u)), SCALE_FLOOR)
    top = (_largest(_bits(v)) + 65535) & -65536
    least = tl.min(tl.min(_bits(v), 1, keep_dims=True), 2, keep_dims=True)
    bounds = top | (tl.maximum(least, top - LOG_RANGE) >> 16)
    m_code = tl.fma(u, 7 / scale, _float(half_under(noise, 1, 0x4307, PTX)))
    v_rate = 1 / _spacing(bounds).to(tl.float32)
    v_code = tl.fma((top - _bits(v)).to(tl.float32), v_rate, _float(half_under(noise, 0, 0x4300, PTX)))
    return join_codes(_bits(m_code), _bits(tl.minimum(v_code, 143.0)), 2, PTX), scale, bounds


@triton.jit
def _classic_level(signed: Tile) -> Tile:
    """The value of m's code less 7. Magnitudes 0 to 3 lie on a cubic, and 4 to 7 on a line."""
    rank = tl.abs(signed)
    cubic = rank * tl.fma(tl.fma(rank, -0.0035 / 6, 0.0125), rank, -0.0385 / 6)
    return _with_sign(tl.minimum(tl.maximum(cubic, tl.fma(rank, 0.225, -0.6875)), 1.0), signed)


@triton.jit
def _decode_classic(codes: Tile, m_scale: Tile, v_scale: Tile, PTX: tl.constexpr) -> tuple[Tile, Tile]:
    m_code, v_code = split_codes(codes, 0x4B, 0x4B, PTX)
    if PTX:  # A warp's lanes serve as a table.
        level = from_lane(_classic_level(lane(codes).to(tl.float32) - 7), m_code)
    else:
        level = _classic_level(_float(m_code) - (2.0**23 + 7))
    return level * m_scale, (_float(v_code) - (2.0**23 - 1)) * (_float(v_scale) * (1 / 16))


@triton.jit
def _encode_classic(m: Tile, v: Tile, PTX: tl.constexpr) -> tuple[Tile, Tile, Tile]:
    size = tl.abs(m)
    m_scale, v_scale = tl.maximum(_largest(size), SCALE_FLOOR), _float(_largest(_bits(v)))
    rate = 1 / m_scale
    rank = tl.minimum(
        tl.fma(size, rate * (1 / 0.01625), 0.5 - 0.00275 / 0.01625),
        tl.fma(size, rate * (1 / 0.09), 2.5 - 0.055 / 0.09),
    )
    rank = tl.minimum(rank, tl.fma(size, rate * (1 / 0.225), 4.5 - 0.325 / 0.225))
    steep = tl.fma(m, rate * (15.5 / 0.94375), 2.0**23 - 1)  # Rounds to 15 where 1 is the nearest value.
    m_code = tl.maximum(tl.maximum(_bits(_with_sign(rank, m) + (2.0**23 + 7)), _bits(steep)), 0x4B000000)
    v_code = tl.maximum(tl.fma(v, 16 / v_scale, 1.5 * 2.0**23 - 1), 1.5 * 2.0**23)
    return join_codes(m_code, _bits(v_code), 0, PTX), m_scale, _bits(v_scale)


@triton.jit
def _update_blocks(
    param: Tile,
    grad: Tile,
    codes: Tile,
    scales: Tile,
    rule: tl.tuple,
    seed: Tile,
    block: Tile,
    count: Tile,
    STORED: tl.constexpr,
    DTYPE: tl.constexpr,
    LOG: tl.constexpr,
    FOLDS: tl.constexpr,
    WHOLE: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """A block is folded into rows, so that fewer threads share it and reductions take fewer shuffles."""
    block = block[:, None, None]
    row: tl.constexpr = BLOCK // FOLDS
    index = block * BLOCK + tl.arange(0, FOLDS)[None, :, None] * row + tl.arange(0, row)[None, None, :]
    inside, block_inside = None, None
    if not WHOLE:  # What lies past the end repeats the last element, which keeps the block's extremes.
        inside, block_inside = index < count, block * BLOCK < count
        index, block = tl.minimum(index, count - 1), tl.minimum(block, (count - 1) // BLOCK)
    param = _pointers(param, index, STORED, 16 * WHOLE)
    codes = _pointers(codes, index, tl.uint8, 128 // STORED.primitive_bitwidth * WHOLE)
    scales = scales.to(tl.pointer_type(tl.int64)) + block
    raw = _widen(tl.load(_pointers(grad, index, STORED, 16 * WHOLE)), DTYPE, PTX)
    p, code = _widen(tl.load(param), DTYPE, PTX), tl.load(codes)
    pair = tl.load(scales)
    m_scale, v_scale = _float(pair.to(tl.int32)) * rule[2], (pair >> 32).to(tl.int32)

    if LOG:
        m, v = _decode_log(code, m_scale, v_scale, PTX)
    else:
        m, v = _decode_classic(code, m_scale, v_scale, PTX)
    p, m, v, u = _adamw(p, raw, m, v, rule)
    noise = _noise(seed, index)
    tl.store(param, _narrow(p, noise, DTYPE, PTX), inside)
    if LOG:
        code, m_scale, v_scale = _encode_log(u, v, noise, PTX)
    else:
        code, m_scale, v_scale = _encode_classic(m, v, PTX)
    tl.store(codes, code, inside)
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
    ROUNDS: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    STORED: tl.constexpr = (
        tl.float32 if DTYPE == "float32" else tl.float16 if DTYPE == "float16" else tl.int16
    )
    width: tl.constexpr = STORED.primitive_bitwidth // 8
    row = table + tl.load(owners + tl.program_id(0)) * COLUMNS
    start = (tl.program_id(0) - tl.load(row + FIRST_TILE)) * (ROUNDS * BLOCKS * BLOCK)
    count = tl.minimum(tl.load(row + COUNT) - start, ROUNDS * BLOCKS * BLOCK).to(tl.int32)
    param, grad = tl.load(row + PARAM) + start * width, tl.load(row + GRAD) + start * width
    first, second = tl.load(row + FIRST), tl.load(row + SECOND)
    rule_at = (table + rules_at).to(tl.pointer_type(tl.float32)) + tl.load(row + RULE_INDEX) * RULE_WORDS
    rule = _read_rule(rule_at)
    seed = (_bits(tl.load(rule_at + 9)) + tl.load(row + SALT) + start * STRIDE).to(tl.uint32)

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
            raw = _widen(tl.load(_pointers(grad, index, STORED, 0), inside), DTYPE, False)
            m, v = tl.load(m_at, inside) * rule[2], tl.load(v_at, inside)
            p, m, v, _ = _adamw(_widen(tl.load(p_at, inside), DTYPE, False), raw, m, v, rule)
            tl.store(p_at, _narrow(p, _noise(seed, index), DTYPE, False), inside)
            tl.store(m_at, m, inside)
            tl.store(v_at, v, inside)
            at += EDGE_BLOCKS * BLOCK
    else:
        codes, scales = first + start, second + start // (BLOCK // 8)
        if (param | grad | codes) & 15 == 0:
            at = count // (BLOCKS * BLOCK) * BLOCKS
        # Triton fetches later rounds into shared memory while this one computes.
        for first_block in tl.range(0, at, BLOCKS, num_stages=STAGES):
            many = first_block + tl.arange(0, BLOCKS)
            _update_blocks(
                param, grad, codes, scales, rule, seed, many, count, STORED, DTYPE, LOG, FOLDS, True, PTX
            )
        while at * BLOCK < count:
            few = at + tl.arange(0, EDGE_BLOCKS)
            _update_blocks(
                param, grad, codes, scales, rule, seed, few, count, STORED, DTYPE, LOG, 1, False, False
            )
            at += EDGE_BLOCKS
