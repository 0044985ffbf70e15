"""The gradient of a quantized layer's input, which reads the same blocks along their other axis."""

import torch
from torch import Tensor

from potluck.ir.library import define
from potluck.weights.formats import FORMATS
from potluck.weights.operations import DEQUANTIZE

PIECE = 1 << 22  # Elements that it holds unpacked at once.


def quantized_linear_backward(grad: Tensor, blocks: Tensor, format: str) -> Tensor:
    """`grad @ weight`, for grad [rows, outputs] and the weight that the rows of `blocks` hold."""
    columns, wide = FORMATS[format].columns(blocks.shape[1]), torch.promote_types(grad.dtype, torch.float32)
    step, y = max(1, PIECE // columns), grad.new_zeros(len(grad), columns, dtype=wide)
    for part, piece in zip(grad.split(step, 1), blocks.split(step), strict=True):
        y.addmm_(part.to(wide), DEQUANTIZE(piece, format, wide))
    return y.to(grad.dtype)


def quantized_expert_linear_backward(grad: Tensor, blocks: Tensor, experts: Tensor, format: str) -> Tensor:
    """Row r is `grad[r] @ weight[experts[r]]`, for blocks [experts, outputs, row bytes]."""
    y, experts = grad.new_empty(len(grad), FORMATS[format].columns(blocks.shape[2])), experts % len(blocks)
    for expert in experts.unique().tolist():
        rows = (experts == expert).nonzero()[:, 0]
        y[rows] = QUANTIZED_LINEAR_BACKWARD(grad[rows], blocks[expert], format)
    return y


QUANTIZED_LINEAR_BACKWARD = define(
    "(Tensor grad, Tensor blocks, str format) -> Tensor",
    quantized_linear_backward,
    lambda grad, blocks, format: grad.new_empty(grad.shape[0], FORMATS[format].columns(blocks.shape[1])),
)
QUANTIZED_EXPERT_LINEAR_BACKWARD = define(
    "(Tensor grad, Tensor blocks, Tensor experts, str format) -> Tensor",
    quantized_expert_linear_backward,
    lambda grad, blocks, _, format: grad.new_empty(grad.shape[0], FORMATS[format].columns(blocks.shape[2])),
)
