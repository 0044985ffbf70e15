"""Merge a peft model's adapter into its weights a layer at a time, and leave the model as it is."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from potluck import torch_private
from potluck.errors import Error
from potluck.weights.quantized import QuantizedTensor

_ALONE = "Save the adapter alone, with merge=False."


def merged_tensors(model: Any) -> dict[str, tuple[Tensor, Callable[[], Tensor] | None]]:
    """By the base model's names: each tensor, and if the adapter changes it, how to make it so in fp32."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise Error(f"This adapter adds to the prompt or depends on it, so it cannot be merged. {_ALONE}")
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    wrappers: dict[str, Any] = {}
    tensors: dict[str, tuple[Tensor, Callable[[], Tensor] | None]] = {}
    for prefix, module in base.named_modules(remove_duplicate=False):
        if any(prefix.startswith(f"{outer}.") for outer in wrappers):
            continue
        if hasattr(module, "base_layer") or hasattr(module, "original_module"):
            wrappers[prefix] = module
            inner = _inner(module).state_dict(keep_vars=True)
            for name, tensor in inner.items():
                tensors[f"{prefix}.{name}"] = tensor, partial(_merged, module, name)
        else:
            own = {**torch_private.own_parameters(module), **torch_private.own_buffers(module)}
            for name, tensor in own.items():
                if tensor is not None and name not in torch_private.unsaved_buffers(module):
                    tensors[f"{prefix}.{name}".removeprefix(".")] = tensor, None
    return tensors


def _inner(wrapper: Any) -> nn.Module:
    return wrapper.get_base_layer() if hasattr(wrapper, "base_layer") else wrapper.original_module


@torch.no_grad()
def _merged(wrapper: Any, name: str) -> Tensor:
    """peft does the merging, in a copy of the layer whose tensors are ordinary."""
    plain = {}
    for tensor in wrapper.parameters():
        dense = tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor
        plain[id(tensor)] = nn.Parameter(dense.to(torch.float32, copy=dense is tensor), requires_grad=False)
    twin = copy.deepcopy(wrapper, plain)
    merges = not twin.disable_adapters
    if hasattr(twin, "unload_and_optionally_merge_module"):
        layer = twin.unload_and_optionally_merge_module(merge=merges, safe_merge=False, adapter_names=None)
    else:
        if merges and not twin.merged:
            twin.merge()
        layer = twin.get_base_layer()
    return layer.state_dict()[name]
