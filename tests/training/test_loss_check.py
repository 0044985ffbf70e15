"""Before a divided run trains, its first batch's loss is compared with the undivided one."""

from collections import Counter, deque

import pytest
import torch
from backends.vulkan.conftest import driver  # noqa: F401
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from training import toy_models as toy
from training.thread_workers import train_in_threads

import potluck
from potluck.errors import OutOfMemory
from potluck.training.parallel import loss_check
from potluck.training.parallel.trial import Trial
from potluck.training.settings import Settings
from potluck.training.task import TrainingTask

OPTIONS = {"batch_size": 8, "steps": 2, "optimizer": toy.sgd}
REFUSAL = "Dividing a batch changes its loss: the first"


def train(model, loss_fn, data=None, **options):
    options = OPTIONS | {"devices": "cpu", "micro_batch_size": 2} | options
    return potluck.train(model, data or toy.points(), loss_fn, shuffle=False, verbose=False, **options)


def summed(model, batch):
    return (model(batch[0]) - batch[1]).square().sum(), len(batch[0])


def centred(model, batch):
    return summed(model, (batch[0] - batch[0].mean(0), batch[1]))


class CentredInTraining(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0) if self.training else x)


def test_samples_that_are_mixed_only_in_training_mode_are_refused():
    model = toy.seeded(lambda: CentredInTraining(4, 2))
    with pytest.raises(potluck.Error, match=f"{REFUSAL} 8 samples"):
        train(model, summed)
    with pytest.raises(potluck.Error, match=REFUSAL):
        train_in_threads(model, toy.points(), summed, [1, 0, 3], **OPTIONS)


def test_a_difference_that_only_the_last_sample_shows_is_refused():
    def loss_fn(model, batch):
        return summed(model, (batch[0] / batch[0].abs().max().clamp(min=10), batch[1]))

    data = toy.points(16)
    train(toy.mlp(), loss_fn, data, batch_size=16)
    data.tensors[0][15] = 100
    with pytest.raises(potluck.Error, match=f"{REFUSAL} 16 samples"):
        train(toy.mlp(), loss_fn, data, batch_size=16)


def test_dropout_and_size_hide_no_difference():
    model = nn.Sequential(nn.Dropout(), toy.mlp())
    model[1].idle = nn.Parameter(torch.empty(1 << 25, dtype=torch.int8), requires_grad=False)
    with pytest.raises(potluck.Error, match=REFUSAL):
        train(model, centred)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* runs on the host")
def test_a_vulkan_worker_is_checked_on_its_device(driver):  # noqa: F811
    model, data = toy.mlp(dtype=torch.float32), toy.points(dtype=torch.float32)
    with pytest.raises(potluck.Error, match=REFUSAL):
        train_in_threads(model, data, centred, [3, 1], ["vulkan:0", "cpu"], **OPTIONS)


def test_large_tensors_limit_the_samples_that_run_together(monkeypatch):
    monkeypatch.setattr(loss_check, "_ROOM", 0)
    with pytest.raises(potluck.Error, match=f"{REFUSAL} 6 samples"):
        train(toy.mlp(), centred, batch_size=20)


def cramped(loss_fn, most):
    def within_memory(model, batch):
        if len(batch[0]) > most:
            raise OutOfMemory
        return loss_fn(model, batch)

    return within_memory


@pytest.mark.parametrize("most", [2, 4])
def test_as_many_samples_as_fit_are_compared(most):
    with pytest.raises(potluck.Error, match=f"{REFUSAL} {most} samples"):
        train(toy.mlp(), cramped(centred, most))


def test_a_batch_whose_samples_interact_is_not_divided_only_to_fit():
    with pytest.raises(MemoryError, match="Dividing a batch changes its loss, so it is not divided"):
        train(toy.mlp(), cramped(centred, 4), micro_batch_size=None)


def noisy(model, batch):
    return summed(model, (batch[0] + torch.randn(4, generator=_OWN), batch[1]))


def only_in_training(model, batch):
    assert model.training
    return summed(model, batch)


_OWN = torch.Generator()


@pytest.mark.parametrize(
    ("loss_fn", "why"),
    [(summed, None), (noisy, "random numbers"), (cramped(summed, 1), "fit"), (only_in_training, "Assertion")],
)
def test_a_check_that_cannot_be_made_says_why(loss_fn, why, caplog):
    train(toy.mlp(), loss_fn, micro_batch_size=1)
    assert [why in message for message in caplog.messages] == ([True] if why else [])


class Restless(nn.Linear):
    """Changes itself in every way that a forward pass can."""

    def __init__(self):
        super().__init__(4, 2)
        self.calls, self.log, self.loose = 0, [], torch.zeros(1)
        self.counts, self.history = Counter(a=2), {"losses": deque()}
        self.table, self.norm = (
            nn.Embedding(3, 4, max_norm=0.1),
            nn.InstanceNorm1d(1, track_running_stats=True),
        )
        self.register_buffer("unsaved", torch.zeros(1), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.log.append(1)
        self.counts["a"] += 1
        self.history["losses"].append(1)
        self.loose += 1
        self.unsaved[0] = 1
        self.weight.data = self.weight.data * 2
        torch.add(self.bias, 1, out=self.bias)
        self.table(torch.tensor([1]))
        return super().forward(self.norm(x[:, None]))


@pytest.mark.parametrize("training", [True, False])
def test_a_trial_leaves_the_model_as_it_was(training):
    model, twin = (toy.seeded(Restless) for _ in range(2))
    with Trial(model).running(training):
        model(toy.points().tensors[0])
        assert model.calls == 1 and not model.training
    assert (model.calls, model.log, model.loose, model.unsaved) == (0, [], 0, 0)
    assert (model.counts, model.history) == (twin.counts, twin.history)
    assert all(module.training for module in model.modules()) and not model._forward_hooks
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
def test_a_checkpointed_layer_is_checked_without_a_warning(caplog):
    def loss_fn(model, batch):
        return summed(lambda x: checkpoint(model[1:], model[0](x), use_reentrant=True), batch)

    train(toy.mlp(), loss_fn)
    assert not caplog.messages


def test_the_caller_compares_a_quick_batch_whole_and_a_large_model_on_few_tokens(monkeypatch):
    def loss_fn(model, batch):
        shapes.append(batch["inputs"].shape)
        return F.cross_entropy(model(batch["inputs"]).mT, batch["targets"])

    targets = torch.ones(100, dtype=torch.int64).masked_fill(torch.arange(100) < 50, -100)
    data, shapes = [{"inputs": torch.arange(100) % 5, "targets": targets}] * 9, []
    task = TrainingTask(nn.Embedding(5, 2), data, loss_fn, Settings(steps=1, batch_size=6), None)
    monkeypatch.setattr(loss_check, "_QUICK", 1e9)
    for large, shape in ((10, (6, 100)), (9, (1, 16))):
        monkeypatch.setattr(loss_check, "_LARGE", large)
        expected = loss_check.CallersLoss(task)
        theirs = loss_check.sample_loss(task, expected.probe)
        assert shapes[-1] == shape
        expected.check(theirs)
        with pytest.raises(potluck.Error, match="in a worker"):
            expected.check(theirs * 1.01)


def test_a_caller_that_takes_too_long_says_so(monkeypatch, caplog):
    monkeypatch.setattr(loss_check, "_PATIENCE", 0)
    task = TrainingTask(toy.mlp(), toy.points(), summed, Settings(steps=1), None)
    assert loss_check.CallersLoss(task).probe is None
    assert "could not check that the loss is the same in a worker" in caplog.text
