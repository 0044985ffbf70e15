"""What cannot work is an error that says why. `torch.compile` takes the models that branch on values."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from wrapping.loops import DEVICE, batch, gradients, loss_of, perceptron, train

import potluck

pytestmark = pytest.mark.slow


@pytest.fixture
def model():
    yield (wrapped := potluck.wrap(perceptron(), "cpu"))
    potluck.unwrap(wrapped)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "nn.Module", lambda: potluck.wrap(abs)),
        (ValueError, "precision", lambda: potluck.wrap(perceptron(), "cpu", precision="fp8")),
        (ValueError, "2 entries for 1", lambda: potluck.wrap(perceptron(), "cpu", memory=[1, 2])),
        (ValueError, "Call the model once", lambda: potluck.wrap(nn.LazyLinear(2), "cpu")),
        (potluck.Error, "is on meta", lambda: potluck.wrap(perceptron().to("meta"), "cpu")),
        (MemoryError, "Raise memory=", lambda: loss_of(potluck.wrap(perceptron(), "cpu", memory=2000))),
    ],
)
def test_bad_arguments_are_named(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("move", [lambda m: m.to("meta"), lambda m: m.to("cuda"), lambda m: m[0].cuda()])
def test_moving_names_the_frameworks_switches_and_harms_nothing(model, move):
    before = loss_of(model)
    with pytest.raises(potluck.Error, match='use_cpu=True and Lightning accelerator="cpu"'):
        move(model)
    assert loss_of(model) == before


@pytest.mark.parametrize("register", ["register_forward_hook", "register_full_backward_hook"])
def test_a_hook_inside_is_refused_and_one_on_the_called_module_fires(model, register):
    seen = []
    loss_of(model)
    refused = pytest.raises(potluck.Error, match="on 2 would never fire")
    with getattr(model[2], register)(lambda *_: seen.append(1)), refused:
        loss_of(model)
    with getattr(model, register)(lambda *_: seen.append(2)):
        model(batch()[0].requires_grad_()).sum().backward()
    assert seen == [2]


def test_a_second_derivative_and_a_stale_backward_pass_are_refused(model):
    x = batch()[0].requires_grad_()
    with pytest.raises(potluck.Error, match="second derivative"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    early, late = loss_of(model), loss_of(model)
    early.backward()
    with pytest.raises(RuntimeError, match="second time"):
        early.backward()
    potluck.AdamW4bit(model.parameters()).step()
    with pytest.raises(RuntimeError, match=r"0\.bias was modified"):
        late.backward()
    with pytest.raises(potluck.Error, match=r"torch\.func"):
        torch.vmap(model)(x)
    with pytest.raises(potluck.Error, match="one gradient at a time"):
        torch.autograd.functional.jacobian(model, x, vectorize=True)
    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(potluck.Error, match="forward-mode"):
        model(forward_ad.make_dual(x, x))


class Custom(nn.Linear):
    def __init__(self, rest):
        super().__init__(6, 3)
        self.rest, self.kept, self.outside = rest, [], [torch.ones(3, requires_grad=True)]

    def forward(self, x):
        return self.rest(self, super().forward(x))


@pytest.mark.parametrize(
    ("message", "rest"),
    [
        ('options={"gradients": True}', lambda _, y: y if y.sum() > 0 else -y),
        ("adds to the list kept", lambda self, y: self.kept.append(y) or y),
        ("neither a parameter", lambda self, y: y * self.outside[0]),
        ("would never fire", lambda _, y: y.register_hook(lambda _: None) and y),
    ],
)
def test_code_that_a_graph_would_get_wrong_is_refused(message, rest):
    with pytest.raises(potluck.Error, match=message):
        loss_of(potluck.wrap(Custom(rest), "cpu"))


def test_the_gradient_of_a_result_that_feeds_another_is_not_given_in_part():
    hidden, loss = potluck.wrap(Custom(lambda _, y: (y, y.square().sum())), "cpu")(batch()[0])
    hidden.retain_grad()
    with pytest.raises(potluck.Error, match="retain_grad"):
        loss.backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_autograd_grad_of_such_a_result_is_whole_or_refused(compiled):
    plain = Custom(lambda _, y: (y, (z := y.tanh()), z.square().sum()))
    model = copy.deepcopy(plain)
    options = {"devices": "cpu", "gradients": True}
    run = torch.compile(model, backend="potluck", options=options) if compiled else potluck.wrap(model, "cpu")
    for extra in ([], [model.weight]):
        for outside in (0, 1):
            y, _, loss = run(batch()[0])
            with pytest.raises(potluck.Error, match="miss what reaches it through another result"):
                torch.autograd.grad(loss + y.sum() if outside else loss, [y, *extra])

    def whole(run, weight):
        y, z, loss = run(batch()[0])
        loss /= 2
        return (
            torch.autograd.grad(y.square().sum(), [y, weight], retain_graph=True),
            torch.autograd.grad(loss + y.sum() + z.mean(), [loss, weight], retain_graph=True),
            torch.autograd.grad(loss, weight),
        )

    torch.testing.assert_close(whole(run, model.weight), whole(plain, plain.weight))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8))
        self.left, self.right = nn.Linear(8, 3), nn.Linear(8, 3).requires_grad_(False)

    def forward(self, x):
        hidden = self.first(x)
        return self.left(hidden) if hidden[0, 0] > 0 else self.right(hidden.tanh())


def test_torch_compile_gives_gradients_across_branches_only_when_asked(traffic):
    torch.manual_seed(0)
    plain = Branching()
    model = copy.deepcopy(plain)
    compiled = torch.compile(model, backend="potluck", options={"devices": DEVICE, "gradients": True})
    expected = train(plain, torch.optim.SGD(plain.parameters(), 0.1), 6)
    assert train(compiled, torch.optim.SGD(model.parameters(), 0.1), 6) == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close((model.state_dict(), gradients(model)), (plain.state_dict(), gradients(plain)))
    assert traffic.runs >= 6 * 4  # Two graphs, in both directions.
    assert not torch.compile(model, backend="potluck", options={"devices": "cpu"})(batch()[0]).requires_grad


def test_batch_norm_without_momentum_checks_its_inputs_rank():
    norm = potluck.wrap(nn.Sequential(nn.BatchNorm1d(3, momentum=None)), "cpu")
    with pytest.raises(ValueError, match="expected 2D or 3D input"):
        norm(torch.randn(2, 3, 4, 4))
    potluck.unwrap(norm)
