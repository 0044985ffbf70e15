"""A split as a Python function of torch calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch

from potluck import torch_private
from potluck.backends.interface import Split
from potluck.backends.torch import cross_entropy
from potluck.backends.torch.memory import borrowed_outputs
from potluck.ir.ops import Block, Op, Value, aten, blocks_in
from potluck.weights.cross_entropy import LINEAR_CROSS_ENTROPY, LINEAR_CROSS_ENTROPY_BACKWARD

SplitFunction = Callable[..., Sequence[torch.Tensor]]

# torch's own bindings start sooner than calls through torch.ops. `view` means reshape in our graphs.
_BINDINGS: dict[Any, Callable[..., Any]] = {
    aten.view.default: torch.Tensor.reshape,
    aten.permute.default: torch.Tensor.permute,
    aten.expand.default: torch.Tensor.expand,
    aten.select.int: torch.select,
    aten.linear.default: torch.nn.functional.linear,
    aten.add.Tensor: torch.add,
    aten.mul.Tensor: torch.mul,
    aten.neg.default: torch.neg,
    aten.cat.default: torch.cat,
    aten.matmul.default: torch.matmul,
    aten.silu.default: torch_private.silu,
    aten.gelu.default: torch_private.gelu,
    aten.rms_norm.default: torch.rms_norm,
    aten.layer_norm.default: torch.layer_norm,
    aten.index_copy_.default: torch.Tensor.index_copy_,
    LINEAR_CROSS_ENTROPY: cross_entropy.linear_cross_entropy,
    LINEAR_CROSS_ENTROPY_BACKWARD: cross_entropy.linear_cross_entropy_backward,
    aten.as_strided.default: lambda x, *layout, **options: _dense(x).as_strided(*layout, **options),
}
_TAKE_OUT = (aten.linear.default, aten.matmul.default, aten.add.Tensor, aten.mul.Tensor, aten.cat.default)


def written_in_place(split: Split) -> dict[Value, Value]:
    """Results that an operation can write straight into an output's memory, each with that output."""
    makers = {value: op for op in split.ops for value in op.outputs}
    found: dict[Value, Value] = {}
    for output in split.outputs:
        value = output
        while value in makers and makers[value].target is aten.view.default:
            value = makers[value].inputs[0]
        if value in makers and _takes_out(makers[value]):
            found.setdefault(value, output)
    return found


def _takes_out(op: Op) -> bool:
    """Our own kernels do. With a bias, `linear` would add it in a second kernel."""
    if isinstance(op.target, FunctionType):
        return len(op.outputs) == 1
    return op.target in _TAKE_OUT and len(op.inputs) < 3


def compile_split(
    split: Split, device: torch.device, into: Mapping[Value, torch.Tensor] | None = None
) -> SplitFunction:
    """A function from the split's inputs to its outputs, which drops each tensor after its last use.

    The results that `into` names are written to the tensors given there.
    """
    names = {value: f"v{i}" for i, value in enumerate(split.inputs)}
    scope: dict[str, Any] = {}

    def text(argument: Any) -> str:
        if isinstance(argument, Value):
            return names[argument]
        if isinstance(argument, list | tuple):
            return "(" + "".join(f"{text(item)}, " for item in argument) + ")"
        if argument is None or type(argument) in (int, bool):
            return repr(argument)
        scope[name := f"c{len(scope)}"] = device if isinstance(argument, torch.device) else argument
        return name

    last = {value: op for op in split.ops for value in (*op.outputs, *op.inputs)}
    kept = set(split.outputs)
    lines = [
        f"def run({', '.join([*names.values(), 'biases=None'])}):",
        " biases = {} if biases is None else biases",
    ]
    blocks = {block: text(compile_split(_owning(block), device)) for block in blocks_in(split.ops)}
    for op in split.ops:
        if op.target in blocks:
            call = f"{blocks[op.target]}({', '.join([*map(text, op.args), 'biases'])})"
        elif op.target is aten.scaled_dot_product_attention.default:
            call = f"{text(_attention)}(biases, *{text(list(op.arguments.values()))})"
        else:
            options = dict(op.kwargs)
            if not op.inputs and "device" in op.arguments:
                options["device"] = device
            if into and op.outputs and op.outputs[0] in into:
                options["out"] = into[op.outputs[0]]
            arguments = [*map(text, op.args), *(f"{key}={text(item)}" for key, item in options.items())]
            call = f"{text(_BINDINGS.get(op.target, op.target))}({', '.join(arguments)})"
        for value in op.outputs:
            names[value] = f"v{len(names)}"
        results = ", ".join(names[value] for value in op.outputs)
        lines.append(f" {results if _returns_one(op) else f'[{results}]'} = {call}")
        if dead := {names[v] for v in (*op.inputs, *op.outputs) if last[v] is op and v not in kept}:
            lines.append(f" del {', '.join(sorted(dead))}")
    lines.append(f" return {text(split.outputs)}")
    exec(compile("\n".join(lines), "<potluck split>", "exec"), scope)
    return scope["run"]


def _owning(block: Block) -> Split:
    """A call's results count as new tensors, so those that view something else are copied."""
    split = Split(block.ops, block.inputs, block.outputs)
    copies = {
        value: Op(aten.clone.default, (value,), {}, (replace(value),)) for value in borrowed_outputs(split)
    }
    outputs = tuple(copies[value].outputs[0] if value in copies else value for value in split.outputs)
    return Split((*split.ops, *copies.values()), split.inputs, outputs)


def _returns_one(op: Op) -> bool:
    schema = torch_private.schema(op.target) if isinstance(op.target, torch_private.OpOverload) else None
    return schema is not None and len(schema.returns) == 1 and str(schema.returns[0].type) == "Tensor"


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _attention(
    biases: dict[Any, tuple[torch.Tensor, torch.Tensor]],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> torch.Tensor:
    """torch's attention, kept on its fused kernels."""
    attend: Any = torch.nn.functional.scaled_dot_product_attention
    if query.is_cuda and query.shape[-2] > 1:
        attend = _without_cudnn
    if mask is not None and mask.dtype == torch.bool:
        # torch would turn the mask into a bias again in every layer. Holding the mask keeps its address.
        if (known := (mask.data_ptr(), mask.shape, mask.stride(), query.dtype)) not in biases:
            biases.clear()
            bias = torch.full(mask.shape, -torch.inf, dtype=query.dtype, device=query.device)
            biases[known] = mask, bias.masked_fill_(mask, 0.0)
        mask = biases[known][1]
    if grouped and query.ndim == 4 and key.shape[1] == value.shape[1]:
        batch, heads, length, width = query.shape
        if length == 1 and not causal and (mask is None or mask.ndim < 3 or mask.shape[-3] == 1):
            # The heads of a group become the rows of one query, so its keys are read once.
            rows = query.reshape(batch, key.shape[1], heads // key.shape[1], width)
            result = attend(rows, key, value, mask, dropout, scale=scale)
            return result.reshape(batch, heads, 1, value.shape[-1])
        if query.is_cuda and (mask is not None or query.dtype == torch.float32):
            # The kernel for masks and for fp32 takes no grouped heads.
            key, value = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (key, value))
            grouped = False
    return attend(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=grouped)


def _without_cudnn(*arguments: Any, **options: Any) -> torch.Tensor:
    """cuDNN compiles for a second at each new length. Only decoding has few enough lengths to gain by it."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)
