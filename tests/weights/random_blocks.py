"""Quantized tensors of random bytes, which use every bit of a format, and models made of them."""

import copy

import pytest
import torch

from potluck.weights import operations
from potluck.weights.formats import FORMATS
from potluck.weights.quantized import QuantizedTensor


def random_blocks(name, *shape, deviation=0.1):
    """The blocks of a tensor of this shape, whose numbers have about that deviation."""
    form = FORMATS[name]
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // form.size, form.nbytes), dtype=torch.uint8)

    def set_scales(factor):
        if form.power_of_two:
            blocks[..., form.scale] = (128 + (factor * scales[..., 0].abs()).log2()).round().to(torch.uint8)
        for start, own in ((form.scale, scales[..., :1]), (form.offset, 4 * scales[..., 1:].abs())):
            if start is not None and not form.power_of_two:
                blocks[..., start : start + 2] = (factor * own).half().view(torch.uint8)

    scales = (torch.rand(*blocks.shape[:-1], 2) + 0.5) * (torch.randint(2, (*blocks.shape[:-1], 2)) * 2 - 1)
    set_scales(1.0)
    set_scales(deviation / form.decode(blocks.flatten(-2)).std())
    return blocks.flatten(-2)


def with_random_blocks(model, names, exact=True):
    """A copy whose matrices take these formats in turn where they fit, and one with them unpacked."""
    quantized, dense = copy.deepcopy(model), copy.deepcopy(model)
    made = {}
    for module, twin in zip(quantized.modules(), dense.modules(), strict=True):
        for (key, old), plain in zip(
            list(module.named_parameters(recurse=False)), twin.parameters(False), strict=True
        ):
            name, flipped = names[len(made) % len(names)], type(module).__name__ == "Conv1D"
            shape = old.shape[::-1] if flipped else old.shape
            if id(old) not in made and old.ndim in (2, 3) and shape[-1] % FORMATS[name].size == 0:
                tensor = QuantizedTensor(
                    random_blocks(name, *shape), name, old.shape, old.dtype, exact, flipped
                )
                made[id(old)] = old, torch.nn.Parameter(tensor, requires_grad=False)
                plain.data = tensor.dequantize().contiguous()
            if id(old) in made:
                setattr(module, key, made[id(old)][1])
    return quantized, dense


@pytest.fixture(autouse=True)
def references_on_the_cpu(monkeypatch):
    """For tests that take what the CPU computes as right. Its own kernels may round activations to 8 bits."""
    monkeypatch.setattr(operations, "has_cpu_kernels", lambda: False)
