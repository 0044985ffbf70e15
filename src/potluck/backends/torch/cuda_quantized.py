"""What planning needs to know of `triton.quantized`, without importing Triton."""

import math
from importlib import import_module
from typing import Any

import torch

from potluck.backends.blocks import FEW_ROWS, FEW_ROWS_AN_EXPERT, columns_at_once, outputs_at_once
from potluck.ir.ops import Op
from potluck.weights.backward import QUANTIZED_EXPERT_LINEAR_BACKWARD, QUANTIZED_LINEAR_BACKWARD
from potluck.weights.operations import DEQUANTIZE, QUANTIZED_EXPERT_LINEAR, QUANTIZED_LINEAR

_MODULE = "potluck.backends.torch.triton.quantized"
_REFERENCE_BYTES = 96 << 20  # A reference holds about six tensors of 2^22 numbers.
_FEW_ROUNDED_ROWS = 4
_ROW_BYTES = 48  # A row's unit, and sorting the rows by expert.


def quantized_matvec(*arguments: Any, **options: Any) -> Any:
    return import_module(_MODULE).matvec(*arguments, **options)


def dequantize(*arguments: Any, **options: Any) -> Any:
    return import_module(_MODULE).dequantize(*arguments, **options)


def quantized_linear(*arguments: Any, **options: Any) -> Any:
    return import_module(_MODULE).quantized_linear(*arguments, **options)


def quantized_linear_backward(*arguments: Any, **options: Any) -> Any:
    return import_module(_MODULE).quantized_linear_backward(*arguments, **options)


def quantized_expert_linear(*arguments: Any, **options: Any) -> Any:
    return import_module(_MODULE).quantized_expert_linear(*arguments, **options)


def quantized_expert_linear_backward(*arguments: Any, **options: Any) -> Any:
    return import_module(_MODULE).quantized_expert_linear_backward(*arguments, **options)


KERNELS = {
    DEQUANTIZE: dequantize,
    QUANTIZED_LINEAR: quantized_linear,
    QUANTIZED_LINEAR_BACKWARD: quantized_linear_backward,
    QUANTIZED_EXPERT_LINEAR: quantized_expert_linear,
    QUANTIZED_EXPERT_LINEAR_BACKWARD: quantized_expert_linear_backward,
}


def few_rows(exact: bool) -> int:
    """The most that `quantized_matvec` takes. Where rounding is allowed, matrix units are soon faster."""
    return FEW_ROWS if exact else _FEW_ROUNDED_ROWS


def unpacked_dtype(dtype: torch.dtype, exact: bool) -> torch.dtype:
    """What an input of `dtype` is multiplied in, where it has many rows."""
    return torch.float16 if dtype == torch.float32 and not exact else dtype


def scratch_bytes(op: Op) -> int:
    """What an operation on blocks holds while it runs, beside its inputs and outputs. 0 for any other."""
    if op.target in KERNELS:  # Its reference runs.
        return _REFERENCE_BYTES + 2 * op.outputs[0].nbytes
    if op.target is quantized_linear_backward:
        (out,), outputs = op.outputs, op.args[1].shape[0]
        step = outputs_at_once(outputs, row := out.shape[1] * out.dtype.itemsize)
        return step * row + (0 if step == outputs else 8 * out.numel)
    if op.target is quantized_expert_linear_backward:
        (out,), (_, blocks, _, format) = op.outputs, op.args
        (rows, width), column = out.shape, math.prod(blocks.shape[:2]) * out.dtype.itemsize
        step = columns_at_once(format, width, column)
        copies = 0 if step == width else blocks.nbytes * step // width + rows * step * out.dtype.itemsize
        return step * column + copies + _ROW_BYTES * rows
    if op.target not in (quantized_linear, quantized_expert_linear):
        return 0
    x, blocks, _, _, exact = op.args
    (*stack, outputs, _), (*leading, width) = blocks.shape, x.shape
    rows, count, size = math.prod(leading), math.prod(stack), unpacked_dtype(x.dtype, exact).itemsize
    if stack and rows <= FEW_ROWS_AN_EXPERT * count:
        return 0
    step = outputs_at_once(outputs, count * width * size)
    if exact and not stack and len(leading) == 1 and step == outputs:
        return step * width * size  # The library's product writes the result itself.
    rounded = rows * width * size if size < x.dtype.itemsize else 0
    return count * step * width * size + rounded + rows * step * x.dtype.itemsize + _ROW_BYTES * rows
