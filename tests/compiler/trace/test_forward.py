"""Whatever a forward pass does, a program gives what eager torch gives, or says why it cannot."""

import copy
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import potluck
from potluck.errors import CaptureError

ROWS = (5, 2, 7, 3, 1, 5)


def check(model, rows=ROWS, device="cpu"):
    """Results, inputs and buffers must equal those of an eager twin. Gives the number of captures."""
    torch.manual_seed(0)
    is_module = isinstance(model, nn.Module)
    twin = copy.deepcopy(model).eval() if is_module else model
    with potluck.schedule(model, device) as program:
        for count in rows:
            ours = torch.randn(count, 8)
            theirs = ours.clone()
            with torch.no_grad():
                torch.testing.assert_close(program(ours), twin(theirs), equal_nan=True)
            torch.testing.assert_close(ours, theirs)
            if is_module:
                torch.testing.assert_close(model.state_dict(), twin.state_dict())
        return program._captures.count


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.linear = function, nn.Linear(8, 8)
        self.register_buffer("a", torch.randn(8))
        self.register_buffer("b", torch.randn(8))
        self.register_buffer("table", torch.arange(2.0), persistent=False)
        self.plain, self.kept, self.tables = torch.ones(8), [], {"by size": {}}

    def forward(self, x):
        return self.function(self, x)


ONE_TRACE = {
    "root": lambda x: x / x.shape[0] ** 0.5,
    "float": lambda x: (x > 0).long() * (x.shape[0] / 1),
    "floor of a negative": lambda x: x * (-x.shape[0] // 2) + (-x.shape[0] % 3),
    "fill": lambda x: torch.full((2,), x.shape[0] / 2),
    "last row": lambda x: x[-1] + x[0],
    "backwards": lambda x: torch.arange(x.shape[0] - 1, -1, -1),
    "type of a size": lambda x: x * 2 if isinstance(x.shape[0], int) else x,
    "type of a ratio": lambda x: x * 2 if isinstance(x.shape[0] / 2, float) else x,
}


@pytest.mark.parametrize("name", ONE_TRACE)
def test_arithmetic_on_sizes_needs_one_trace(name):
    assert check(ONE_TRACE[name], rows=(5, 7, 12, 6)) == 1


ON_SIZES = {
    "clamped": lambda x: (x[:4] * 2, x[-4:] * 2, x[2:-2] * 2),
    "bound that turns negative": lambda x: x[x.shape[0] - 4 :] * 2,
    "squeezed": lambda x: (x[1:].squeeze() * 2, x[::3].squeeze(0) * 2),
    "branch": lambda x: x + 1 if x.shape[0] % 2 else x - 1,
    "pieces": lambda x: [piece * 2 for piece in (*x.split(2), *x.tensor_split(3), *x)],
    "padded": lambda x: F.pad(x, (0, 0, 0, -x.shape[0] % 4)).unflatten(0, (x.shape[0] + 3 >> 2, 4)).sum(1),
    "math": lambda x: x * math.log(x.shape[0] + 1) * round(x.shape[0] / 2) * np.sqrt(x.shape[0]),
    "power": lambda x: x * 2 ** (3 - x.shape[0]),
    "truth": lambda x: x * (x.shape[0] > 3),
    "text": lambda x: x * {f"{n} rows": n for n in range(9)}.get(f"{x.shape[0]} rows", -1),
    "joined with nothing": lambda x: torch.cat([x[3:], torch.tensor([]), x[:1]]),
}


@pytest.mark.parametrize("name", ON_SIZES)
def test_code_that_depends_on_sizes_is_right_at_each(name):
    torchs_own_fault = name == "pieces" and torch.__version__ < "2.13"  # It cannot split an empty fake.
    check(ON_SIZES[name], rows=ROWS if torchs_own_fault else (*ROWS, 0))


def test_sizes_that_were_equal_may_part():
    with potluck.schedule(lambda a, b: a.sum(0) * b.shape[0] + b.mean(0), "cpu") as program:
        for rows, others in [(3, 3), (4, 4), (4, 5), (7, 2), (6, 6)]:
            a, b = torch.randn(rows, 2), torch.randn(others, 2)
            torch.testing.assert_close(program(a, b), a.sum(0) * others + b.mean(0))
        assert program._captures.count == 2


IN_PLACE = {
    "pow": lambda x: x.abs().pow_(2).pow_(x.sigmoid()),
    "transpose": lambda x: x.clone().transpose_(0, 1).add_(1),
    "floor divide": lambda x: x.clone().floor_divide_(x.abs() + 1),
    "shift": lambda x: (x > 0).long().__ilshift__(2),
    "narrow sum": lambda x: (x > 0).int().cumsum_(0),
    "wider scalar": lambda x: x.sum().add_(x.double().sum()) * 2,
    "comparison": lambda x: x.clone().gt_(0).logical_not_(),
    "default argument": lambda x: x.clone().bernoulli_().mul_(0),
    "out": lambda x: torch.add(x, 1, out=torch.empty(0)),
    "two outs": lambda x: torch.max(x, 1, out=(torch.empty(x.shape[0]), torch.empty(0, dtype=torch.int64))),
    "input": lambda x: x[:, 1].add_(1) * 2,
    "literal": lambda x: torch.tensor([1.0, 2.0]).add_(x.sum()) * torch.tensor(0.0).add_(x.sum()),
    "dense strides": lambda x: (x * 2).view(-1).as_strided((2, 2), (1, 2)) * 1,
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_operations_in_place_are_right(name):
    check(IN_PLACE[name], rows=(5, 3, 1))


VIEWS = {
    "transposed rows": lambda y: y.T[1:3],
    "diagonal": lambda y: y.diagonal(),
    "piece": lambda y: y.chunk(2, 1)[1],
    "reshape that copies": lambda y: y.T.reshape(-1),
    "reshape that copies unless of one row": lambda y: y[1:, :4].reshape(-1),
    "casts to what it is": lambda y: y.type_as(y).float().contiguous(),
    "dropout": lambda y: F.dropout(y, 0.5, training=False),
    "einsum": lambda y: torch.einsum("ij->ji", y),
    "more axes": torch.atleast_3d,
    "data": lambda y: y.data,
    "bits": lambda y: y[:, 2:].view(torch.int32)[:, ::2],
    "imaginary part": lambda y: torch.view_as_complex(y.view(-1, 4, 2)).imag,
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_write_through_a_view_shows_in_every_other(name):
    def function(x):
        y = x * 2
        earlier = y[:, 1:]
        VIEWS[name](y).add_(1 << 20 if name == "bits" else 1)
        return y, earlier

    check(function, rows=(5, 2, 3))


def adds_to_lists(x):
    both = [x * 2, x * 3]
    torch._foreach_add_(both, 1)
    return both


def forces(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin().sum(), x)[0]


def narrowed(x):
    with torch.autocast("cpu"):
        return x @ x.T


@pytest.mark.parametrize("function", [adds_to_lists, forces, narrowed, torch.vmap(lambda row: row.dot(row))])
def test_torchs_transforms_work_inside_a_model(function):
    check(function, rows=(5, 3))


def averages(model, x):
    model.a.mul_(0.9).add_(x.sum(0))
    return x + model.a


def swaps(model, x):
    model.a, model.b = model.b, model.a
    return x + model.a


def clamps(model, x):
    model.linear.weight.data.clamp_(-0.1, 0.1)
    return model.linear.to(x.device)(x)


def lengthens_a_table(model, x):
    if x.shape[0] > model.table.shape[0]:
        model.register_buffer("table", torch.arange(x.shape[0]).float(), persistent=False)
    return x + model.table[: x.shape[0], None]


@pytest.mark.parametrize("function", [averages, swaps, clamps, lengthens_a_table])
def test_a_model_may_change_its_own_tensors(function):
    check(Model(function))


def test_a_trace_leaves_nothing_in_the_model():
    def keeps(model, x):
        model.kept.append(x)
        model.last = x
        return x + model.tables["by size"].setdefault(8, torch.arange(8.0))

    model = Model(keeps)
    check(model)
    assert model.training and model.linear.training and not hasattr(model, "last")
    assert (model.kept, model.tables) == ([], {"by size": {}})
    assert not model._forward_hooks and not model._forward_pre_hooks


def hooked():
    model = nn.Sequential(nn.Linear(8, 8))
    model[0].register_forward_hook(lambda module, inputs, output: output * 2)
    model.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    return model


def sharing_storage():
    model = Model(lambda model, x: model.linear(x) + x @ model.flipped + model.row)
    model.flipped, model.row = map(nn.Parameter, (model.linear.weight.data.T, model.linear.weight.data[1]))
    return model


MODELS = {
    "hooks": hooked,
    "shared storage": sharing_storage,
    "inference mode": torch.inference_mode()(lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "LSTM": lambda: nn.LSTM(8, 4, 2, bidirectional=True),
    "GRU": lambda: nn.GRU(8, 4),
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16),
}


@pytest.mark.parametrize("name", MODELS)
def test_torchs_ways_to_build_a_model_work(name):
    check(MODELS[name](), rows=(5, 3))


def assigns_data(model, x):
    x.data = x.data.sign()
    return x + 1


def assigns_a_weights_data(model, x):
    model.linear.weight.data = model.linear.weight.data.sign()
    return model.linear(x)


def remembers_rows(model, x):
    model.table = torch.cat([model.table, x[:, 0]])
    return model.table.sum()


def seeds_itself(model, x):
    return x + torch.randn(8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (assigns_data, r"\.data\.copy_"),
        (assigns_a_weights_data, r"\.data\.copy_"),
        (remembers_rows, "gives table another shape"),
        (seeds_itself, "generator"),
        (lambda model, x: model.plain.add_(1), "neither a parameter nor a buffer"),
        (lambda model, x: x[1:].as_strided((2,), (1,)), "as_strided"),
    ],
)
def test_what_a_graph_would_get_wrong_is_refused(function, reason):
    model = Model(function)
    with pytest.raises(CaptureError, match=reason):
        check(model)
    torch.testing.assert_close(model.state_dict(), Model(function).state_dict())
    assert "data" not in vars(torch.Tensor) and "__getattribute__" not in vars(torch.SymInt)


@pytest.mark.slow
def test_torchs_cond_is_refused_and_still_works_afterwards():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))

    with pytest.raises(CaptureError, match="cannot hold torch's cond"):
        check(function)
    assert function(torch.ones(1)) == 2


def test_a_parameter_that_is_cast_is_still_a_parameter():
    def function(model, x):
        model.linear.weight = model.linear.weight
        return model.linear(x) * model.linear.weight.requires_grad

    model, x = Model(function), torch.randn(2, 8)
    with potluck.schedule(model, "cpu", dtype=torch.float64) as program:
        torch.testing.assert_close(program(x), Model(function).double()(x.double()))


def test_a_lazy_module_is_refused_with_the_remedy():
    with pytest.raises(CaptureError, match="called once"):
        potluck.schedule(nn.LazyLinear(3), "cpu")(torch.ones(2, 8))


def test_a_write_to_memory_that_two_tensors_share_is_refused():
    model = Model(lambda model, x: model.a.add_(1) + model.b)
    model.b = model.a.view(8)
    with pytest.raises(CaptureError, match="shares"):
        check(model)
    x = torch.zeros(3, 2)
    with potluck.schedule(lambda a, b: a.add_(1) + b, "cpu") as program:
        for pair in [(x, x), (x[1:], x[:-1])]:
            with pytest.raises(ValueError, match="Pass a clone"):
                program(*pair)
        assert program(x[0], x[1]).tolist() == [1, 1]
        assert program(x[:, 0], x[:, 1]).tolist() == [3, 1, 1]


def test_inputs_that_are_only_read_may_be_strided_or_the_same():
    x = torch.randn(4, 4)
    with potluck.schedule(lambda a, b: a.reshape(-1) * 2 + b.flatten(), "cpu") as program:
        for a, b in [(x, x), (x.T, x), (x[0].expand(4, 4), x.T)]:
            torch.testing.assert_close(program(a, b), a.reshape(-1) * 2 + b.flatten())


CARRIES = """
import torch, potluck
class Model(torch.nn.Module):
    def forward(self, x):
        self.total = self.total + x
        return self.total
model = Model()
model.total = torch.zeros(2)
potluck.schedule(model, "cpu")(torch.ones(2))
"""


@pytest.mark.slow
def test_a_warning_of_the_trace_reaches_the_terminal():
    """In a process of its own, since pytest would catch a warning that is never printed."""
    errors = subprocess.run(
        [sys.executable, "-c", CARRIES], check=True, capture_output=True, text=True
    ).stderr
    assert "changes total in every call" in errors
