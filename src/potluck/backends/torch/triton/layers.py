# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""Triton kernels that each do the work of several of torch's, to save launches and passes over memory.

They compute in fp32. Their reference is the operations that `fusion` replaces with them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from potluck.backends.torch.triton.vectors import address, load_vectors, store_vectors, strided

Tensor = torch.Tensor
_ROWS, _COLUMNS = 2, 2048  # A matvec's tile, from a sweep on an H200.
_ELEMENTS = 2048  # For each block of the other kernels.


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


@triton.jit
def _gate(gate, up, y, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    zero, blocks = tl.full((), 0, tl.int32), tl.cdiv(WIDTH, BLOCK)
    row, columns = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(address(gate, zero, zero, row, WIDTH) + columns, columns < WIDTH, 0.0).to(tl.float32)
    factor = tl.load(address(up, zero, zero, row, WIDTH) + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(y + row * WIDTH + columns, x * tl.sigmoid(x) * factor, columns < WIDTH)


def silu_times(gate: Tensor, up: Tensor, out: Tensor | None = None) -> list[Tensor]:
    y, width = gate.new_empty(gate.shape) if out is None else out, gate.shape[-1]
    rows = [strided(x.reshape(1, 1, -1, width)) for x in (gate, up)]
    _gate[(y.numel() // width * triton.cdiv(width, _ELEMENTS),)](*rows, y, WIDTH=width, BLOCK=_ELEMENTS)
    return [y]


@triton.jit
def _move(job, row, batches, tokens, DEPTH: tl.constexpr):
    x, y, angles, slots, heads = job[0], job[1], job[2], job[3], job[4] // 16
    batch, head, token = row // heads // tokens, row % heads, row // heads % tokens
    wanted, slot = batch < batches, token
    if len(slots):
        slot = tl.load(slots[0] + token, wanted, 0)
        wanted &= (slot >= 0) & (slot < slots[1] // 16)
    source, target = address(x, batch, head, token, DEPTH), address(y, batch, head, slot, DEPTH)
    if len(angles):
        HALF: tl.constexpr = DEPTH // 2
        cos, sin = (
            address(angles[0], batch, head, token, DEPTH),
            address(angles[1], batch, head, token, DEPTH),
        )
        low = load_vectors(source, wanted, HALF).to(tl.float32)
        high = load_vectors(source + HALF, wanted, HALF).to(tl.float32)
        first = low * load_vectors(cos, wanted, HALF) - high * load_vectors(sin, wanted, HALF)
        second = high * load_vectors(cos + HALF, wanted, HALF) + low * load_vectors(sin + HALF, wanted, HALF)
        store_vectors(target, first, wanted, HALF)
        store_vectors(target + HALF, second, wanted, HALF)
    else:
        store_vectors(target, load_vectors(source, wanted, DEPTH), wanted, DEPTH)


@triton.jit(do_not_specialize=["batches", "tokens"])
def _rotate_and_store(jobs, batches, tokens, DEPTHS: tl.constexpr, ROWS: tl.constexpr):
    """Blocks take the vectors of each job in turn."""
    block = tl.program_id(0)
    for i in tl.static_range(len(jobs)):
        blocks = tl.cdiv(batches * tokens * (jobs[i][4] // 16), ROWS)
        if (block >= 0) & (block < blocks):
            _move(jobs[i], block * ROWS + tl.arange(0, ROWS), batches, tokens, DEPTHS[i])
        block -= blocks


def rotate_and_store(*jobs: Sequence[Any], out: Tensor | None = None) -> list[Tensor]:
    """Each job is `(x, cos, sin, cache, slots)`. The `x` differ only in their heads and depths.

    With `cos`, `x` becomes `x * cos + cat([-second half, first half]) * sin`. Then it is written to the
    `slots` of the `cache`, or without one, returned.
    """
    arguments, results = [], []
    for x, cos, sin, cache, slots in jobs:
        if cache is None:
            results.append(cache := x.new_empty(x.shape) if out is None else out)
        angles = () if cos is None else (strided(cos.expand(x.shape)), strided(sin.expand(x.shape)))
        # Sizes in a tuple are scaled as strides are, for the same reason.
        places = () if slots is None else (slots.contiguous(), cache.shape[2] * 16)
        arguments.append((strided(x), strided(cache), angles, places, x.shape[1] * 16))
    batches, heads, tokens, depths = zip(*(job[0].shape for job in jobs), strict=True)
    rows = max(1, _ELEMENTS // triton.next_power_of_2(max(depths)))
    blocks = sum(triton.cdiv(batches[0] * tokens[0] * count, rows) for count in heads)
    _rotate_and_store[(blocks,)](tuple(arguments), batches[0], tokens[0], depths, rows)
    return results
