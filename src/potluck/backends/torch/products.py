"""Products for training, whose sums are kept in fp32 and whose weights stay as they are stored."""

import torch
from torch import Tensor

from potluck.backends.torch import cuda_quantized
from potluck.backends.torch.fusion import has_triton
from potluck.weights.operations import DEQUANTIZE


def product(a: Tensor, b: Tensor) -> Tensor:
    """In fp32, for matrices of one dtype."""
    if a.dtype == torch.float32:
        return a @ b
    if a.is_cuda:
        return torch.mm(a, b, out_dtype=torch.float32)
    return (a @ b).float() if a.dtype == torch.bfloat16 else a.float() @ b.float()  # Or fp16 would overflow.


def unpacked(blocks: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    if blocks.is_cuda and has_triton(blocks.device):
        return cuda_quantized.dequantize(blocks, format, dtype)[0]
    return DEQUANTIZE(blocks, format, dtype)
