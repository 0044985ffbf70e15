"""What stays on the device, what crosses, and what runs elsewhere."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from training.replicas.against_autograd import Pair, check

import potluck
from potluck.backends.vulkan.backend import VulkanBackend
from potluck.training.replicas.device_model import DeviceModel


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))


def batch(rows=16):
    return torch.randn(rows, 64), torch.randint(2, (rows,))


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def test_micro_batches_add_up_until_gradients_are_cleared():
    model = nn.ModuleList([network(), nn.Linear(2, 2)])  # The second gets no gradient.
    model[0][0].bias.requires_grad_(False)
    with Pair(model, lambda model, batch: loss_fn(model[0], batch)) as pair:
        pair.check(batch(), batch(), batch())
        pair.check(batch())
        assert pair.device_model.captures.count == 1


def test_steps_follow_adamw4bit_and_its_state_moves_both_ways():
    with Pair(network(), loss_fn) as pair:
        device_model, sides = pair.device_model, (pair.model, pair.twin)
        ours, theirs = (potluck.AdamW4bit(side.parameters(), lr=1e-2) for side in sides)
        for step in range(4):
            pair.check(batch())
            for param, other in zip(*(side.parameters() for side in sides), strict=True):
                other.grad = param.grad.clone()
            nn.utils.clip_grad_norm_(pair.twin.parameters(), 0.1)
            theirs.step()
            device_model.step(ours, 1.0, 0.1)
            device_model.download(pair.model.parameters())
            torch.testing.assert_close(pair.model.state_dict(), pair.twin.state_dict(), rtol=0, atol=1e-6)
            if step % 2:
                ours.state.update(device_model.download_state())
                theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
            else:
                ours.load_state_dict(theirs.state_dict())
                device_model.upload_state(ours.state)
        assert device_model.state_bytes() == 4096 * 1.0625 + 8 * (64 + 128 + 2)


def test_only_the_batch_and_the_loss_cross_in_a_step(monkeypatch):
    crossed = []
    for name in ("upload", "download"):
        real = getattr(VulkanBackend, name)
        spy = lambda self, region, what, real=real: crossed.append(what.nbytes) or real(self, region, what)  # noqa: E731
        monkeypatch.setattr(VulkanBackend, name, spy)
    with Pair(network(), loss_fn) as pair:
        optimizer = potluck.AdamW4bit(pair.model.parameters())
        for _ in range(2):
            crossed.clear()
            pair.device_model.clear_gradients()
            pair.device_model.run(pair.function, data := batch(2048), seed=0, gradients=True)
            pair.device_model.step(optimizer, 1.0, 1.0)
    assert crossed == [data[0].nbytes]  # The labels and the loss are small enough for the mailbox.


def test_an_operation_that_falls_back_is_named_and_reads_the_devices_weights():
    model = nn.Linear(4, 4, bias=False)
    with Pair(model, lambda model, _: model.weight.sort().values[:, 0].square().sum()) as pair:
        with torch.no_grad():
            model.weight.copy_(pair.twin.weight.normal_())
            pair.device_model.upload([model.weight])
            model.weight.zero_()
        pair.check(())
        assert pair.device_model.fallbacks == {"aten.sort.default"}


def test_buffers_that_take_each_others_values_are_all_read_first():
    def swaps(model, x):
        loss = (model(x) * model.first).square().sum()
        model.first, model.second = model.second, model.first + 1
        return loss

    model = nn.Linear(4, 4)
    for name in ("first", "second"):
        model.register_buffer(name, torch.rand(4))
    check(model, swaps, torch.randn(3, 4), torch.randn(3, 4))


def test_bfloat16_weights_get_bfloat16_gradients():
    inputs, labels = batch()
    check(network().bfloat16(), loss_fn, (inputs.bfloat16(), labels), tolerance=2e-2)


def test_strings_cause_a_capture_only_if_they_are_read():
    batches = [(*batch(), [f"{i}-{j}.png" for j in range(16)]) for i in range(3)]
    assert check(network(), loss_fn, *batches) == 1
    assert (
        check(network(), lambda model, batch: loss_fn(model, batch) * (1 + int(batch[2][0][0])), *batches)
        == 3
    )


def test_a_step_that_does_not_fit_raises_a_memory_error_and_a_smaller_one_then_runs():
    with Pair(network(), loss_fn) as pair:
        pair.device_model.session.machine.limits[0] = 1 << 20
        with pytest.raises(MemoryError, match="smaller batch"):
            pair.check(batch(4096))
        pair.check(batch())


def test_a_tensor_too_large_for_the_device_is_a_memory_error_and_no_fallback():
    def outer(model, x):
        y = model(x)
        return (y @ y.T).softmax(1).square().sum()

    with Pair(nn.Linear(1, 1), outer) as pair, pytest.raises(MemoryError, match="in one tensor"):
        pair.device_model.run(pair.function, torch.ones(50_000, 1), seed=0, gradients=True)


def test_a_tensor_outside_the_model_may_change_between_steps():
    factor = torch.tensor(1.0)
    with Pair(network(), lambda model, batch: factor * loss_fn(model, batch)) as pair:
        for _ in range(2):
            pair.check(batch())
            factor.mul_(3)


def test_a_label_out_of_range_is_an_index_error():
    with Pair(network(), loss_fn) as pair, pytest.raises(IndexError, match="out of range"):
        pair.device_model.run(pair.function, (batch()[0], torch.full((16,), 2)), seed=0, gradients=True)


def test_float64_is_refused_with_a_remedy():
    with pytest.raises(potluck.Error, match=r"0\.weight is a torch\.float64 .*model\.float\(\)"):
        DeviceModel(network().double(), "vulkan:0")
