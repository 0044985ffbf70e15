"""`weights=`: match a model's tensors with those in safetensors files."""

import itertools
from typing import Any

import torch

from potluck.errors import Error
from potluck.models import meta
from potluck.weights.formats import FORMATS
from potluck.weights.quantized import QuantizedTensor
from potluck.weights.sources import Reader, Sources, WeightFiles, stored_tensors


def sources_for(model: Any, weights: WeightFiles | None, dtype: torch.dtype | None) -> Sources:
    exact = dtype is not None and dtype.itemsize >= 4
    tensors = model.parameters() if isinstance(model, torch.nn.Module) else ()
    has_blocks = any(isinstance(each, QuantizedTensor) and each.format in FORMATS for each in tensors)
    return Sources({} if weights is None else _readers(model, weights), exact, has_blocks)


def _readers(model: Any, weights: WeightFiles) -> dict[int, Reader]:
    """Only the files' headers are read here, so a missing or misshapen tensor is reported at once."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError("weights= needs an nn.Module, whose parameters have names. This model is a function.")
    stored = stored_tensors(weights)
    keys = {key: key for key in stored}
    readers: dict[int, Reader] = {key: tensor.clone for key, tensor in meta.rebuilt_buffers(model).items()}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    tensors = dict(itertools.chain(parameters.items(), model.named_buffers(remove_duplicate=False)))
    if hasattr(model, "base_model_prefix") and not parameters.keys() <= keys.keys():
        keys = meta.model_names(model, stored) | keys
    for name, tensor in tensors.items():
        if name in keys and id(tensor) not in readers:
            shape, readers[id(tensor)] = stored[keys[name]]
            if shape != tensor.shape:
                raise Error(
                    f"{name} is {list(tensor.shape)} in the model, but {list(shape)} in {weights}. "
                    "Give the weights of this very model."
                )
    needed = [name for name, tensor in tensors.items() if tensor.is_meta or name in parameters]
    if missing := [name for name in needed if id(tensors[name]) not in readers]:
        raise Error(
            f"{weights} lacks {len(missing)} of the model's tensors, such as {missing[0]}. Give this very "
            "model's weights, and keep buffers that are not stored off the meta device."
        )
    return readers
