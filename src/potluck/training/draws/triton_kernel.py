# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""`keyed_uniform` of ir/random.py, and dropout by it, as one Triton kernel."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from potluck.ir import random

STEPS = tl.constexpr(random.STEPS)
_ROWS, _COLUMNS = 16, 64  # A block's tile.
_COMPILED: dict[Any, Any] = {}


@triton.jit
def _take_axis(index, word, size, STEP: tl.constexpr):
    """The index along the axes before this one, and the word with this one's coordinate added."""
    before = index // size
    return before, word + (index - before * size).to(tl.uint32) * STEP


@triton.jit(
    do_not_specialize=["rows", "n4", "n3", "n2", "n1", "groups"], do_not_specialize_on_alignment=["keys"]
)
def _draw(
    y, keys, x, rows, n4, n3, n2, n1, groups, p, scale, GROUP: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    """`y` is [keys, n4, n3, n2, n1, groups * GROUP], and a row is a run along its last axis."""
    width = groups * GROUP
    tiles = tl.cdiv(width, N)
    row = tl.program_id(0) // tiles * M + tl.arange(0, M)
    column = tl.program_id(0) % tiles * N + tl.arange(0, N)
    index, word = _take_axis(row, tl.zeros((M,), tl.uint32), n1, STEPS[1])
    if n2 * n3 * n4 > 1:
        index, word = _take_axis(index, word, n2, STEPS[2])
        index, word = _take_axis(index, word, n3, STEPS[3])
        index, word = _take_axis(index, word, n4, STEPS[4])
    key = tl.load(keys + index, row < rows, 0)
    bits = (word + key.to(tl.uint32))[:, None] + (column.to(tl.uint32) * STEPS[0])[None, :]
    bits = (bits ^ bits >> 16) * 0x7FEB352D ^ (key >> 32).to(tl.uint32)[:, None]
    bits = (bits ^ bits >> 15) * 0x846CA68B
    result = ((bits ^ bits >> 16) >> 8).to(tl.float32) * 2.0**-24
    places = row.to(tl.int64)[:, None] * width + column[None, :]
    inside = (row < rows)[:, None] & (column < width)[None, :]
    if x is not None:
        result = tl.load(x + places, inside).to(tl.float32) * tl.where(result >= p, scale, 0.0)
    tl.store(y + places, result, inside)


def launch(y: Tensor, keys: Tensor, sizes: Sequence[int], x: Tensor | None, p: float, scale: float) -> None:
    """See `kernels.Kernel`. Rows whose width is a multiple of 8 have a variant that moves 8 at a time."""
    rows, group = y.numel() // sizes[-1], 1 if sizes[-1] % 8 else 8
    grid = (-(-rows // _ROWS) * -(-sizes[-1] // _COLUMNS), 1, 1)
    arguments = (y, keys, x, rows, *sizes[:-1], sizes[-1] // group, float(p), scale, group, _ROWS, _COLUMNS)
    if not y.is_cuda:  # Triton interprets.
        return _draw[grid](*arguments)
    # All that Triton specializes on. Its own look-up takes longer than a small kernel runs.
    variant = y.device, y.dtype, group, None if x is None else x.data_ptr() % 16 == 0
    with torch.cuda.device(y.device):
        if variant not in _COMPILED:
            _COMPILED[variant] = _draw.warmup(*arguments, grid=grid)
        _COMPILED[variant][grid](*arguments)
