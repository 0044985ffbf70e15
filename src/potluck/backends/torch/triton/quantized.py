# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""Layers with quantized weights. Few rows unpack in registers. For many, a layer is unpacked into scratch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from potluck.backends.blocks import FEW_ROWS, FEW_ROWS_AN_EXPERT, columns_at_once, layout_of, outputs_at_once
from potluck.backends.torch.cuda_quantized import unpacked_dtype
from potluck.backends.torch.products import product
from potluck.backends.torch.triton import experts as triton_experts
from potluck.backends.torch.triton import quantized_tiles
from potluck.backends.torch.triton.blocks import first_column, unpack
from potluck.weights.formats import FORMATS

# A matvec's tile. Each thread takes one strip at a time, of all of the tile's rows of the weight.
_OUTPUTS, _MOST_WARPS = 4, 4
_TOKENS = 4  # Rows of the input, where there are several.
_WORDS = 512  # For each block of the kernel that unpacks.


@triton.jit(do_not_specialize=["words", "gap"])
def _dequantize(blocks, y, words, gap, F: tl.constexpr, BLOCK: tl.constexpr):
    """Unpacks stretches of so many words of codes, which start `gap` blocks apart."""
    stretch = tl.program_id(1).to(tl.int64)
    word = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    strip, row = tl.minimum(word // 4, words // 4 - 1), blocks + stretch * gap * F.nbytes
    y += stretch * words * (4 * F.stacked)
    for run in tl.static_range(tl.constexpr(F.stacked)):
        levels, scale, offset = unpack(row, strip, run, word % 4, F, False)
        values = levels * scale[:, None]
        if F.offset_sign != 0:
            values += offset[:, None]
        columns = (first_column(strip, run, F) + word % 4 * 4)[:, None] + tl.arange(0, 4)
        tl.store(y + columns, values, (word < words)[:, None])


@triton.jit
def _products(
    source, blocks, bias, outputs, count, F: tl.constexpr, WIDTH: tl.constexpr, STRIPS: tl.constexpr
):
    """[tokens, outputs]. Tensors on the way have the axes [strips, tokens, outputs, 4].

    Triton deals its threads along the first axis, so each has a strip and all else is in its registers.
    """
    x, norm, eps = source
    ALL: tl.constexpr = WIDTH // 16 // F.stacked
    rows = blocks + tl.minimum(outputs, count - 1).to(tl.int64)[None, None, :] * (WIDTH // F.size * F.nbytes)
    sums = tl.zeros((STRIPS, x.shape[0], outputs.shape[0]), tl.float32)
    squares = tl.zeros((STRIPS, x.shape[0], 1), tl.float32)
    for first in range(0, ALL, STRIPS):
        wanted = first + tl.arange(0, STRIPS)[:, None, None]
        strip = tl.minimum(wanted, ALL - 1)
        for run in tl.static_range(tl.constexpr(F.stacked)):
            dots, totals = tl.zeros_like(sums), tl.zeros_like(squares)
            for word in tl.static_range(4):
                columns = first_column(strip, run, F)[:, :, :, None] + (4 * word + tl.arange(0, 4))
                inside = (wanted < ALL)[:, :, :, None]
                part = tl.load(x[None, :, None, None] + columns, inside, 0.0).to(tl.float32)
                if len(norm):
                    squares += tl.sum(part * part, 3)
                    part *= tl.load(norm[0] + columns).to(tl.float32)
                levels, scale, offset = unpack(rows, strip, run, word, F, True)
                dots += tl.sum(levels * part, 3)
                totals += tl.sum(part, 3)
            sums += dots * scale
            if F.offset_sign != 0:
                sums += totals * offset
    y = tl.sum(sums, 0)
    if len(norm):
        y *= tl.rsqrt(tl.sum(squares, 0) / WIDTH + eps)
    if len(bias):
        y += tl.load(bias[0] + outputs, outputs < count, 0.0).to(tl.float32)[None, :]
    return y


@triton.jit(do_not_specialize=["tokens"])
def _matvec(
    x, norm, eps, tokens, layers, results, residual, experts, F0: tl.constexpr, F1: tl.constexpr,
    F2: tl.constexpr, COUNTS: tl.constexpr, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr, STRIPS: tl.constexpr,
):  # fmt: skip
    """Blocks take the outputs of each layer in turn. A second layer with no result is gated by the first.

    What may be absent is a tuple of one tensor or none. Blocks that read the same weights are neighbours.
    """
    tiles = tl.cdiv(tokens, TOKENS)
    block, token = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TOKENS + tl.arange(0, TOKENS)
    source = x + tl.minimum(token, tokens - 1) * WIDTH, norm, eps
    for i in tl.static_range(len(results)):
        if (block >= 0) & (block < tl.cdiv(COUNTS[i], OUTPUTS)):
            outputs, blocks = block * OUTPUTS + tl.arange(0, OUTPUTS), layers[i][0]
            if len(experts):
                expert = (
                    tl.load(experts[0] + tl.program_id(0) % tiles).to(tl.int64) % EXPERTS + EXPERTS
                ) % EXPERTS
                blocks += expert * COUNTS[0] * (WIDTH // F0.size * F0.nbytes)
            y = _products(
                source,
                blocks,
                layers[i][1],
                outputs,
                COUNTS[i],
                F0 if i == 0 else F1 if i == 1 else F2,
                WIDTH,
                STRIPS,
            )
            if len(layers) > len(results):
                y *= tl.sigmoid(y) * _products(
                    source, layers[1][0], layers[1][1], outputs, COUNTS[1], F1, WIDTH, STRIPS
                )
            places = token[:, None] * COUNTS[i] + outputs[None, :]
            real = (token < tokens)[:, None] & (outputs < COUNTS[i])[None, :]
            if len(residual):
                y += tl.load(residual[0] + places, real, 0.0).to(tl.float32)
            tl.store(results[i] + places, y, real)
        block -= tl.cdiv(COUNTS[i], OUTPUTS)


@triton.jit
def _to_fp16(x, y, units, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Scales each row to fit. Its unit is what 1 then stands for."""
    start, largest = tl.program_id(0).to(tl.int64) * WIDTH, tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.abs(tl.load(x + start + columns, columns < WIDTH, 0.0)))
    unit = tl.maximum(tl.max(largest, 0) * 2.0**-15, 2.0**-126)
    tl.store(units + tl.program_id(0), unit)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        tl.store(y + start + columns, tl.load(x + start + columns, columns < WIDTH) / unit, columns < WIDTH)


def _aligned(blocks: Tensor) -> Tensor:
    """Weights already are."""
    if blocks.is_contiguous() and blocks.data_ptr() % 16 == 0:
        return blocks
    return blocks.clone(memory_format=torch.contiguous_format)


def _optional(tensor: Tensor | None) -> tuple[Tensor, ...]:
    return () if tensor is None else (tensor.contiguous(),)


def _unpack_into(y: Tensor, blocks: Tensor, format: str) -> None:
    """Both are [stretches, rows, ...]. The blocks are dense, but for gaps between the stretches."""
    layout = layout_of(format)
    words = y[0].numel() // (4 * layout.stacked)
    grid = triton.cdiv(words, _WORDS), len(y)
    _dequantize[grid](blocks, y, words, blocks.stride(0) // layout.nbytes, layout, _WORDS)


def dequantize(blocks: Tensor, format: str, dtype: torch.dtype, out: Tensor | None = None) -> list[Tensor]:
    shape = *blocks.shape[:-1], FORMATS[format].columns(blocks.shape[-1])
    y = blocks.new_empty(shape, dtype=dtype) if out is None else out
    _unpack_into(y[None], _aligned(blocks)[None], format)
    return [y]


def matvec(
    x: Tensor,
    norm: tuple[Tensor, float] | None,
    layers: Sequence[tuple[Tensor, Tensor | None, str]],
    gated: bool,
    residual: Tensor | None,
    experts: Tensor | None = None,
    out: Tensor | None = None,
) -> list[Tensor]:
    """As `triton.layers.matvec`, for a few rows. A layer is its blocks, its bias and its format."""
    width, counts = x.shape[-1], tuple(blocks.shape[-2] for blocks, _, _ in layers)
    made = counts[: 1 if gated else 3]
    results = [x.new_empty(*x.shape[:-1], count) for count in made] if out is None else [out]
    layouts: list[Any] = [*(layout_of(format) for _, _, format in layers), None, None]
    tokens, (scale, eps) = x.numel() // width, norm or (None, 0.0)
    together = _TOKENS if tokens > 1 and experts is None else 1
    warps = min(_MOST_WARPS, triton.next_power_of_2(triton.cdiv(width, 32 * 16 * layouts[0].stacked)))
    blocks = triton.cdiv(tokens, together) * sum(triton.cdiv(count, _OUTPUTS) for count in made)
    _matvec[(blocks,)](
        x.contiguous(),
        _optional(scale),
        eps,
        tokens,
        tuple((_aligned(weight), _optional(bias)) for weight, bias, _ in layers),
        tuple(results),
        _optional(residual),
        _optional(experts),
        *layouts[:3],
        counts,
        0 if experts is None else len(layers[0][0]),
        width,
        together,
        _OUTPUTS,
        32 * warps,
        num_warps=warps,
    )
    return results


def quantized_linear(
    x: Tensor, blocks: Tensor, bias: Tensor | None, format: str, exact: bool, out: Tensor | None = None
) -> list[Tensor]:
    """For more rows than `few_rows`."""

    def multiply(rows: Tensor, weight: Tensor) -> Tensor:
        if rows.dtype == x.dtype:
            return torch.mm(rows, weight[0].T)
        return torch.mm(rows, weight[0].T, out_dtype=torch.float32)

    y = x.new_empty(*x.shape[:-1], len(blocks)) if out is None else out
    if not exact and x.numel() <= quantized_tiles.MOST_ROWS * x.shape[-1] and _has_matrix_units(x.device):
        rows, units = _narrowed(x.reshape(-1, x.shape[-1]).contiguous(), exact)
        quantized_tiles.multiply(y.view(-1, len(blocks)), rows, units, _aligned(blocks), bias, format)
        return [y]
    if not exact and x.numel() <= FEW_ROWS * x.shape[-1]:
        return matvec(x, None, [(blocks, bias, format)], False, None, None, y)
    if x.ndim == 2 and _in_one_product(x, blocks, exact):
        weight = dequantize(blocks, format, x.dtype)[0].T
        return [
            torch.mm(x, weight, out=y) if bias is None else torch.addmm(bias.to(x.dtype), x, weight, out=y)
        ]
    _in_pieces(
        y.view(-1, len(blocks)), x.reshape(-1, x.shape[-1]), blocks[None], bias, format, exact, multiply
    )
    return [y]


@functools.cache
def _has_matrix_units(device: torch.device) -> bool:
    """That Triton uses: NVIDIA's since Ampere. The interpreter counts as such a card."""
    return device.type == "cpu" or (
        not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def _narrowed(x: Tensor, exact: bool) -> tuple[Tensor, Tensor | None]:
    """Rows in the dtype to multiply in, and what 1 stands for in each, if they were scaled."""
    if (dtype := unpacked_dtype(x.dtype, exact)) == x.dtype:
        return x, None
    (rows, width), narrow, units = x.shape, x.new_empty(x.shape, dtype=dtype), x.new_empty(len(x), 1)
    _to_fp16[(rows,)](x.contiguous(), narrow, units, width, min(4096, triton.next_power_of_2(width)))
    return narrow, units


def _in_one_product(x: Tensor, blocks: Tensor, exact: bool) -> bool:
    """Whether the library's product can write the result itself, which spares a pass over it."""
    whole = outputs_at_once(len(blocks), x.shape[-1] * x.dtype.itemsize) == len(blocks)
    return whole and unpacked_dtype(x.dtype, exact) == x.dtype


def quantized_linear_backward(
    grad: Tensor, blocks: Tensor, format: str, out: Tensor | None = None
) -> list[Tensor]:
    """The sums of a weight that takes several turns in the scratch are added in fp32."""
    outputs, width = len(blocks), FORMATS[format].columns(blocks.shape[1])
    step = outputs_at_once(outputs, width * grad.dtype.itemsize)
    if step == outputs:
        return [torch.mm(grad, dequantize(blocks, format, grad.dtype)[0], out=out)]
    total = grad.new_zeros(len(grad), width, dtype=torch.float32)
    for part, piece in zip(grad.split(step, 1), blocks.split(step), strict=True):
        total += product(part, dequantize(piece, format, grad.dtype)[0])
    return [total.to(grad.dtype) if out is None else out.copy_(total)]


def quantized_expert_linear(
    x: Tensor, blocks: Tensor, experts: Tensor, format: str, exact: bool, out: Tensor | None = None
) -> list[Tensor]:
    if len(x) <= FEW_ROWS_AN_EXPERT * len(blocks):
        return matvec(x, None, [(blocks, None, format)], False, None, experts, out)

    def multiply(rows: Tensor, weight: Tensor) -> Tensor:
        return triton_experts.expert_linear(rows, weight, experts, x.new_empty(len(x), weight.shape[1]))[0]

    y = x.new_empty(len(x), blocks.shape[1]) if out is None else out
    _in_pieces(y, x, blocks, None, format, exact, multiply)
    return [y]


def quantized_expert_linear_backward(
    grad: Tensor, blocks: Tensor, experts: Tensor, format: str, out: Tensor | None = None
) -> list[Tensor]:
    """Some columns of all the experts at a time, so that each sum is made whole."""
    form, (count, outputs, row_bytes) = FORMATS[format], blocks.shape
    width = form.columns(row_bytes)
    step = columns_at_once(format, width, count * outputs * grad.dtype.itemsize)
    y = grad.new_empty(len(grad), width) if out is None else out
    for own, piece in zip(y.split(step, 1), blocks.split(form.row_bytes(step), 2), strict=True):
        weight = dequantize(piece, format, grad.dtype)[0].mT
        if step == width:
            return triton_experts.expert_linear(grad, weight, experts, y)
        own.copy_(triton_experts.expert_linear(grad, weight, experts)[0])
        del weight  # Before the next is unpacked.
    return [y]


def _in_pieces(
    y: Tensor,
    x: Tensor,
    blocks: Tensor,
    bias: Tensor | None,
    format: str,
    exact: bool,
    multiply: Callable[[Tensor, Tensor], Tensor],
) -> None:
    """Fills y, with as many outputs at a time as the scratch holds. `blocks` is a stack of matrices."""
    (x, units), (stack, outputs, _), width = _narrowed(x, exact), blocks.shape, x.shape[1]
    step = outputs_at_once(outputs, stack * width * x.dtype.itemsize)
    scratch, blocks = x.new_empty(stack * step * width), _aligned(blocks)
    for start in range(0, outputs, step):
        own = slice(start, start + step)
        piece = blocks[:, own]
        weight = scratch[: stack * piece.shape[1] * width].view(stack, -1, width)
        _unpack_into(weight, piece, format)
        _finish(y[:, own], multiply(x, weight), units, None if bias is None else bias[own])


def _finish(y: Tensor, sums: Tensor, units: Tensor | None, bias: Tensor | None) -> None:
    if units is not None and bias is not None:
        torch.addcmul(bias, sums, units, out=y)
    elif units is not None:
        torch.mul(sums, units, out=y)
    elif bias is not None:
        torch.add(sums, bias, out=y)
    else:
        y.copy_(sums)
