"""A second set of a transformers model's modules, for its own `generate` to drive.

They share the model's tensors and configuration. Their `forward` can be replaced, and they can be traced,
while the user's model stays as it is, also for other threads.
"""

import copy
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from potluck import torch_private


def stand_in(model: Any) -> Any:
    """It is in eval mode."""
    twins = {id(module): object.__new__(type(module)) for module in model.modules()}

    def own(item: Any) -> Any:
        if isinstance(item, types.MethodType) and id(item.__self__) in twins:
            return types.MethodType(item.__func__, twins[id(item.__self__)])
        return twins.get(id(item), item)

    for module in model.modules():
        attributes = vars(twins[id(module)])
        for name, item in vars(module).items():
            attributes[name] = copy.copy(item) if isinstance(item, dict | list | set) else own(item)
            if isinstance(item, dict):  # The module's children, its tensors and its hooks, among others.
                for key, each in item.items():
                    attributes[name][key] = own(each)
        attributes["training"] = False
    twin = twins[id(model)]
    for module in twin.modules():
        # transformers puts a model's inputs where its first parameter is.
        first = next(module.parameters(), None) if hasattr(type(module), "can_generate") else None
        if first is not None and first.is_meta:
            table = torch_private.own_parameters(module)
            table["on_the_host"] = nn.Parameter(torch.empty(0, dtype=first.dtype, device="cpu"), False)
            for name in list(table)[:-1]:
                table[name] = table.pop(name)
    return twin


def generating_modules(model: nn.Module) -> list[Any]:
    """The model, and those inside it that generate too, as the one in a peft wrapper does."""
    return [module for module in model.modules() if hasattr(type(module), "generate")]


def check_lengths_with(model: Any, check: Callable[[int, int], None]) -> None:
    """Have `generate` call `check(prompt, new)` once it has read its options, before any token."""

    def checked(module: Any, config: Any, prompt: int, *rest: Any, **more: Any) -> None:
        type(module)._validate_generated_length(module, config, prompt, *rest, **more)
        check(prompt, config.max_length - prompt)

    for module in generating_modules(model):
        vars(module)["_validate_generated_length"] = types.MethodType(checked, module)


def check_tokens(model: Any, inputs: Mapping[str, Any]) -> None:
    """On a GPU, a token outside the embeddings would end the process, or silently read another's."""
    for name in ("input_ids", "decoder_input_ids"):
        if (tokens := inputs.get(name)) is None:
            continue
        if not isinstance(tokens, torch.Tensor) or tokens.dtype not in (torch.int64, torch.int32):
            raise TypeError(
                f'{name} must be a tensor of token ids, as from tokenizer(text, return_tensors="pt").'
            )
        if tokens.ndim < 2 or not (tokens.numel() or "inputs_embeds" in inputs):
            raise ValueError(f"{name} must be [batch, length] and not empty, but is {list(tokens.shape)}.")
        sizes = [len(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)]
        # The marks of an image's or a sound's place have no embeddings.
        marks = [item for key, item in vars(model.config).items() if "_token_" in key and type(item) is int]
        outside = tokens[(tokens < 0) | (tokens >= max(sizes))].tolist() if sizes else []
        if set(outside) - set(marks):
            raise ValueError(
                f"{name} holds tokens outside the model's {max(sizes)}. Use the model's own tokenizer."
            )
