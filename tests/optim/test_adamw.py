"""AdamW4bit wherever torch.optim.AdamW is used."""

import copy
import subprocess
import sys

import pytest
import torch
from optim.runs import network, same_weights, steps
from torch.optim import lr_scheduler

from potluck import AdamW4bit
from potluck.optim.agreement import checked_step

SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 2),
    "cosine": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 4),
    "one-cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=12),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [3]
    ),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("tensor_lr", [False, True])
def test_with_fp32_state_it_is_adamw_under_every_scheduler(device, scheduler, tensor_lr):
    results = []
    for build in (AdamW4bit, torch.optim.AdamW):
        torch.manual_seed(0)
        params = [torch.randn(50, device=device) for _ in range(3)]
        on = device if build is AdamW4bit else "cpu"
        lr = torch.tensor(0.01, device=on) if tensor_lr else 0.01
        groups = [{"params": params[:2]}, {"params": params[2:], "maximize": True, "weight_decay": 0.5}]
        optimizer = build(groups, lr=lr, betas=(0.8, 0.95), eps=1e-3)
        schedule = SCHEDULERS[scheduler](optimizer)
        for step in range(10):
            for index, param in enumerate(params):
                param.grad = torch.randn_like(param) if (step + index) % 4 else None
            optimizer.step()
            schedule.step(*([1.0] if scheduler == "plateau" else []))
        results.append(params)
    torch.testing.assert_close(*results, rtol=0, atol=2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_first_step_uses_unrounded_moments(device, dtype, codes):
    ours = torch.randn(5000, dtype=dtype, device=device)
    theirs = ours.clone()
    ours.grad = theirs.grad = torch.randn_like(ours)
    AdamW4bit([ours], codes=codes).step()
    torch.optim.AdamW([theirs]).step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6 if dtype == torch.float32 else 1e-9)


def test_it_trains_a_network(device, dtype, codes):
    model = network(device, dtype)
    losses = steps(model, AdamW4bit(model.parameters(), lr=3e-3, codes=codes), range(60))
    assert losses[-1] < losses[0] / 3


def test_a_group_added_later_starts_at_its_own_first_step(device):
    early, late = torch.zeros(5000, device=device), torch.zeros(5000, device=device)
    early.grad = late.grad = torch.ones_like(early)
    optimizer = AdamW4bit([early])
    optimizer.step()
    optimizer.add_param_group({"params": [late], "lr": 0.5, "codes": "classic"})
    optimizer.step()
    assert [optimizer.state[param]["step"] for param in (early, late)] == [2, 1]
    torch.testing.assert_close(late, torch.full_like(late, -0.5))


def test_a_parameter_without_a_gradient_is_untouched_and_changes_no_other(device):
    alone, beside = (network(device, torch.bfloat16) for _ in range(2))
    optimizers = [AdamW4bit(model.parameters()) for model in (alone, beside)]
    before = alone[0].weight.clone()
    for _ in range(3):
        beside[0].weight.grad = torch.randn_like(before)
        alone[2].weight.grad = beside[2].weight.grad = torch.randn_like(alone[2].weight)
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(alone[0].weight, before) and alone[0].weight not in optimizers[0].state
    assert torch.equal(alone[2].weight, beside[2].weight)


def test_a_closure_runs_with_gradients_and_its_loss_comes_back():
    param = torch.ones(3, requires_grad=True)

    def closure():
        loss = param.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert AdamW4bit([param]).step(closure) == 3
    assert (param < 1).all()


def test_grad_scaler_unscales_and_skips(device):
    param = torch.ones(5000, device=device, requires_grad=True)
    optimizer, scaler = AdamW4bit([param], eps=1.0, weight_decay=0), torch.amp.GradScaler(device.type)
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[param]["step"] == 1
    torch.testing.assert_close(param.detach(), torch.full_like(param, 1 - 0.5e-3))


def test_autograd_notices_the_update():
    param = torch.ones(3, requires_grad=True)
    param.grad, loss = torch.ones(3), (param * param).sum()
    AdamW4bit([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


CHANGES = {
    "state replaced": lambda p, o: o.state[p].update(log_codes=o.state[p]["log_codes"].flip(0)),
    "state's dict replaced": lambda p, o: o.state.update({p: dict(o.state[p])}),
    "state cleared": lambda p, o: o.state.clear(),
    "state offloaded": lambda p, o: o.state[p].update(log_scales=o.state[p]["log_scales"].cpu().clone()),
    "step set": lambda p, o: o.state[p].update(step=torch.tensor(40.0)),
    "data replaced": lambda p, o: setattr(p, "data", p.data + 1),
    "data transposed": lambda p, o: setattr(p, "data", p.data.t()),
    "dtype changed": lambda p, o: setattr(p, "data", p.data.bfloat16()),
    "format changed": lambda p, o: o.param_groups[0].update(codes="classic"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_address_goes_stale(device, change):
    param = torch.nn.Parameter(torch.randn(80, 80, device=device))
    optimizer, old = AdamW4bit([param], lr=0.1), []
    for step in range(4):
        if step == 2:
            param.grad = None
            CHANGES[change](param, optimizer)
        param.grad = torch.randn(80, 80).to(param)
        old.append(param.grad)
        assert checked_step(optimizer).passed


def test_a_long_transposed_parameter_is_updated_in_pieces_like_a_whole_one(device):
    whole = torch.randn(2101, 2003, device=device).bfloat16()
    pieces = whole.t().contiguous().t()
    whole.grad = pieces.grad = torch.randn_like(whole)
    optimizers = AdamW4bit([whole]), AdamW4bit([pieces])
    for optimizer in optimizers * 2:
        optimizer.step()
    assert torch.equal(whole, pieces)


@pytest.mark.parametrize("openmp", [True, False])
def test_the_number_of_threads_changes_no_bit(monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr("potluck.devices.kernels._openmp", lambda: None)
    start, grad, results, before = torch.randn(700_001), torch.randn(700_001), [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            param = start.clone()
            param.grad, optimizer = grad, AdamW4bit([param])
            optimizer.step()
            optimizer.step()
            results.append(param)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results) and not torch.equal(results[0], start)


def test_a_compiled_step_is_the_eager_one():
    eager, compiled = network(), network()
    optimizer = AdamW4bit(compiled.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    steps(eager, AdamW4bit(eager.parameters()), range(3))
    steps(compiled, optimizer, range(3))
    assert same_weights(eager, compiled)


def test_state_is_a_byte_and_a_sixteenth_a_parameter():
    param = torch.zeros(256, 256)
    param.grad, optimizer = torch.ones_like(param), AdamW4bit([param])
    optimizer.step()
    tensors = [value for value in optimizer.state[param].values() if torch.is_tensor(value)]
    assert sum(tensor.untyped_storage().nbytes() for tensor in tensors) == 1.0625 * param.numel()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must"),
        ({"lr": float("nan")}, "lr must"),
        ({"lr": torch.ones(2)}, "one element"),
        ({"eps": -1}, "eps must"),
        ({"weight_decay": -1}, "weight_decay must"),
        ({"betas": (0.9, 1.0)}, "betas must"),
        ({"codes": "linear"}, '"log" or "classic"'),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        AdamW4bit([torch.ones(1)], **options)
    with pytest.raises(ValueError, match=message):
        AdamW4bit([{"params": [torch.ones(1)], **options}])


@pytest.mark.parametrize("kind", ["sparse", "complex"])
def test_a_sparse_or_complex_gradient_is_refused_before_anything_moves(kind):
    good, bad = torch.ones(3), torch.ones(3, dtype=torch.cfloat if kind == "complex" else None)
    good.grad, optimizer = torch.ones(3), AdamW4bit([good, bad])
    if kind == "sparse":
        bad.grad = torch.ones(3)
    optimizer.step()
    before = copy.deepcopy(good)
    bad.grad = torch.ones_like(bad).to_sparse() if kind == "sparse" else torch.ones_like(bad)
    with pytest.raises(ValueError, match=f"1 (has a|is) {kind}"):
        optimizer.step()
    assert torch.equal(good, before) and optimizer.state[good]["step"] == 1


def test_a_step_imports_no_compiler():
    script = """
import sys, torch, potluck
param = torch.ones(5000)
param.grad, optimizer = torch.ones(5000), potluck.AdamW4bit([param])
optimizer.step(), optimizer.zero_grad(), optimizer.load_state_dict(optimizer.state_dict())
assert not {"torch._dynamo", "triton"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
