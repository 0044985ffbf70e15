"""The function that the torch backends make of a split, beside the plain calls."""

import pytest
import torch
from torch.nn import functional as F

from potluck.backends.interface import Split
from potluck.backends.torch.codegen import compile_split, written_in_place
from potluck.compiler.trace.capture import capture
from potluck.compiler.trace.forward import Forward
from potluck.compiler.trace.tree_spec import flatten
from potluck.ir.symbols import Binding, specialize
from potluck.weights.sources import Sources

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def split_of(function, *tensors):
    captured = capture(Forward(function, Sources()), flatten((tensors, {}))[1], tensors, {})
    graph = specialize(captured.graph, Binding({}))
    return Split(graph.ops, graph.inputs, graph.outputs)


@pytest.mark.parametrize("device", DEVICES)
def test_results_are_written_straight_to_their_outputs(device):
    def model(x, w):
        y = F.linear(x, w)
        return y.flatten(), y + 1, x.mT * x.mT, torch.cat([y, x], -1), x @ w.T, y.mT, y.tanh()

    tensors = torch.randn(2, 3, 4, device=device), torch.randn(5, 4, device=device)
    split = split_of(model, *tensors)
    direct = written_in_place(split)
    into = {value: torch.empty(value.shape, device=device) for value in direct}
    found = compile_split(split, torch.device(device), into)(*tensors)
    torch.testing.assert_close(found, model(*tensors))
    assert list(direct.values()) == list(split.outputs[:5])
    assert [tensor.data_ptr() for tensor in found[:5]] == [tensor.data_ptr() for tensor in into.values()]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("mask_shape", [None, (1, 7), (2, 1, 1, 7), (2, 6, 1, 7)], ids=str)
def test_attention_with_grouped_heads_is_torchs(device, length, mask_shape):
    def model(q, k, v, mask=None):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    torch.manual_seed(0)
    tensors = [torch.randn(2, 6, length, 8), *torch.randn(2, 2, 2, 7, 8)]
    if mask_shape:
        tensors.append((torch.rand(mask_shape) < 0.5) | (torch.arange(7) == 0))
    (found,) = compile_split(split_of(model, *tensors), torch.device(device))(
        *(t.to(device) for t in tensors)
    )
    torch.testing.assert_close(found.cpu(), model(*tensors))
