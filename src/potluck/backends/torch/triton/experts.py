# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""`expert_linear` in Triton. The kernels find each expert's matrix by its number, and copy none."""

import torch
import triton
import triton.language as tl

from potluck.ir.experts import are_few

Tensor = torch.Tensor
_OUTPUTS, _DEPTH = 2, 2048  # The tile of the kernel for few rows, as for a linear layer of one row.
_TILE = 64  # Rows and outputs, in the kernel for many.


@triton.jit
def _each_row(x, weight, experts, y, count, outputs, depth, N: tl.constexpr, K: tl.constexpr):
    blocks = tl.cdiv(outputs, N)
    row = tl.program_id(0) // blocks
    own = tl.program_id(0) % blocks * N + tl.arange(0, N)
    expert = (tl.load(experts + row).to(tl.int64) % count + count) % count
    starts = weight + (expert * outputs + tl.minimum(own, outputs - 1))[:, None] * depth
    sums = tl.zeros((N, K), tl.float32)
    for first in range(0, depth, K):
        along = first + tl.arange(0, K)
        part = tl.load(x + row * depth + along, along < depth, 0.0).to(tl.float32)
        sums += tl.load(starts + along[None, :], along[None, :] < depth, 0.0).to(tl.float32) * part[None, :]
    tl.store(y + row * outputs + own, tl.sum(sums, 1), own < outputs)


@triton.jit
def _by_tiles(
    x, weight, order, bounds, y, count, outputs, depth, EXPERTS: tl.constexpr, TILE: tl.constexpr,
    K: tl.constexpr, WIDEN: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """Expert e has the rows `order[bounds[e] : bounds[e + 1]]`, in tiles of its own. Spare blocks idle."""
    each, tile = tl.arange(0, EXPERTS), tl.program_id(0) // tl.cdiv(outputs, TILE)
    sizes = tl.load(bounds + each + 1, each < count, 0) - tl.load(bounds + each, each < count, 0)
    tiles = (sizes + TILE - 1) // TILE
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int64))
    if expert < count:
        places = tl.load(bounds + expert) + (tile - tl.sum(tl.where(earlier, tiles, 0))) * TILE
        places += tl.arange(0, TILE)
        real = places < tl.load(bounds + expert + 1)
        rows = tl.load(order + places, real, 0)
        own = tl.program_id(0) % tl.cdiv(outputs, TILE) * TILE + tl.arange(0, TILE)
        left = x + rows[:, None] * depth
        right = weight + expert * outputs * depth
        sums = tl.zeros((TILE, TILE), tl.float32)
        for first in range(0, depth, K):
            along = first + tl.arange(0, K)
            a = tl.load(left + along[None, :], along[None, :] < depth, 0.0)
            if TRANSPOSED:
                inside = (along < depth)[:, None] & (own < outputs)[None, :]
                b = tl.load(right + along[:, None] * outputs + own[None, :], inside, 0.0)
            else:
                starts = tl.minimum(own, outputs - 1)[None, :] * depth
                b = tl.load(right + starts + along[:, None], along[:, None] < depth, 0.0)
            if WIDEN:
                a, b = a.to(tl.float32), b.to(tl.float32)
            sums = tl.dot(a, b, sums, input_precision="ieee")
        tl.store(y + rows[:, None] * outputs + own[None, :], sums, real[:, None] & (own < outputs)[None, :])


def expert_linear(x: Tensor, weight: Tensor, experts: Tensor, out: Tensor | None = None) -> list[Tensor]:
    transposed = not weight.is_contiguous() and weight.mT.is_contiguous()  # As in a backward pass.
    x, weight, experts = x.contiguous(), weight if transposed else weight.contiguous(), experts.contiguous()
    count, outputs, depth = weight.shape
    y = x.new_empty(len(x), outputs) if out is None else out
    if are_few(len(x), count) and not transposed:
        blocks, step = len(x) * triton.cdiv(outputs, _OUTPUTS), min(_DEPTH, triton.next_power_of_2(depth))
        _each_row[(blocks,)](x, weight, experts, y, count, outputs, depth, _OUTPUTS, step)
        return [y]
    ordered, order = (experts % count).sort()
    bounds = torch.searchsorted(ordered, torch.arange(count + 1, dtype=ordered.dtype, device=x.device))
    # Cards before Ampere have no products of bf16.
    widen = x.dtype == torch.bfloat16 and not (
        x.is_cuda and torch.cuda.get_device_capability(x.device)[0] >= 8
    )
    blocks = (len(x) // _TILE + count) * triton.cdiv(outputs, _TILE)
    step = 32 if widen or x.dtype == torch.float32 else 64
    sizes = (count, outputs, depth, triton.next_power_of_2(count), _TILE, step)
    _by_tiles[(blocks,)](x, weight, order, bounds, y, *sizes, widen, transposed)
    return [y]
