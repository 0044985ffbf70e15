"""A wrapped model's tensors always read as current, and writes to them always count."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel
from wrapping.loops import (
    DEVICE,
    batch,
    loss_of,
    merging,
    perceptron,
    products_on_the_host,
    same_as_plain,
    train,
)

import potluck
from potluck.wrapping.methods import wrappings_of


def saved(item):
    torch.save(item, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


READS = [
    lambda t: t.detach().clone(),
    lambda t: t.data + 0,
    lambda t: torch.tensor(t.tolist()),
    lambda t: torch.from_numpy(t.detach().numpy().copy()),
    lambda t: torch.cat([t, t]),
    lambda t: torch.add(torch.zeros(()), other=t),
    lambda t: torch.zeros(t.shape).copy_(t),
    lambda t: torch.stack(list(t)),
    lambda t: torch.tensor(float(repr(t).split("[[")[1].split(",")[0])).round(decimals=3),
    torch.tensor,  # These three go round the tensor's class.
    lambda t: torch.as_tensor(t, dtype=torch.float64),
    lambda t: torch.asarray(t, copy=True, requires_grad=t.requires_grad),
    lambda t: nn.Parameter(t).clone(),
    copy.deepcopy,
    saved,
    lambda t: pickle.loads(pickle.dumps(t)),
]
WRITES = [
    lambda m: nn.init.constant_(m[0].weight, 0.1),
    lambda m: m[0].weight.data.mul_(2),
    lambda m: m[2].weight.data.mul_(2),
    lambda m: m[2].weight[1].data.zero_(),
    lambda m: m[0].weight.detach().numpy().__setitem__(0, 0.3),
    lambda m: setattr(m[2].weight, "data", torch.eye(8)),
    lambda m: m.load_state_dict({name: -tensor for name, tensor in m.state_dict().items()}),
    lambda m: m.load_state_dict({name: -tensor for name, tensor in m.state_dict().items()}, assign=True),
    lambda m: nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(m.parameters()) / 2, m.parameters()
    ),
    lambda m: m.__setitem__(4, nn.Linear(8, 3)),
    lambda m: m.to("cpu").bfloat16().float(),
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_every_way_of_reading_gives_the_current_numbers():
    def loop(model):
        optimizer, seen = potluck.AdamW4bit(model.parameters(), lr=0.05), []
        for read in READS:
            for get in (lambda: model[0].weight, lambda: model[0].weight.grad):
                train(model, optimizer, 1)
                seen.append(read(get()))
        assert all(type(each) in (torch.Tensor, nn.Parameter) for each in seen)
        return seen

    same_as_plain(loop, devices="cpu")


@pytest.mark.slow
def test_every_way_of_writing_takes_effect_on_trained_and_frozen_weights():
    def loop(model):
        model[2].requires_grad_(False)
        seen = []
        for write in WRITES:
            seen += train(model, potluck.AdamW4bit(model.parameters(), lr=0.05), 1)
            write(model)
            seen.append(model(batch()[0]))
        return seen

    same_as_plain(loop, atol=1e-4)


class Wide(nn.Linear):
    def forward(self, x):
        return (y := super().forward(x)).square().mean(), y.repeat(1, 2000)


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:.*torch.jit.script")
def test_code_in_cpp_gets_current_numbers_or_an_error():
    scripted = torch.jit.CompilationUnit("def double(x):\n  return x + x\ndef turn(x):\n  return x.t() + 0\n")

    def loop(model):
        loss, large = model(batch()[0])
        seen = [torch.tensor(large)]
        loss.backward()
        (optimizer := potluck.AdamW4bit(model.parameters(), lr=0.05)).step()
        assert model.weight.stride() == (6, 1) and model.weight.is_contiguous()
        seen += [scripted.double(model.weight), scripted.double(model.weight.grad)]
        optimizer.step()
        if wrappings_of(model):
            with pytest.raises(RuntimeError, match=r"Give that code tensor\.detach"):
                scripted.turn(model.weight)
        return seen, scripted.turn(model.weight.detach()), torch.tensor([2j]).conj().imag.clone()

    same_as_plain(loop, lambda: Wide(6, 6), "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.optim.SGD, potluck.AdamW4bit])
def test_an_adapter_that_merges_itself_in_eval_mode_is_right(kind):
    def loop(model):
        optimizer, seen = kind([p for p in model.parameters() if p.requires_grad], lr=0.05), []
        for _ in range(2):
            seen += [train(model.train(), optimizer, 2), model.eval()(batch()[0])]
        return seen

    same_as_plain(loop, merging)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"devices": DEVICE},
        {"replicas": f"{DEVICE}+{DEVICE}"},
        pytest.param({"devices": "cpu", "memory": "1GiB"}, marks=pytest.mark.sweep),
        pytest.param({"devices": "cuda:0", "memory": "1GiB"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_so_it_is_under_train(layout):
    torch.manual_seed(0)
    model, data = merging(), torch.utils.data.TensorDataset(*batch(rows=8))
    options = {"eval_data": data, "eval_every": 2, "steps": 4, "batch_size": 8, "lr": 0.05, "verbose": False}
    ours, eager = (
        potluck.train(model, data, lambda m, b: F.cross_entropy(m(b[0]), b[1]), **options, **each)
        for each in (layout, {"devices": "cpu"})
    )
    torch.testing.assert_close(
        *(([e.loss for e in r.eval_history], r.loss_history, r.params) for r in (ours, eager)),
        atol=2e-5,
        rtol=1e-4,
    )


@pytest.mark.slow
def test_views_that_are_kept_follow_the_weights_and_bring_a_warning():
    def loop(model):
        optimizer, seen = potluck.AdamW4bit(model.parameters(), lr=0.01), []
        array, state = model[0].bias.detach().numpy(), model.state_dict()
        for _ in range(5):
            train(model, optimizer, 1)
            seen.append(state["4.weight"].clone())
            array *= 0.5
        return seen

    same_as_plain(loop)
    with pytest.warns(UserWarning, match="holds a view of 0.bias"):
        loop(potluck.wrap(perceptron(256), DEVICE))


@pytest.mark.slow
def test_copies_and_averages_work_and_a_deep_copy_runs_on_the_device():
    def loop(model):
        optimizer, average = potluck.AdamW4bit(model.parameters(), lr=0.05), AveragedModel(model)
        for _ in range(3):
            train(model, optimizer, 1)
            average.update_parameters(model)
        return average(batch()[0]), saved(model)(batch()[0]), saved(optimizer.state_dict())["state"]

    same_as_plain(loop)
    model = potluck.wrap(perceptron(), DEVICE)
    twin, unpickled = copy.deepcopy(model), saved(model)
    with products_on_the_host() as products:
        assert torch.equal(twin(batch()[0]), model(batch()[0])) and not products
        assert unpickled(batch()[0]).shape == (5, 3) and products


@pytest.mark.slow
def test_layers_can_be_resized_and_reparametrized_and_norms_can_average_their_statistics():
    def loop(model):
        train(model, potluck.AdamW4bit(model.parameters(), lr=0.05), 1)
        model.zero_grad()
        nn.utils.parametrizations.weight_norm(model[0])
        model[2].weight.data, model[2].bias.data = torch.randn(4, 8), torch.randn(4)
        torch.optim.swa_utils.update_bn([batch(seed) for seed in range(3)], model)
        loss_of(model).backward()

    same_as_plain(
        loop, lambda: nn.Sequential(nn.Linear(6, 8, False), nn.BatchNorm1d(8), nn.Linear(8, 3)), "cpu"
    )


@pytest.mark.slow
def test_unwrap_brings_everything_home_and_leaves_the_model_as_it_was():
    def loop(model):
        optimizer = potluck.AdamW4bit(model.parameters(), lr=0.05)
        train(model, optimizer, 2)
        potluck.unwrap(model)
        assert all(type(p) is nn.Parameter and not vars(p) for p in model.parameters())
        assert [vars(m).keys() for m in model] == [vars(m).keys() for m in perceptron()]
        optimizer.step()
        return train(model, optimizer, 2)

    same_as_plain(loop)


@pytest.mark.slow
def test_a_buffer_that_the_loop_replaces_is_followed_without_a_new_capture():
    class Shifted(nn.Linear):
        def forward(self, x):
            calls.append(1)
            return super().forward(x) + self.shift

    calls, model = [], Shifted(6, 3)
    model.register_buffer("shift", torch.zeros(3))
    plain = model(batch()[0])
    potluck.wrap(model, DEVICE)
    for step in range(4):
        model.shift = torch.full((3,), float(step))
        torch.testing.assert_close(model(batch()[0]), plain + step)
    assert len(calls) == 2


def test_a_gradient_that_is_kept_outlives_zero_grad():
    def loop(model):
        loss_of(model).backward()
        kept = model[0].weight.grad
        model.zero_grad()
        loss_of(model, 1).backward()
        return kept

    same_as_plain(loop, devices="cpu")


@pytest.mark.slow
def test_potlucks_other_functions_take_a_wrapped_model_and_its_device_goes_with_it():
    model = potluck.wrap(perceptron(), "cpu")
    optimizer = potluck.AdamW4bit(model.parameters(), lr=0.05)
    with potluck.schedule(model, "cpu") as program:
        for _ in range(2):
            train(model, optimizer, 1)
            torch.testing.assert_close(program(batch()[0]), model(batch()[0]))
    data = torch.utils.data.TensorDataset(*batch())
    result = potluck.train(
        model,
        data,
        lambda m, b: F.cross_entropy(m(b[0]), b[1]),
        steps=3,
        batch_size=5,
        devices="cpu",
        verbose=False,
    )
    assert result.loss_history[0] == pytest.approx(loss_of(model).item(), rel=1e-5)
    assert loss_of(result.model) < loss_of(model)
    device = weakref.ref(wrappings_of(model)[0].mirrors.stages.first)
    del model, optimizer, program, result
    gc.collect(), gc.collect()  # Some of its references are released only by the first.
    assert device() is None
