# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""Triton kernels for decoding, where each of torch's small kernels costs more to start than to run.

They compute in fp32. Their reference is the operations that `torch_fusion` replaces with them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

Tensor = torch.Tensor
_ROWS, _COLUMNS = 2, 2048  # A matvec's tile, from a sweep on an H200.


@triton.jit
def _products(x, norm, eps, weight, bias, rows, count, width: tl.constexpr, BLOCK: tl.constexpr):
    sums = tl.zeros((rows.shape[0], BLOCK), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    starts = weight + tl.minimum(rows, count - 1).to(tl.int64)[:, None] * width
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside = columns < width
        weights = tl.load(starts + columns[None, :], inside[None, :], 0.0).to(tl.float32)
        part = tl.load(x + columns, inside, 0.0).to(tl.float32)
        if norm is not None:
            squares += part * part
            part *= tl.load(norm + columns, inside, 0.0).to(tl.float32)
        sums += weights * part[None, :]
    y = tl.sum(sums, 1)
    if norm is not None:
        y *= tl.rsqrt(tl.sum(squares, 0) / width + eps)
    if bias is not None:
        y += tl.load(bias + rows, rows < count, 0.0).to(tl.float32)
    return y


@triton.jit(do_not_specialize=["n0", "n1", "n2"])
def _matvec(
    x,
    norm,
    eps,
    width: tl.constexpr,
    w0,
    b0,
    y0,
    n0,
    w1,
    b1,
    y1,
    n1,
    w2,
    b2,
    y2,
    n2,
    residual,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Blocks take the rows of each weight in turn. A second weight with no output is gated by the first."""
    block, second = tl.program_id(0), tl.cdiv(n0, ROWS)
    third = second + tl.cdiv(n1, ROWS)
    if block < second:
        rows = block * ROWS + tl.arange(0, ROWS)
        y = _products(x, norm, eps, w0, b0, rows, n0, width, BLOCK)
        if w1 is not None and y1 is None:
            y = y * tl.sigmoid(y) * _products(x, norm, eps, w1, b1, rows, n0, width, BLOCK)
        if residual is not None:
            y += tl.load(residual + rows, rows < n0, 0.0).to(tl.float32)
        tl.store(y0 + rows, y, rows < n0)
    elif block < third:
        if y1 is not None:
            rows = (block - second) * ROWS + tl.arange(0, ROWS)
            tl.store(y1 + rows, _products(x, norm, eps, w1, b1, rows, n1, width, BLOCK), rows < n1)
    elif y2 is not None:
        rows = (block - third) * ROWS + tl.arange(0, ROWS)
        tl.store(y2 + rows, _products(x, norm, eps, w2, b2, rows, n2, width, BLOCK), rows < n2)


def matvec(
    x: Tensor,
    norm: tuple[Tensor, float] | None,
    layers: Sequence[tuple[Tensor, Tensor | None]],
    gated: bool,
    residual: Tensor | None,
    out: Tensor | None = None,
) -> list[Tensor]:
    """Up to three linear layers of one row, after an RMS norm. `gated` gives `silu(first) * second`."""
    width, counts = x.shape[-1], [len(weight) for weight, _ in layers[: 1 if gated else 3]]
    results = [x.new_empty(*x.shape[:-1], count) for count in counts] if out is None else [out]
    arguments: list[Any] = [None, None, None, 0] * 3
    for i, (weight, bias) in enumerate(layers):
        arguments[4 * i : 4 * i + 2] = weight.contiguous(), _dense(bias)
    for i, result in enumerate(results):
        arguments[4 * i + 2 : 4 * i + 4] = result, counts[i]
    scale, eps = norm or (None, 0.0)
    options = {"ROWS": _ROWS, "BLOCK": min(_COLUMNS, triton.next_power_of_2(width))}
    blocks = sum(triton.cdiv(count, _ROWS) for count in counts)
    _matvec[(blocks,)](x.contiguous(), _dense(scale), eps, width, *arguments, _dense(residual), **options)
    return results


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@triton.jit(do_not_specialize=["count", "heads", "length"])
def _rotary(
    x,
    cos,
    sin,
    y,
    x_strides,
    cos_strides,
    sin_strides,
    count,
    heads,
    length,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, column, row = index < count, index % WIDTH, index // WIDTH
    at = (row // (heads * length), row // length % heads, row % length)
    low = column < WIDTH // 2
    own = _element(x, x_strides, at, column, inside)
    other = _element(x, x_strides, at, tl.where(low, column + WIDTH // 2, column - WIDTH // 2), inside)
    result = own * _element(cos, cos_strides, at, column, inside)
    result += tl.where(low, -other, other) * _element(sin, sin_strides, at, column, inside)
    tl.store(y + index, result, inside)


@triton.jit
def _element(tensor, strides, at, column, inside):
    offset = (
        at[0].to(tl.int64) * strides[0] + at[1].to(tl.int64) * strides[1] + at[2].to(tl.int64) * strides[2]
    )
    return tl.load(tensor + offset + column * strides[3], inside, 0.0).to(tl.float32)


def rotary(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor | None = None) -> list[Tensor]:
    """`x * cos + cat([-second half, first half]) * sin`, over the last of four axes."""
    y, block = x.new_empty(x.shape) if out is None else out, 256
    strides = [tensor.expand(x.shape).stride() for tensor in (x, cos, sin)]
    grid = (triton.cdiv(x.numel(), block),)
    _rotary[grid](x, cos, sin, y, *strides, x.numel(), *x.shape[1:3], WIDTH=x.shape[3], BLOCK=block)
    return [y]
