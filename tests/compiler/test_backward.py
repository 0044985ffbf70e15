"""The rewrites of a training graph change no result, and a bound on magnitudes is one."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from potluck.backends.interface import Split
from potluck.backends.torch.codegen import compile_split
from potluck.compiler.passes.training.backward import simplify_backward
from potluck.compiler.passes.training.magnitudes import Magnitudes
from potluck.compiler.trace.capture import capture
from potluck.compiler.trace.gradients import Gradients
from potluck.compiler.trace.tree_spec import flatten
from potluck.ir.builder import begin_copy
from potluck.ir.graph import Weight
from potluck.ir.ops import Value, aten
from potluck.ir.symbols import Binding, specialize
from potluck.weights.sources import Sources


def traced(function, *tensors):
    """The graph of a loss and its gradients for the tensors."""
    model, sources = nn.ParameterList(tensors), Sources()
    weights = {id(p): Weight(sources.of("", p), tuple(p.shape), p.dtype) for p in model}
    subject = Gradients(lambda model, _: (function(*model),), model, list(model), weights, sources)
    return specialize(capture(subject, flatten(())[1], [], {}).graph, Binding({}))


def results(graph):
    run = compile_split(Split(graph.ops, tuple(graph.weights), graph.outputs), torch.device("cpu"))
    return run(*(weight.load() for weight in graph.weights.values()))


def labels():
    return torch.tensor([0, 3, 5, 3, 1])


def turned(x, cut):
    return torch.cat([-x[:, cut:], x[:, :3]], 1).sin().sum()


REWRITTEN = {
    "mean": lambda x: functional.cross_entropy(x * 30, labels(), ignore_index=3),
    "sum": lambda x: functional.cross_entropy(x + 1e4, labels(), ignore_index=0, reduction="sum"),
    "each": lambda x: functional.cross_entropy(x, labels(), reduction="none").square().sum(),
    "two ends": lambda x: turned(x, 3),
}
KEPT = {
    "class weights": lambda x: functional.cross_entropy(x, labels(), torch.arange(6.0)),
    "smoothing": lambda x: functional.cross_entropy(x, labels(), label_smoothing=0.1),
    "other axis": lambda x: functional.nll_loss(x.log_softmax(0), labels()),
    "overlapping ends": lambda x: turned(x, 2),
}


@pytest.mark.parametrize("name", [*REWRITTEN, *KEPT])
def test_rewritten_gradients_are_autograds(name):
    torch.manual_seed(0)
    graph = traced((REWRITTEN | KEPT)[name], torch.randn(5, 6))
    rewritten = simplify_backward(graph)
    torch.testing.assert_close(results(rewritten), results(graph))
    slow = (aten._log_softmax.default, aten.slice_backward.default)
    assert any(op.target in slow for op in rewritten.ops) == (name in KEPT)


def normalized(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


BOUNDED = {
    "gated": lambda a, b, w: functional.silu(a) * b,
    "its gradient": lambda a, b, w: aten.silu_backward(a * b, b),
    "rotary": lambda a, b, w: a * w.cos() + torch.cat([-a[:, 3:], a[:, :3]], 1) * w.sin(),
    "gelu": lambda a, b, w: 0.5 * a * (1.0 + b.tanh()) - 3,
    "norm": lambda a, b, w: w * normalized(a.exp()),
    "dropout": lambda a, b, w: a.softmax(-1) * (b > 0) * 1.5,
}
SCANNED = {
    "three factors": lambda a, b, w: a * b * a,
    "small tanh": lambda a, b, w: (a * 1e-9).tanh(),
    "by columns": lambda a, b, w: a * w,
    "not a norm": lambda a, b, w: w * (a * torch.rsqrt(b.pow(2).mean(-1, keepdim=True) + 1e-6)),
}


@pytest.mark.parametrize("name", [*BOUNDED, *SCANNED])
def test_a_bound_holds_and_is_within_a_few_octaves(name):
    torch.manual_seed(0)
    function, tensors = (BOUNDED | SCANNED)[name], (*torch.randn(2, 50, 6) * 5, torch.randn(6))
    graph = traced(lambda *given: function(*given).detach().sum(), *tensors)
    builder, new = begin_copy(graph)
    for op in graph.ops:
        new.update(zip(op.outputs, builder.copy(op, new), strict=True))
    x = next(op.args[0] for op in builder.ops if op.target is aten.sum.default)
    magnitudes = Magnitudes(builder)
    magnitudes.products.update(value for value in builder.weights if len(value.shape) == 2)
    bound, reads_x = magnitudes.of(x), False
    if isinstance(bound, Value):
        graph = builder.graph((), [bound])
        (bound,), reads_x = results(graph), any(x in op.inputs for op in graph.ops)
    assert 1 <= bound / function(*tensors).abs().max() <= 16 and reads_x == (name in SCANNED)
