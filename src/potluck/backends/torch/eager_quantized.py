"""Importing this gives eager operations on blocks their Triton kernels, for tensors on CUDA and ROCm.

`weights/` defines the operations, and lies below the kernels. Triton is imported at the first such call.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from potluck.backends.torch.cuda_quantized import KERNELS, few_rows, quantized_matvec
from potluck.devices.kernels import require_triton
from potluck.devices.verdicts import until_next_verdict
from potluck.errors import Error
from potluck.ir.library import REFERENCES, implement
from potluck.weights.formats import FORMATS
from potluck.weights.operations import DEQUANTIZE, QUANTIZED_LINEAR

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def run(op: Any, *arguments: Any) -> Tensor:
    """The reference takes float64 and empty tensors, and says what is wrong with any that do not fit."""
    x = arguments[0]
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    dtype = arguments[2] if op is DEQUANTIZE else x.dtype
    usual = dtype in _DTYPES and all(each.numel() and each.device == x.device for each in tensors)
    if not (usual and (op is not QUANTIZED_LINEAR or _fit(*arguments)) and _has_triton(x.device)):
        return REFERENCES[op](*arguments)
    kernel: Callable[..., list[Tensor]] = KERNELS[op]
    with torch.cuda.device_of(x), torch.autocast(x.device.type, enabled=False):
        if op is QUANTIZED_LINEAR and x.numel() <= few_rows(arguments[4]) * x.shape[-1]:
            return quantized_matvec(x, None, [arguments[1:4]], False, None)[0]
        return kernel(*arguments)[0]


def _fit(x: Tensor, blocks: Tensor, bias: Tensor | None, format: str, exact: bool) -> bool:
    return blocks.ndim == 2 and x.shape[-1] == FORMATS[format].columns(blocks.shape[1])


@until_next_verdict
def _has_triton(device: torch.device) -> bool:
    try:
        require_triton(device)
    except Error as error:
        warnings.warn(f"Quantized weights are many times slower on {device}: {error}", stacklevel=2)
        return False
    return True


for _op in KERNELS:
    implement(_op, "CUDA", functools.partial(run, _op))
