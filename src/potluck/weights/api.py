"""`potluck.quantize`."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from potluck.weights.formats import FORMATS
from potluck.weights.mixes import MIXES, check_mix, format_for
from potluck.weights.quantized import QuantizedTensor
from potluck.weights.recoding import encoded
from potluck.weights.roles import Matrix, matrices

Model = TypeVar("Model", bound=nn.Module)


def quantize(model: Model, type: str) -> Model:
    """A copy of any module, with its matrices in blocks of one of llama.cpp's types, such as "q4_k_m".

    >>> small = quantize(nn.Sequential(nn.Linear(256, 8), nn.ReLU(), nn.Linear(8, 2)), "q4_k_m")
    >>> small[0].weight.format, small(torch.ones(256)).shape
    ('Q4_K', torch.Size([2]))

    Linear layers, attention, embeddings of tokens and stacks of experts are quantized, if 32 divides their
    rows. The rest is copied as it is. The original is left untouched.
    """
    mix = check_mix(type)
    if MIXES[mix] not in FORMATS:
        raise ValueError(f'{type} has no blocks. Cast the model with `to`, or give a type such as "q8_0".')
    _check(model)
    chosen: dict[Any, tuple[Matrix, str]] = {}
    for matrix in matrices(model):
        columns = matrix.tensor.shape[-2 if matrix.flipped else -1]
        uses = [(matrix, format_for(mix, matrix.role, columns, matrix.facts))]
        uses += [chosen[key]] if (key := _identity(matrix.tensor)) in chosen else []
        chosen[key] = max(uses, key=lambda use: _bytes_per_number(use[1]))  # A tied one takes the finest.
    with torch.inference_mode(False):
        made = {key: _quantized(*use) for key, use in chosen.items() if use[1] in FORMATS}
        if not made:
            raise ValueError(
                "The model has nothing to quantize: no linear layer or embedding has rows whose length is a "
                "multiple of 32. Use it as it is."
            )
        copies: dict[int, Any] = {
            id(p): made[key] for p in model.parameters() if (key := _identity(p)) in made
        }
        for (
            module
        ) in model.modules():  # deepcopy refuses computed tensors, such as `weight_norm` leaves here.
            computed = [x for x in vars(module).values() if isinstance(x, Tensor) and not x.is_leaf]
            copies |= {id(x): x.detach().clone() for x in computed}
        return copy.deepcopy(model, copies)


def _check(model: object) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model must be an ordinary nn.Module, not a {type(model).__name__}.")
    foreign = getattr(getattr(model, "config", None), "quantization_config", None)
    for name, parameter in model.named_parameters():
        if foreign or isinstance(parameter, QuantizedTensor):
            raise ValueError("The model is already quantized. Quantize the model that it was made from.")
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} has no shape yet. Call the model once on a batch, then quantize it.")
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values. Load the model's weights.")


def _identity(tensor: Tensor) -> Any:
    """The same for tied tensors, even if they are distinct parameters."""
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _bytes_per_number(format: str) -> float:
    return FORMATS[format].nbytes / FORMATS[format].size if format in FORMATS else 4


def _quantized(matrix: Matrix, format: str) -> nn.Parameter:
    weight = matrix.tensor.detach()
    try:
        blocks = encoded(weight.mT if matrix.flipped else weight, format).to(weight.device)
    except ValueError as error:
        raise ValueError(f"{matrix.name}: {error}") from None
    exact = weight.dtype.itemsize >= 4
    tensor = QuantizedTensor(blocks, format, weight.shape, weight.dtype, exact, matrix.flipped)
    return nn.Parameter(tensor, requires_grad=False)
