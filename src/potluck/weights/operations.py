"""The operations that read quantized weights. `blocks` is uint8 [..., row bytes], as `formats.py` says.

Unless a product is `exact`, a kernel may round its input to 16 bits, or to 8 bits with a scale for each 32
elements. Sums are in fp32 either way.
"""

import warnings

import torch
from torch import Tensor

from potluck.devices.verdicts import until_next_verdict
from potluck.errors import Error
from potluck.ir.library import define
from potluck.weights.formats import FORMATS
from potluck.weights.kernels import cpu

_PIECE = 1 << 22  # Elements that a reference holds unpacked at once.


def dequantize(blocks: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    """[..., columns]."""
    pieces = [FORMATS[format].decode(piece).to(dtype) for piece in _in_pieces(blocks, format)]
    return torch.cat(pieces).view(*blocks.shape[:-1], FORMATS[format].columns(blocks.shape[-1]))


def quantized_linear(x: Tensor, blocks: Tensor, bias: Tensor | None, format: str, exact: bool) -> Tensor:
    """`linear(x, weight, bias)`, for the weight that the rows of `blocks` hold."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    y = torch.cat(
        [wide @ FORMATS[format].decode(piece).to(wide.dtype).T for piece in _in_pieces(blocks, format)], -1
    )
    return (y if bias is None else y + bias).to(x.dtype)


def quantized_expert_linear(x: Tensor, blocks: Tensor, experts: Tensor, format: str, exact: bool) -> Tensor:
    """`expert_linear`, for blocks [experts, outputs, row bytes]."""
    y, experts = x.new_empty(len(x), blocks.shape[1]), experts % len(blocks)
    for expert in experts.unique().tolist():
        rows = (experts == expert).nonzero()[:, 0]
        y[rows] = QUANTIZED_LINEAR(x[rows], blocks[expert], None, format, exact)
    return y


@until_next_verdict
def has_cpu_kernels() -> bool:
    try:
        cpu.instruction_sets()
    except Error as error:
        warnings.warn(f"Quantized weights are many times slower on the CPU: {error}", stacklevel=2)
        return False
    return True


def reference_workspace(rows: int, columns: int) -> int:
    """The bytes that a reference holds while it unpacks a piece of such a weight."""
    return 20 * min(rows * columns, max(_PIECE, columns))


def _in_pieces(blocks: Tensor, format: str) -> list[Tensor]:
    rows = blocks.reshape(-1, blocks.shape[-1])
    return list(rows.split(max(1, _PIECE // FORMATS[format].columns(blocks.shape[-1]))))


DEQUANTIZE = define(
    "(Tensor blocks, str format, ScalarType dtype) -> Tensor",
    dequantize,
    lambda blocks, format, dtype: blocks.new_empty(
        *blocks.shape[:-1], FORMATS[format].columns(blocks.shape[-1]), dtype=dtype
    ),
    cpu=lambda *arguments: (cpu.dequantize if has_cpu_kernels() else dequantize)(*arguments),
)
QUANTIZED_LINEAR = define(
    "(Tensor x, Tensor blocks, Tensor? bias, str format, bool exact) -> Tensor",
    quantized_linear,
    lambda x, blocks, *_: x.new_empty(*x.shape[:-1], blocks.shape[0]),
    cpu=lambda *arguments: (cpu.quantized_linear if has_cpu_kernels() else quantized_linear)(*arguments),
)
QUANTIZED_EXPERT_LINEAR = define(
    "(Tensor x, Tensor blocks, Tensor experts, str format, bool exact) -> Tensor",
    quantized_expert_linear,
    lambda x, blocks, *_: x.new_empty(x.shape[0], blocks.shape[1]),
)
