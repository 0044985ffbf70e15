"""`potluck.load`."""

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from potluck import torch_private
from potluck.errors import Error
from potluck.models.contents import Contents, LazyTensor, pretrained_contents, with_progress
from potluck.models.gguf.architectures import BY_MODEL_TYPE
from potluck.models.gguf.layout import place_of, type_in_file
from potluck.models.gguf.reading import read_model
from potluck.models.gguf.sources import gguf_file
from potluck.models.gguf.tokenizer import read_tokenizer
from potluck.models.meta import rebuilt_buffers, skeleton
from potluck.models.pretrained import load_model, load_tokenizer
from potluck.weights.dtypes import check_dtype
from potluck.weights.formats import FLOATS
from potluck.weights.mixes import check_mix, format_for
from potluck.weights.quantized import QuantizedTensor
from potluck.weights.recoding import encoded
from potluck.weights.roles import matrices


def load(
    source: str | os.PathLike[str], dtype: torch.dtype | str | None = None, quantize: str | None = None
) -> tuple[Any, Any]:
    """Open a causal language model and its tokenizer, as ordinary transformers objects.

    `source` is a Hugging Face folder or name, a GGUF file or the first of its parts, or a GGUF file on the
    Hub, as in "owner/repo:Q4_K_M". Weights are mapped from the file, and quantized ones stay in their blocks.

    With no `dtype`, a model has its stored one. A quantized model then is float32, but inference may round
    its activations. An explicit float32 is exact. `quantize`, such as "q4_k_m", quantizes each tensor as it
    is read.
    """
    dtype, mix = check_dtype(dtype), None if quantize is None else check_mix(quantize)
    source = os.fspath(source)
    path = gguf_file(source)
    if path is None and mix is None:
        return load_model(source, dtype=dtype or "auto"), load_tokenizer(source)
    contents, tokenizer = open_source(str(path or source))
    return assembled(with_mix(contents, mix) if mix else contents, dtype), tokenizer


def open_source(source: str) -> tuple[Contents, Any]:
    """With the tokenizer."""
    if path := gguf_file(source):
        contents, metadata = read_model(path)
        return contents, read_tokenizer(metadata)
    return pretrained_contents(source), load_tokenizer(source)


def with_mix(contents: Contents, mix: str) -> Contents:
    """Each matrix is to be read as the type that it would have in a GGUF file."""
    tensors = dict(contents.tensors)
    for name, (kind, flipped) in _types(contents, mix).items():
        tensors[name] = tensors[name]._replace(
            type=kind, read=partial(_as_type, tensors[name], kind, flipped)
        )
    return contents._replace(tensors=tensors)


def _types(contents: Contents, mix: str) -> dict[str, tuple[str, bool]]:
    """For each matrix, its type and whether it is flipped."""
    types = {}
    if architecture := BY_MODEL_TYPE.get(contents.config.model_type):
        for name, lazy in contents.tensors.items():
            if len(lazy.shape) > 1 and (place := place_of(architecture, contents.config, name, lazy.shape)):
                types[name] = type_in_file(architecture, contents, name, place, mix), place.flipped
        return types
    model = skeleton(contents.config)
    names = {id(tensor): name for name, tensor in model.named_parameters()}
    for matrix in sorted(matrices(model), key=lambda each: ".output." in each.role):  # It wins over a tie.
        columns = matrix.tensor.shape[-2 if matrix.flipped else -1]
        types[names[id(matrix.tensor)]] = format_for(mix, matrix.role, columns, matrix.facts), matrix.flipped
    return types


def _as_type(lazy: LazyTensor, kind: str, flipped: bool) -> Tensor:
    tensor = lazy.read()
    return QuantizedTensor(encoded(tensor.mT if flipped else tensor, kind), kind, lazy.shape, flipped=flipped)


def assembled(contents: Contents, dtype: torch.dtype | None) -> Any:
    """The model, in eval mode on the CPU."""
    exact, dtype = dtype is not None and dtype.itemsize >= 4, dtype or contents.dtype
    model = skeleton(contents.config, dtype)
    model.generation_config, own = contents.generation_config, model.state_dict(keep_vars=True)
    new = rebuilt_buffers(model)
    for name, lazy in with_progress(contents.tensors, "Opening the model"):
        old, tensor = own[name], lazy.read()
        if not isinstance(tensor, QuantizedTensor):
            tensor = tensor.to(old.dtype)
        elif tensor.format == "F32" or (FLOATS.get(tensor.format) == dtype and not contents.is_quantized):
            tensor = tensor.stored().to(dtype).contiguous()
        else:
            tensor = QuantizedTensor(tensor.blocks, tensor.format, tensor.shape, dtype, exact, tensor.flipped)
        trained = old.requires_grad and not isinstance(tensor, QuantizedTensor)
        new[id(old)] = nn.Parameter(tensor, trained) if isinstance(old, nn.Parameter) else tensor
    for module in model.modules():
        for table in (torch_private.own_parameters(module), torch_private.own_buffers(module)):
            table.update({name: new[id(old)] for name, old in table.items() if id(old) in new})
    if unset := [name for name, buffer in model.named_buffers() if buffer.is_meta]:
        raise Error(
            f"{unset[0]} is not among the model's weights. Load the model, then use potluck.quantize."
        )
    return model
