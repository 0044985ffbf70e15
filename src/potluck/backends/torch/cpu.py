"""The CPU, through torch. It runs every operation, and copies nothing that it can share."""

import math
import platform
from collections.abc import Callable, Mapping, Sequence

import torch

from potluck.backends.interface import Backend, Lowering, Region, Replay, Split
from potluck.backends.torch import cpu_attention
from potluck.backends.torch.codegen import compile_split
from potluck.backends.torch.cross_entropy import sweep_bytes
from potluck.backends.torch.fusion import with_fewer_calls
from potluck.backends.torch.in_place import accumulations
from potluck.backends.torch.memory import borrowed_outputs, is_view, peak_bytes, plain_attention_bytes
from potluck.ir.attention import ATTENTION, ATTENTION_BACKWARD, PAGE, PAGED_ATTENTION
from potluck.ir.ops import Op, Value, aten, unrolled
from potluck.weights.backward import PIECE, QUANTIZED_EXPERT_LINEAR_BACKWARD, QUANTIZED_LINEAR_BACKWARD
from potluck.weights.cross_entropy import CROSS_ENTROPIES
from potluck.weights.formats import FORMATS
from potluck.weights.kernels import cpu as kernels
from potluck.weights.operations import (
    DEQUANTIZE,
    QUANTIZED_EXPERT_LINEAR,
    QUANTIZED_LINEAR,
    has_cpu_kernels,
    reference_workspace,
)


class CpuBackend(Backend):
    """A block is a table of the tensors that its regions stand for: torch's allocator holds the bytes."""

    id = "cpu"
    alignment = 1
    blocking = True

    def __init__(self) -> None:
        self.name = f"{platform.node()} {platform.machine()}, {torch.get_num_threads()} threads"

    def supports(self, op: Op) -> bool:
        return True

    def lower(self, split: Split) -> Lowering:
        steps = sum(not is_view(op) for op in unrolled(split.ops))
        # The outputs have regions, but those take memory only once the outputs are made.
        own = sum(value.nbytes for value in set(split.outputs) - borrowed_outputs(split))
        peak = peak_bytes(split, _workspace_bytes, in_place=accumulations)
        return Lowering(split, steps, (), max(0, peak - own))

    def allocate(self, nbytes: int) -> dict[Region, torch.Tensor]:
        return {}

    def free(self, block: dict[Region, torch.Tensor]) -> None:
        block.clear()

    def view(self, region: Region, like: Value | torch.Tensor) -> torch.Tensor:
        if region not in region.block:
            region.block[region] = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        return region.block[region]

    def bind(self, lowering: Lowering, regions: Mapping[Value, Region], scratch: Sequence[Region]) -> Replay:
        return _Call(lowering.split, regions)

    def upload(self, region: Region, tensor: torch.Tensor) -> None:
        region.block[region] = tensor

    def download(self, region: Region, value: Value) -> Callable[[], torch.Tensor]:
        tensor = region.block[region]
        return lambda: tensor

    def discard(self, region: Region) -> None:
        region.block.pop(region, None)

    def synchronize(self) -> None:
        """Every call has finished by the time it returns."""

    def close(self) -> None:
        """Blocks go with their last reference."""


def _workspace_bytes(op: Op) -> int:
    if torch.Tag.pointwise in getattr(op.target, "tags", ()):  # torch first copies operands to one dtype.
        operands = op.inputs[op.target is aten.where.self :]
        widest = max(value.dtype.itemsize for value in (*operands, *op.outputs))
        return sum(value.numel * widest for value in operands if value.dtype.itemsize < widest)
    if op.target in (DEQUANTIZE, QUANTIZED_LINEAR, QUANTIZED_EXPERT_LINEAR):
        return _quantized_bytes(op)
    if op.target in (QUANTIZED_LINEAR_BACKWARD, QUANTIZED_EXPERT_LINEAR_BACKWARD):
        (out,), (grad, blocks, *_) = op.outputs, op.args
        moved = grad.nbytes + out.nbytes if op.target is QUANTIZED_EXPERT_LINEAR_BACKWARD else 0
        widened = 0 if out.dtype.itemsize >= 4 else grad.numel + out.numel
        return moved + max(4, out.dtype.itemsize) * (min(PIECE, blocks.shape[-2] * out.shape[1]) + widened)
    if op.target in CROSS_ENTROPIES:
        return sweep_bytes(op)
    if op.target is PAGED_ATTENTION:  # One row's keys and values, if their pages are scattered.
        _, keys, values, pages = op.args[:4]
        return (keys.nbytes + values.nbytes) * min(pages.shape[1] * PAGE, keys.shape[2]) // keys.shape[2]
    if op.target not in (ATTENTION, ATTENTION_BACKWARD):
        return 0
    queries = op.arguments["query"].shape[2]
    if op.arguments["dropout"]:
        return plain_attention_bytes(op, queries)
    # The runs' results before they are joined, or the sums of the keys' and values' gradients.
    gathered = 4 * sum(value.numel for value in op.outputs[op.target is ATTENTION_BACKWARD :])
    if cpu_attention.is_fused(*(op.arguments[name] for name in ("query", "value", "mask", "softcap"))):
        run = cpu_attention.fused_bytes(op)
    else:
        run = plain_attention_bytes(op, min(queries, cpu_attention.RUN))
    return run + gathered * (queries > cpu_attention.RUN)


def _quantized_bytes(op: Op) -> int:
    (out,), blocks = op.outputs, op.arguments["blocks"]
    rows, columns = math.prod(out.shape[:-1]), FORMATS[op.arguments["format"]].columns(blocks.shape[-1])
    # An expert's rows are gathered, and its results scattered.
    moved = op.args[0].nbytes + out.nbytes if op.target is QUANTIZED_EXPERT_LINEAR else 0
    if not has_cpu_kernels():
        results = 0 if op.target is DEQUANTIZE else 4 * rows * columns + 8 * out.numel
        return moved + out.nbytes + results + reference_workspace(math.prod(blocks.shape[:-1]), columns)
    if op.target is DEQUANTIZE:
        return kernels.dequantize_workspace(rows, columns, out.dtype)
    return moved + kernels.linear_workspace(rows, columns, out.shape[-1], out.dtype, op.arguments["exact"])


class _Call(Replay):
    def __init__(self, split: Split, regions: Mapping[Value, Region]) -> None:
        self._function = compile_split(with_fewer_calls(split), torch.device("cpu"))
        self._inputs = [regions[value] for value in split.inputs]
        self._outputs = [regions[value] for value in split.outputs]
        borrowed = borrowed_outputs(split)
        self._shared = [value in borrowed for value in split.outputs]

    def __call__(self) -> None:
        results = self._function(*[region.block[region] for region in self._inputs])
        for region, tensor, shared in zip(self._outputs, results, self._shared, strict=True):
            dense = tensor.clone(memory_format=torch.contiguous_format) if shared else tensor.contiguous()
            region.block[region] = dense

    def close(self) -> None:
        """It holds no memory of its own."""
