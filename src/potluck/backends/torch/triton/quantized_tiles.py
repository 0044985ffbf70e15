# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""Some tens of rows by a quantized weight on matrix units, unpacking it a tile at a time and never whole."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from potluck.backends.blocks import layout_of
from potluck.backends.torch.triton.blocks import first_column, levels_of, unpack_word

MOST_ROWS = 128  # Beyond these, it pays to unpack the weight once for the library's product.
_OUTPUTS, _STRIPS = 64, 4  # A block's rows of the weight, and strips of each at a time.
_WARPS, _STAGES = 4, 1
_BUSY = 1024  # Blocks that fill a large GPU. The sums are divided into parts until there are so many.


@triton.jit
def _element(word, BYTE: tl.constexpr, F: tl.constexpr, dtype: tl.constexpr):
    codes, scale, offset = word
    level, scale = levels_of(codes, tl.full((), BYTE, tl.uint32), scale, F)
    value = level * scale
    if F.offset_sign != 0:
        value += offset
    return value.to(dtype)


@triton.jit
def _four(a, b, c, d):
    """Along two new axes, in each thread's own registers. An `arange` would deal them to other threads."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def _word(rows, strip, RUN: tl.constexpr, WORD: tl.constexpr, F: tl.constexpr, dtype: tl.constexpr):
    word = unpack_word(rows, strip, RUN, WORD, F, True)
    return _four(
        _element(word, 0, F, dtype),
        _element(word, 1, F, dtype),
        _element(word, 2, F, dtype),
        _element(word, 3, F, dtype),
    )


@triton.jit(do_not_specialize=["tokens"])
def _tiles(
    x, units, blocks, bias, y, tokens, F: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr,
    PARTS: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, STRIPS: tl.constexpr,
):  # fmt: skip
    """y is [parts, tokens, outputs]. What may be absent is a tuple of one tensor or none."""
    ALL: tl.constexpr = WIDTH // 16 // F.stacked
    STEPS: tl.constexpr = (ALL + PARTS * STRIPS - 1) // (PARTS * STRIPS)
    dtype: tl.constexpr = x.dtype.element_ty
    part, outputs = tl.program_id(1), tl.program_id(2) * OUTPUTS + tl.arange(0, OUTPUTS)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    rows = blocks + tl.minimum(outputs, COUNT - 1).to(tl.int64)[None, :] * (WIDTH // F.size * F.nbytes)
    sums, k = tl.zeros((OUTPUTS, TOKENS), tl.float32), tl.arange(0, 16 * STRIPS)
    for step in range(STEPS):
        first = (part * STEPS + step) * STRIPS
        # Triton deals its threads along the first axis, so each unpacks whole strips.
        strip = tl.minimum(first + tl.arange(0, STRIPS), ALL - 1)[:, None]
        for run in tl.static_range(tl.constexpr(F.stacked)):
            weight = _four(
                _word(rows, strip, run, 0, F, dtype),
                _word(rows, strip, run, 1, F, dtype),
                _word(rows, strip, run, 2, F, dtype),
                _word(rows, strip, run, 3, F, dtype),
            )
            weight = tl.reshape(tl.permute(weight, 1, 0, 4, 5, 2, 3), OUTPUTS, 16 * STRIPS)
            columns = first_column(first + k // 16, run, F) + k % 16
            columns = tl.max_contiguous(tl.multiple_of(columns, 16), 16)
            inside = (token < tokens)[None, :] & (first * 16 + k < ALL * 16)[:, None]
            sums = tl.dot(weight, tl.load(x + token[None, :] * WIDTH + columns[:, None], inside, 0.0), sums)
    if len(units):
        sums *= tl.load(units[0] + token, token < tokens)[None, :]
    if len(bias):
        sums += tl.load(bias[0] + outputs, (outputs < COUNT) & (part == 0), 0.0).to(tl.float32)[:, None]
    places = (part * tokens + token)[None, :] * COUNT + outputs[:, None]
    tl.store(y + places, sums, (token < tokens)[None, :] & (outputs < COUNT)[:, None])


def multiply(
    y: Tensor, x: Tensor, units: Tensor | None, blocks: Tensor, bias: Tensor | None, form: str
) -> None:
    """Fills y. x has 16 bits, and each row of it stands for `units` times as much. All are contiguous."""
    (tokens, width), count, layout = x.shape, len(blocks), layout_of(form)
    together, tiles = min(max(triton.next_power_of_2(tokens), 16), 64), triton.cdiv(count, _OUTPUTS)
    # The parts then take no more memory than the unpacked weight would, which a plan counts.
    parts = triton.next_power_of_2(max(min(_BUSY // tiles, width // (2 * MOST_ROWS)), 1) + 1) // 2
    sums = y if parts == 1 else y.new_empty(parts, tokens, count, dtype=torch.float32)
    scaled, biased = (() if each is None else (each.contiguous(),) for each in (units, bias))
    _tiles[triton.cdiv(tokens, together), parts, tiles](
        *(x, scaled, blocks, biased, sums, tokens, layout, count, width, parts, together, _OUTPUTS, _STRIPS),
        num_warps=_WARPS,
        num_stages=_STAGES,
    )
    if parts > 1 and y.dtype == sums.dtype:
        torch.sum(sums, 0, out=y)
    elif parts > 1:
        y.copy_(sums.sum(0))
