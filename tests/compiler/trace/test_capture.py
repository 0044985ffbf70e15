"""A captured step, run on the CPU, against eager autograd. Also what a Vulkan device would lack."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from training.replicas.against_autograd import same_draws
from training.replicas.architectures import bert, gpt2, images, llama, own_loss, resnet18, text

from potluck.backends.interface import Split
from potluck.backends.torch.codegen import compile_split
from potluck.backends.vulkan.compiler.lowering import lower, supports
from potluck.compiler.passes.decompose import decompose
from potluck.compiler.passes.training.recompute import recompute
from potluck.compiler.trace.captures import Captures
from potluck.compiler.trace.gradients import Gradients
from potluck.compiler.trace.tree_spec import flatten
from potluck.devices.vulkan.adapters import Limits
from potluck.errors import CaptureError
from potluck.ir.graph import DeviceState, Weight, prune
from potluck.ir.symbols import specialize
from potluck.weights.sources import Sources


class Model(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        self.linear = nn.Linear(6, 6)
        self.register_buffer("average", torch.rand(6))
        self.register_buffer("before", torch.rand(6))
        for name, part in parts.items():
            setattr(self, name, part)


class Subject:
    def __init__(self, model, loss_fn):
        self.model, self.loss_fn = model, loss_fn
        self.function = lambda model, batch: (loss_fn(model, batch),)
        self.own = dict([*model.named_parameters(), *model.named_buffers()])
        weights = {id(t): Weight(DeviceState(n), tuple(t.shape), t.dtype) for n, t in self.own.items()}
        self.subject = Gradients(self.function, model, list(model.parameters()), weights, Sources())
        self.captures = Captures()

    def graph(self, batch):
        tensors, form = flatten(batch)
        captured, binding = self.captures.find(None, self.subject, form, tensors)
        graph = decompose(specialize(captured.graph, binding), lambda op: supports(op, Limits()))
        return captured.signature, recompute(graph, int)

    def check(self, batch):
        """Returns the operations that would fall back."""
        twin, before = copy.deepcopy(self.model), copy.deepcopy(self.model.state_dict())
        versions = [tensor._version for tensor in self.own.values()]
        captured, graph = self.graph(batch)
        assert versions == [tensor._version for tensor in self.own.values()]
        torch.testing.assert_close(self.model.state_dict(), before, rtol=0, atol=0)
        weights = [
            self.own[w.source.name].detach() if w.is_cache else w.load() for w in graph.weights.values()
        ]
        run = compile_split(
            Split(graph.ops, (*graph.inputs, *graph.weights), graph.outputs), torch.device("cpu")
        )
        (loss,), *rest = run(*flatten(batch)[0], torch.tensor(7), *weights)

        with same_draws(7):
            expected = self.loss_fn(twin, copy.deepcopy(batch))
            expected.backward()
        torch.testing.assert_close(loss, expected)
        gradients = {i: p.grad for i, p in enumerate(twin.parameters()) if p.grad is not None}
        torch.testing.assert_close(
            dict(zip(captured.reached, rest, strict=False)), gradients, rtol=1e-4, atol=1e-4
        )
        changed = {
            w.source.name: new for w, new in zip(captured.changed, rest[len(gradients) :], strict=True)
        }
        torch.testing.assert_close(dict(before) | changed, dict(twin.state_dict()))
        return {op.name for op in graph.ops if not supports(op, Limits())}


def writes_through_views(model, x):
    y = model.linear(x)
    row = y[0]
    y[:, 1:3] *= 2
    y.t()[4].zero_()
    y.view(-1).add_(1)
    y[1:, ::2] = x[:-1, :3]
    return (y * row).sum()


def sums_into_a_literal(model, x):
    total = torch.tensor(0.0)
    for scale in torch.tensor([1.0, 2.0]):
        total += (model.linear(x) * scale).square().mean()
    return total


def keeps_averages(model, x):
    y = model.linear(x)
    model.before.copy_(model.average)
    model.average = 0.9 * model.average + 0.1 * y.detach().mean(0)
    with torch.no_grad():
        model.linear.bias.data.clamp_(-0.1, 0.1)
    return (y - model.before).square().sum()


def draws(model, x):
    y = F.dropout(model.linear(x), 0.3) + torch.randn_like(x) * torch.rand(x.shape[0], 1)
    y = (
        y * torch.empty_like(x).bernoulli_(0.8)
        + torch.randint(3, x.shape)
        + torch.empty_like(x).uniform_(2, 3)
    )
    return F.dropout1d(y, 0.5).square().sum() / x.shape[0]


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -2 * grad)


TEACHER = nn.Linear(6, 6)
CASES = {
    "writes through views": writes_through_views,
    "sums into a literal": sums_into_a_literal,
    "keeps averages": keeps_averages,
    "draws": draws,
    "own backward": lambda model, x: Reversal.apply(model.linear(x)).square().sum(),
    "teacher": lambda model, x: F.kl_div(
        model.linear(x).log_softmax(1), TEACHER(x).softmax(1), reduction="sum"
    ),
    "checkpoint": lambda model, x: checkpoint(lambda x: model.linear(x).sin(), x, use_reentrant=False).sum(),
    "penalty": lambda model, x: sum(p.norm() for p in model.parameters()) + model.linear(x).std(),
    "losses": lambda model, x: sum(
        loss(model.linear(x), x.sigmoid())
        for loss in (F.mse_loss, F.l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits)
    ),
    "activations": lambda model, x: sum(
        act(model.linear(x)).sum()
        for act in (F.gelu, F.silu, F.leaky_relu, F.elu, F.softplus, F.relu6, F.mish)
    ),
    "indexing": lambda model, x: model.linear(x)[torch.arange(x.shape[0]), x.argmax(1)].square().sum(),
}


def test_conjugates_have_gradients():
    def loss(model, x):
        spectrum = torch.fft.ihfft(model.linear(x))
        return (torch.fft.hfft(spectrum * 2j) * x).sum() + (spectrum.conj().imag * x[:, :4]).sum()

    assert Subject(Model(), loss).check(torch.randn(4, 6))  # Complex numbers fall back.


@pytest.mark.parametrize("name", CASES)
def test_a_capture_computes_what_eager_code_does_at_any_size(name):
    torch.manual_seed(0)
    subject = Subject(Model(), CASES[name])
    for rows in (4, 3, 6):
        assert not subject.check(torch.randn(rows, 6))
    assert subject.captures.count == 1


LAYERS = {
    "encoder": lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True),
    "LSTM": lambda: nn.LSTM(6, 4, batch_first=True),
    "GRU": lambda: nn.GRU(6, 4),
    "batch norm": lambda: nn.BatchNorm1d(3),
    "instance norm": lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
    "RMS norm": lambda: nn.RMSNorm(6),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 2)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 2)),
    "channels last": lambda: nn.Sequential(
        nn.Unflatten(2, (2, 3)), nn.Conv2d(3, 4, 2), nn.AdaptiveAvgPool2d(1)
    ).to(memory_format=torch.channels_last),
    "upsampling": lambda: nn.Sequential(
        nn.Unflatten(2, (2, 3)), nn.Upsample(scale_factor=2, mode="bilinear")
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_torchs_own_layers_need_no_fallback(name):
    def loss_fn(model, x):
        y = model.layer(model.linear(x))
        return (y[0] if isinstance(y, tuple) else y).sin().sum()

    torch.manual_seed(0)
    assert not Subject(Model(layer=LAYERS[name]()), loss_fn).check(torch.randn(2, 3, 6))


@pytest.mark.parametrize("build", [gpt2, llama, bert, resnet18])
@pytest.mark.slow
def test_a_real_architecture_takes_new_sizes_without_a_second_capture(build):
    torch.manual_seed(0)
    subject = Subject(build(layers=1), own_loss)
    for rows, length in [(2, 8), (3, 40), (4, 13)]:
        assert not subject.check(images(4 + rows) if build is resnet18 else text(rows, length))
    assert subject.captures.count == 1


def test_cross_entropy_takes_probabilities_for_labels():
    subject = Subject(Model(), lambda model, x: F.cross_entropy(model.linear(x), x.softmax(1)))
    assert not subject.check(torch.randn(4, 6))


def test_a_branch_on_a_size_is_captured_for_each_side():
    subject = Subject(Model(), lambda model, x: model.linear(x).sum() * (2 if x.shape[0] > 5 else 3))
    for rows in (2, 3, 7, 4, 9):
        subject.check(torch.randn(rows, 6))
    assert subject.captures.count == 2


def test_code_that_takes_no_symbols_is_captured_for_each_size():
    subject = Subject(Model(), lambda model, x: model.linear(x).sum() * {2: 1.0, 3: 5.0}[x.shape[0]])
    for rows in (2, 3, 2):
        subject.check(torch.randn(rows, 6))
    assert subject.captures.count == 2


def test_sparse_gradients_are_refused():
    with pytest.raises(CaptureError, match="sparse"):
        Subject(nn.Embedding(4, 2, sparse=True), lambda model, x: model(x).sum()).graph(torch.arange(3))


def test_sizes_that_were_equal_may_part():
    subject = Subject(Model(), lambda model, pair: model.linear(pair[0]).sum() * pair[1].mean())
    for rows, others in [(2, 2), (3, 3), (4, 5), (7, 3), (8, 8)]:
        subject.check((torch.randn(rows, 6), torch.randn(others)))
    assert subject.captures.count == 2


def test_endless_captures_are_warned_of():
    subject = Subject(Model(), lambda model, pair: model.linear(pair[0]).sum() * pair[1])
    with pytest.warns(UserWarning, match="captured 16 times"):
        for number in range(16):
            subject.graph((torch.ones(2, 6), number))


SEEN = torch.zeros(())


def branches(model, x):
    if model.linear(x).sum() > 0:  # here
        return x.sum()


def counts(model, x):
    return model.linear(x).sum() / (x > 0).sum().item()  # here


def selects(model, x):
    return model.linear(x)[x > 0].sum()  # here


def leaves_for_numpy(model, x):
    return model.linear(torch.from_numpy(x.numpy())).sum()  # here


def keeps_a_tally(model, x):
    SEEN.add_(x.sum())  # here
    return model.linear(x).sum()


@pytest.mark.parametrize("loss_fn", [branches, counts, selects, leaves_for_numpy, keeps_a_tally])
def test_what_cannot_be_captured_is_named_by_its_line(loss_fn):
    with pytest.raises(CaptureError, match=r'test_capture\.py", line \d+ \(.*# here\)'):
        Subject(Model(), loss_fn).graph(torch.ones(2, 6))
    assert SEEN == 0


def test_effects_that_a_graph_would_not_repeat_are_refused_or_warned_of():
    def carries(model, x):
        model.hidden = model.linear(x + model.hidden).detach()
        return model.linear(x).sum()

    def counts_calls(model, x):
        model.calls += 1
        model.last = model.linear(x)
        return model.last.sum()

    def anneals(model, x):
        nonlocal step
        step += 1
        return model.linear(x).sum() / step

    step, x, model = 0, torch.ones(2, 6), Model(hidden=torch.zeros(2, 6), calls=0)
    with pytest.raises(CaptureError, match="carries hidden"):
        Subject(model, carries).graph(x)
    with pytest.raises(CaptureError, match="random numbers"):
        Subject(model, lambda model, x: model.linear(x).sum() * random.random()).graph(x)
    with pytest.warns(UserWarning, match="changes calls"):
        Subject(model, counts_calls).graph(x)
    with pytest.warns(UserWarning, match="changes step"):
        Subject(model, anneals).graph(x)
    assert not hasattr(model, "last") and not model.hidden.any()


def test_the_backward_pass_keeps_neither_attentions_weights_nor_dropouts_masks():
    def loss_fn(model, x):
        for _ in range(4):
            x = F.scaled_dot_product_attention(*[model.linear(x)] * 3, dropout_p=0.1, is_causal=True)
        return x.sum()

    subject = Subject(Model(), loss_fn)
    x = torch.randn(2, 2, 128, 6)
    assert not subject.check(x)
    _, graph = subject.graph(x)
    forward = prune(type(graph)(graph.inputs, graph.weights, graph.ops, graph.outputs[:1])).ops
    made = {value for op in forward for value in op.outputs}
    kept = {value for op in graph.ops if op not in forward for value in op.inputs if value in made}
    assert 0 < max(value.numel for value in kept) <= x.numel()
    assert lower(Split(graph.ops, (*graph.inputs, *graph.weights), graph.outputs), Limits()).steps
