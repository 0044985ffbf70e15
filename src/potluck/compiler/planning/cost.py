"""Estimates of time, from measured rates. An operation takes the longer of its arithmetic and its bytes."""

import math
from collections.abc import Sequence

import torch

from potluck import torch_private
from potluck.backends.blocks import FEW_ROWS
from potluck.backends.rates import Rates
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD, PAGE, PAGED_ATTENTION
from potluck.ir.builder import VIEWS
from potluck.ir.experts import EXPERT_LINEAR
from potluck.ir.ops import IN_PLACE, Block, Op
from potluck.weights.backward import QUANTIZED_EXPERT_LINEAR_BACKWARD, QUANTIZED_LINEAR_BACKWARD
from potluck.weights.cross_entropy import CROSS_ENTROPIES
from potluck.weights.operations import QUANTIZED_EXPERT_LINEAR, QUANTIZED_LINEAR

_UNKNOWN = 1e-3  # Seconds, for a custom operation.
_TILE = 128  # Rows.
_LOOKUPS = {"embedding", "index", "index_select", "gather"}


def flops(op: Op) -> int:
    name, made = torch_private.op_name(op.target), op.outputs[0].numel
    if name.removeprefix("quantized_") in ("linear", "matmul", "mm", "bmm", "mv", "expert_linear"):
        return 2 * made * op.args[0].shape[-1]
    if op.target in (QUANTIZED_LINEAR_BACKWARD, QUANTIZED_EXPERT_LINEAR_BACKWARD):
        return 2 * made * op.args[0].shape[-1]
    if op.target in CROSS_ENTROPIES:  # The logits, and a product like theirs for each gradient.
        inputs, weights, *_ = op.args
        gradients = op.arguments["slopes"] if "slopes" in op.arguments else len(op.outputs)
        return 2 * sum(x.numel for x in inputs) * weights[0].shape[0] * (1 + min(gradients, 2))
    if name in ("addmm", "baddbmm"):
        return 2 * made * op.args[1].shape[-1]
    if name.startswith("conv") and len(op.inputs) > 1:
        return 2 * made * math.prod(op.inputs[1].shape[1:])
    if name == "scaled_dot_product_attention" or op.target is ATTENTION:
        return 4 * made * op.args[1].shape[-2]
    if op.target is PAGED_ATTENTION:
        return 4 * made * min(op.args[1].shape[2] // op.args[3].shape[0], op.args[3].shape[1] * PAGE)
    if op.target is ATTENTION_BACKWARD:
        return 10 * made * op.arguments["key"].shape[-2]
    return made


def seconds(op: Op, rates: Rates) -> float:
    if type(op.target) is Block:
        return sum(seconds(part, rates) for part in op.target.ops)
    if op.target in VIEWS:
        return 0.0
    if getattr(op.target, "namespace", "") not in ("aten", "potluck"):
        return _UNKNOWN
    if op.target in IN_PLACE:
        moved = 2 * op.inputs[-1].nbytes
    elif torch_private.op_name(op.target) in _LOOKUPS:
        moved = 2 * op.outputs[0].nbytes
    elif op.target in (EXPERT_LINEAR, QUANTIZED_EXPERT_LINEAR, QUANTIZED_EXPERT_LINEAR_BACKWARD):
        x, weight = op.args[:2]
        moved = weight.nbytes * min(x.shape[0], weight.shape[0]) // weight.shape[0]
    else:
        moved = sum(value.nbytes for value in (*op.inputs, *op.outputs))
    dtypes = {value.dtype for value in (*op.inputs[:1], *op.outputs[:1])}
    halves = torch.float16 in dtypes or (torch.bfloat16 in dtypes and rates.half_flops > rates.flops)
    speed = rates.half_flops if halves else rates.flops
    return rates.launch + max(flops(op) / speed, moved / rates.bandwidth) + _unpacking(op, speed, rates)


def _unpacking(op: Op, speed: float, rates: Rates) -> float:
    """What a training step's quantized product pays whatever its rows, so that a few of them are a poor buy.

    Its weight is unpacked into memory and read again, and its last tile of rows costs as much as a full one.
    """
    exact = op.target is QUANTIZED_LINEAR and op.arguments["exact"]
    if not (exact or op.target is QUANTIZED_LINEAR_BACKWARD):
        return 0.0
    x, (out,) = op.args[0], op.outputs
    rows, weights = math.prod(x.shape[:-1]), x.shape[-1] * out.shape[-1]
    return 2 * weights * (x.dtype.itemsize / rates.bandwidth + -rows % _TILE / speed) * (rows > FEW_ROWS)


def copy_seconds(nbytes: int, ends: Sequence[Rates]) -> float:
    return sum(rates.latency + nbytes / rates.transfer for rates in ends)
