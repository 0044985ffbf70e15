"""Run the C kernels on torch's threads. They read blocks where they lie, and keep nothing between calls."""

import ctypes
import math
from array import array

import torch
from torch import Tensor

from potluck.devices.kernels import load_c_kernel, on_torchs_threads
from potluck.devices.verdicts import until_next_verdict
from potluck.weights.formats import FORMATS

# These mirror csrc/job.h.
CHUNK, _CHUNK_BYTES, _TILE_ROWS = 256, 384, 4
_ROUND, _ROUNDED_PRODUCT, _EXACT_PRODUCT, _DEQUANTIZE = range(4)
_TASK, _NEXT = 0, -1  # Places in a Job, whose members are all of 64 bits.

_NUMBERS = {name: number for number, name in enumerate(FORMATS)}
_WORTH_A_THREAD = 1 << 17  # Elements of the weight. One of x costs about eight.
_FEW_ROWS = 16  # Beyond these, an exact product is torch's, on a panel of unpacked rows at a time.
_PANEL = 1 << 21  # Elements.


@until_next_verdict
def _library() -> ctypes.CDLL:
    library = load_c_kernel("potluck.weights.kernels._blocks")
    library.potluck_work.argtypes = (ctypes.c_void_p,)
    library.potluck_work.restype = None
    library.potluck_instruction_sets.restype = ctypes.c_char_p
    return library


@until_next_verdict
def instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs. The kernels use the last."""
    return tuple(_library().potluck_instruction_sets().decode().split(","))


def dequantize(blocks: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    columns = _columns(blocks, format)
    y = blocks.new_empty(*blocks.shape[:-1], columns, dtype=dtype)
    if not y.numel():
        return y
    rows = blocks.reshape(-1, blocks.shape[-1])
    if dtype == torch.float32:
        _run(_DEQUANTIZE, rows, format, columns, y)
    else:
        step = _panel_rows(columns)
        for piece, part in zip(rows.split(step), y.view(-1, columns).split(step), strict=True):
            part.copy_(dequantize(piece, format, torch.float32))
    return y


def quantized_linear(x: Tensor, blocks: Tensor, bias: Tensor | None, format: str, exact: bool) -> Tensor:
    columns, (*leading, given), dtype = _columns(blocks, format), x.shape, x.dtype
    if blocks.ndim != 2 or given != columns:
        raise ValueError(
            f"An input of {list(x.shape)} does not fit a {format} weight of {[*blocks.shape[:-1], columns]}."
        )
    rows, outputs = math.prod(leading), blocks.shape[0]
    if dtype not in (torch.float32, torch.float64):
        x = x.to(torch.float32, memory_format=torch.contiguous_format)
    x = x.contiguous()
    y = x.new_empty((*leading, outputs))
    if not (rows and outputs and columns):
        y.zero_()
    elif _by_panels(rows, dtype, exact):
        step, flat = _panel_rows(columns), x.view(rows, columns)
        panel = blocks.new_empty(min(step, outputs), columns, dtype=torch.float32)
        for piece, part in zip(blocks.split(step), y.view(rows, outputs).split(step, 1), strict=True):
            _run(_DEQUANTIZE, piece, format, columns, panel)
            torch.mm(flat.detach(), panel[: len(piece)].to(x.dtype).T, out=part)
    elif exact:
        _run(_EXACT_PRODUCT, blocks, format, columns, y, x.data_ptr(), rows)
    else:
        rounded = blocks.new_empty(_rounded_bytes(rows, columns))
        _run(_ROUNDED_PRODUCT, blocks, format, columns, y, x.data_ptr(), rows, rounded.data_ptr())
    if bias is not None:
        y += bias
    return y if y.dtype == dtype else y.to(dtype)


def dequantize_workspace(rows: int, columns: int, dtype: torch.dtype) -> int:
    """The bytes that `dequantize` holds beside its argument and its result."""
    return 0 if dtype == torch.float32 else 4 * min(rows, _panel_rows(columns)) * columns


def linear_workspace(rows: int, columns: int, outputs: int, dtype: torch.dtype, exact: bool) -> int:
    """Likewise for `quantized_linear`, whose input may need a dense copy."""
    copies = max(4, dtype.itemsize) * rows * columns + (4 * rows * outputs if dtype.itemsize < 4 else 0)
    if _by_panels(rows, dtype, exact):
        return copies + (12 if dtype == torch.float64 else 4) * min(outputs, _panel_rows(columns)) * columns
    return copies + (0 if exact else _rounded_bytes(rows, columns))


def _by_panels(rows: int, dtype: torch.dtype, exact: bool) -> bool:
    return dtype == torch.float64 or (exact and rows > _FEW_ROWS)


def _panel_rows(columns: int) -> int:
    return max(1, _PANEL // max(1, columns))


def _rounded_bytes(rows: int, columns: int) -> int:
    return -(-rows // _TILE_ROWS) * _TILE_ROWS * -(-columns // CHUNK) * _CHUNK_BYTES


def _columns(blocks: Tensor, format: str) -> int:
    form, row_bytes = FORMATS[format], blocks.shape[-1]
    if blocks.dtype != torch.uint8 or row_bytes % form.nbytes:
        raise ValueError(
            f"Blocks of {format} are uint8, {form.nbytes} bytes each, not rows of {row_bytes} {blocks.dtype}."
        )
    return form.columns(row_bytes)


def _run(
    task: int,
    blocks: Tensor,
    format: str,
    columns: int,
    y: Tensor,
    x: int = 0,
    rows: int = 1,
    rounded: int = 0,
) -> None:
    if blocks.stride(1) != 1:
        blocks = blocks.contiguous()
    outputs, work = blocks.shape[0], _library().potluck_work
    weight = _NUMBERS[format], blocks.data_ptr(), blocks.stride(0), outputs, columns
    job = array("q", (task, len(instruction_sets()) - 1, *weight, y.data_ptr(), x, rows, rounded, 0))
    address = job.buffer_info()[0]
    if task == _ROUNDED_PRODUCT:
        job[_TASK] = _ROUND
        on_torchs_threads(work, address, 8 * rows * columns // _WORTH_A_THREAD)
        job[_TASK], job[_NEXT] = task, 0
    on_torchs_threads(work, address, rows * columns * outputs // _WORTH_A_THREAD)
