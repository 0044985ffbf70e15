"""Along which axes an operation can run in parts. An operation with no rule here is never divided."""

from typing import Any

import torch

from potluck import torch_private
from potluck.ir.attention import ATTENTION, PAGED_ATTENTION
from potluck.ir.graph import is_random
from potluck.ir.ops import Op, Value

# For each axis of an input, the output's axis that it runs along, or None if all of it is needed.
AxisMap = tuple[int | None, ...]

_ELEMENTWISE = {"_to_copy", "expand", "where", "masked_fill", "gelu", "silu", "leaky_relu", "hardswish"}
_ELEMENTWISE |= {"hardsigmoid", "relu6", "softplus", "mish", "elu", "__and__", "__or__", "__xor__", "rsub"}
_ALONG = {"softmax", "_softmax", "log_softmax", "_log_softmax", "cumsum", "cumprod", "cat", "slice", "diff"}
_ALONG |= {"glu", "sort", "argsort", "topk", "index_copy_", "index_copy", "slice_scatter"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "argmax", "argmin", "any", "all", "prod", "var", "std"}
_REDUCTIONS |= {"var_mean", "logsumexp", "linalg_vector_norm", "max", "min", "select"}
_NORMS = {"layer_norm", "native_layer_norm", "rms_norm"}
LINEARS = {"linear", "quantized_linear"}
CONVOLUTIONS = {"conv1d", "conv2d", "conv3d", "convolution"}
_WINDOWS = (
    "max_pool",
    "avg_pool",
    "adaptive_",
    "_adaptive_",
    "upsample_",
    "reflection_pad",
    "replication_pad",
)


def name_of(op: Op) -> str:
    known = getattr(op.target, "namespace", "") in ("aten", "potluck")
    return torch_private.op_name(op.target) if known else ""


def has_rule(op: Op) -> bool:
    return name_of(op) == "view" or axis_maps(op) is not None


def axis_maps(op: Op) -> list[AxisMap] | None:
    """One map for each of `op.inputs`."""
    name, rank = name_of(op), len(op.outputs[0].shape)
    if not name or not op.inputs or is_random(op) or name == "view":
        return None
    x, arguments = op.inputs[0], op.arguments
    axes = range(len(x.shape))

    def aligned(value: Value, whole: int = 0, end: int = rank) -> AxisMap:
        """As broadcasting aligns it, but for its last few axes."""
        return (*range(end - len(value.shape), end - whole), *[None] * whole)

    def only_first(mapping: Any) -> list[AxisMap]:
        return [tuple(mapping), *((None,) * len(value.shape) for value in op.inputs[1:])]

    def listed(dims: Any) -> set[int]:
        return {dim % max(1, len(x.shape)) for dim in ([dims] if isinstance(dims, int) else dims or axes)}

    if name in _ELEMENTWISE or (
        torch.Tag.pointwise in op.target.tags and not torch_private.schema(op.target).is_mutable
    ):
        return [aligned(value) for value in op.inputs]
    if name == "permute":
        return [tuple(map(op.args[1].index, axes))]
    if name in _ALONG or name in ("flip", "roll", "tril", "triu"):
        along = listed([-1, -2] if name in ("tril", "triu") else arguments.get("dim", arguments.get("dims")))
        if name.startswith("index_copy"):
            kept = tuple(None if axis in along else axis for axis in axes)
            return [kept, (None,) * len(op.inputs[1].shape), kept]
        if any(len(value.shape) != rank for value in op.inputs):
            return None
        return [tuple(None if axis in along else axis for axis in axes)] * len(op.inputs)
    if name in _REDUCTIONS and "dim" in arguments:
        gone = listed(arguments["dim"])
        dropped = () if rank == len(x.shape) else gone
        return [tuple(None if axis in gone else axis - sum(d < axis for d in dropped) for axis in axes)]
    if name in _NORMS:
        return only_first(aligned(x, len(arguments["normalized_shape"])))
    if name == "dequantize":
        return [aligned(x, 1)]
    if name in LINEARS and len(op.args[1].shape) == 2 and all(len(bias.shape) == 1 for bias in op.inputs[2:]):
        return only_first(aligned(x, 1))
    if name in ("matmul", "bmm", "mm") and all(len(value.shape) >= 2 for value in op.inputs):
        return [aligned(x, 1), aligned(op.inputs[1], 2)]
    if name in ("expert_linear", "quantized_expert_linear"):
        return [(0, None), (None, None, None), (0,)]
    if name == "addmm":
        return [aligned(x), (0, None), (None, 1)]
    if name == "scaled_dot_product_attention":
        # Under grouped heads the keys' head axis is shorter than the output's; `labels` sees to that.
        return [aligned(value, min(2, len(value.shape))) for value in op.inputs]
    if op.target is ATTENTION and arguments["seeds"] is None:
        return [(0, None, None) if len(value.shape) == 3 else aligned(value, 2) for value in op.inputs]
    if op.target is PAGED_ATTENTION:
        return [*[(None, 1, None, None)] * 3, (None, None), (None, None)]
    if name in ("sample", "penalize"):
        return [(0, *[None] * (len(value.shape) - 1)) for value in op.inputs]
    if name == "embedding":
        return [(None, rank - 1), tuple(range(rank - 1))]
    if name == "index_select" and len(op.inputs[1].shape) == 1:
        (dim,) = listed(arguments["dim"])
        return [tuple(None if axis == dim else axis for axis in axes), (dim,)]
    if name == "gather":
        (dim,) = listed(arguments["dim"])
        same = [axis != dim and x.shape[axis] == op.inputs[1].shape[axis] for axis in axes]
        index = tuple(axis if same[axis] or axis == dim else None for axis in axes)
        return [tuple(axis if same[axis] else None for axis in axes), index]
    if name == "index":
        used = [axis for axis, index in enumerate(op.args[1]) if index is not None]
        if used != list(range(used[0], used[-1] + 1)) or any(i.dtype.itemsize == 1 for i in op.inputs[1:]):
            return None
        end = used[0] + max(len(index.shape) for index in op.inputs[1:])
        source = (*range(used[0]), *[None] * len(used), *range(end, rank))
        return [source, *(aligned(index, end=end) for index in op.inputs[1:])]
    if name in ("pad", "constant_pad_nd"):
        return [aligned(x, len(arguments["pad"]) // 2)]
    if name.startswith(_WINDOWS) and (spatial := [n for n in (1, 2, 3) if f"{n}d" in name]):
        return [aligned(x, spatial[0])]
    if name == "_native_batch_norm_legit_no_training" or (name == "batch_norm" and not arguments["training"]):
        return [tuple(axes), *[(1,)] * (len(op.inputs) - 1)]
    if name == "group_norm" or (name in CONVOLUTIONS and len(op.args[1].shape) == rank):
        return only_first(aligned(x, rank - 1))
    return None
