"""Put a tensor of any type into any other, a piece at a time, on a GPU if torch has one."""

import torch
from torch import Tensor

from potluck.errors import Error
from potluck.weights.formats import FLOATS
from potluck.weights.quantized import QuantizedTensor, unpacked
from potluck.weights.quantizers import encode

PIECE = 1 << 22  # Elements.


def encoded(tensor: Tensor, type: str) -> Tensor:
    """uint8 [..., row bytes] on the host, for a key of FORMATS or of FLOATS. Blocks of that type are kept."""
    tensor, own = tensor.detach(), None
    step, leading = max(1, PIECE // tensor.shape[-1]), tensor.shape[:-1]
    if isinstance(tensor, QuantizedTensor):
        tensor, own = (tensor.dequantize(), None) if tensor.flipped else (tensor.rows(), tensor.format)
    if own == type:
        return tensor.cpu()
    device = "cuda" if type not in FLOATS and tensor.is_cpu and torch.cuda.is_available() else tensor.device
    rows, result = tensor.flatten(0, -2), None
    for start in range(0, len(rows), step):
        piece = rows[start : start + step].to(device)
        piece = unpacked(piece, own, torch.float32) if own else piece
        piece = narrowed(piece, FLOATS[type]).view(torch.uint8) if type in FLOATS else encode(piece, type)
        if result is None:
            result = torch.empty(len(rows), piece.shape[1], dtype=torch.uint8)
        result[start : start + step] = piece
    assert result is not None
    return result.view(*leading, -1)


def unbiased_q8_0(tensor: Tensor) -> Tensor:
    """As `encoded`, but each number is rounded up or down at random, so that on average it is exact.

    This keeps a change that is smaller than a step, as an adapter's is. The nearest blocks to a quantized
    matrix with such a change are those of the matrix without it.
    """
    generator, pieces = torch.Generator().manual_seed(0), []
    for blocks in tensor.detach().reshape(-1, 32).split(PIECE // 32):
        blocks = blocks.float().cpu()
        scales = (blocks.abs().amax(1, keepdim=True) / 127).half()
        if not scales.isfinite().all():
            raise Error("A merged weight is not finite, or is too large for Q8_0. Train the adapter again.")
        steps = (blocks / scales).nan_to_num_(0).add_(torch.rand(blocks.shape, generator=generator))
        codes = steps.floor_().clamp_(-127, 127).to(torch.int8)
        pieces.append(torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], 1))
    return torch.cat(pieces).view(*tensor.shape[:-1], -1)


def narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous tensor of that dtype, in which no number has become infinite."""
    cast = tensor.to(dtype).contiguous()
    if dtype == torch.float16 != tensor.dtype and not torch.equal(cast.isinf(), tensor.isinf()):
        raise Error("A weight is too large for f16. Choose bf16 or f32.")
    return cast
