import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from optim.runs import network, same_weights, steps

from potluck import AdamW4bit
from potluck.optim import codecs


def through_a_file(state, **options):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **options)


def started(build=AdamW4bit, *where, **options):
    model = network(*where)
    optimizer = build(model.parameters(), **options)
    steps(model, optimizer, range(5))
    return model, optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("way", ["file", "memory", "deepcopy", "pickle"])
def test_a_resumed_run_is_bit_identical(device, dtype, codes, way):
    model, optimizer = started(AdamW4bit, device, dtype, lr=3e-3, codes=codes)
    if way == "deepcopy":
        other, resumed = copy.deepcopy((model, optimizer))
    elif way == "pickle":
        other, resumed = pickle.loads(pickle.dumps((model, optimizer)))
    else:
        other, state = copy.deepcopy(model), optimizer.state_dict()
        resumed = AdamW4bit(other.parameters())
        resumed.load_state_dict(through_a_file(state, map_location="cpu") if way == "file" else state)
    assert steps(model, optimizer, range(5, 9)) == steps(other, resumed, range(5, 9))
    assert same_weights(model, other)


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_state_moves_between_cpu_and_gpu(source, target, codes):
    model, optimizer = started(AdamW4bit, source, codes=codes)
    other = copy.deepcopy(model).to(target)
    moved = AdamW4bit(other.parameters())
    moved.load_state_dict(through_a_file(optimizer.state_dict()))
    for a, b in zip(model.parameters(), other.parameters(), strict=True):
        b.grad = a.grad.to(target)
    optimizer.step()
    moved.step()
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=1e-6, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_run_switches_from_torch_adamw(device, dtype, codes):
    model, optimizer = started(torch.optim.AdamW, device, dtype, lr=1e-2, betas=(0.8, 0.9))
    other, before = copy.deepcopy(model), model[0].weight.detach().clone()
    ours = AdamW4bit(other.parameters(), codes=codes)
    ours.load_state_dict(through_a_file(optimizer.state_dict()))
    assert ours.param_groups[0]["betas"] == (0.8, 0.9)
    assert f"{codes}_codes" in ours.state[other[0].weight]
    steps(model, optimizer, [5])
    steps(other, ours, [5])
    assert ours.state[other[0].weight]["step"] == 6
    theirs_moved, ours_moved = ((net[0].weight - before).float() for net in (model, other))
    assert (ours_moved - theirs_moved).norm() < 0.25 * theirs_moved.norm()


def test_an_empty_state_loads():
    model, optimizer = started()
    optimizer.load_state_dict(AdamW4bit(model.parameters(), lr=0.5).state_dict())
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 0.5


def test_hooks_see_whole_states():
    _, optimizer = started()
    seen = []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(len(o.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [4, 4]


def edited(edit):
    state = copy.deepcopy(started()[1].state_dict())
    edit(state["param_groups"][0], state["state"][0])
    return state


REFUSED = {
    "Upgrade potluck": lambda: edited(lambda group, _: group.update(format_version=2)),
    "groups of": lambda: edited(lambda group, _: group["params"].pop()),
    "needs a log_codes of shape": lambda: edited(lambda _, s: s.update(log_codes=s["log_codes"][1:])),
    "were cast": lambda: edited(lambda _, s: s.update(log_scales=s["log_scales"].float())),
    "neither AdamW4bit's": lambda: edited(lambda _, s: s.pop("log_scales")),
    "damaged": lambda: edited(lambda _, s: s.update(step=-1)),
    "no amsgrad": lambda: started(torch.optim.AdamW, amsgrad=True)[1].state_dict(),
    "Adam with weight decay": lambda: started(torch.optim.Adam, weight_decay=0.1)[1].state_dict(),
    "lack": lambda: started(torch.optim.SGD, momentum=0.9)[1].state_dict(),
    "optimizer.state_dict": lambda: network().state_dict(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_state_that_does_not_fit_is_refused_and_nothing_is_lost(message):
    (model, optimizer), (other, untouched) = started(), started()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(REFUSED[message]())
    assert steps(model, optimizer, range(3)) == steps(other, untouched, range(3))


def test_format_version_1_opens_and_steps_as_it_did():
    """The file has a parameter in each form, their state after three steps, and the fourth step."""
    stored = torch.load(Path(__file__).with_name("state-v1.pt"), weights_only=True)
    params = stored["params"]
    optimizer = AdamW4bit([{"params": params[:2]}, {"params": params[2:]}])
    optimizer.load_state_dict(stored["optimizer"])
    for param, grad in zip(params, stored["grads"], strict=True):
        param.grad = grad
    optimizer.step()
    torch.testing.assert_close(params, stored["next_params"], rtol=0, atol=1e-6)
    codes = optimizer.state[params[0]]["log_codes"]
    assert (codes == stored["next_log_codes"]).float().mean() > 0.999
    assert codecs.decode("log", codes, optimizer.state[params[0]]["log_scales"])[1].min() > 0
