"""Stages make the update that one device makes, dropout included."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from training.stages.small_models import Stack, job, next_token, tokens

import potluck

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* runs on the host")]
SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.5)
MIXED = "vulkan:0+cpu"


def assert_as_one_device(model, data, loss_fn, replicas, shares=None, atol=2e-6, **changes):
    options = {"batch_size": 8, "steps": 2, "optimizer": SGD, "verbose": False, **changes}
    shares = shares or [[1] * len(group.split("+")) for group in replicas.split(",")]
    result = potluck.train(model, data, loss_fn, replicas=replicas, shares=shares, **options)
    options |= {"micro_batch_size": None, "recompute": "auto"}
    expected = potluck.train(model, data, loss_fn, devices="cpu", **options)
    assert result.loss_history == pytest.approx(expected.loss_history, rel=2e-5)
    torch.testing.assert_close(result.model.state_dict(), expected.model.state_dict(), rtol=0, atol=atol)
    return result, expected


@pytest.mark.parametrize(
    ("name", "lora", "replicas"),
    [
        *((name, False, "cpu+cpu") for name in ("llama", "bert", "t5", "unet")),
        *((name, True, "cpu+cpu") for name in ("gpt2", "bert", "t5", "vit")),
        *((name, False, MIXED) for name in ("gpt2", "vit")),
        *((name, True, MIXED) for name in ("llama", "unet")),
    ],
    indirect=["replicas"],
)
@pytest.mark.sweep(keep=3)
def test_real_architectures(name, lora, replicas):
    model, data, loss_fn = job(name, lora)
    result, _ = assert_as_one_device(model, data, loss_fn, replicas, batch_size=16, shuffle=False, atol=1e-5)
    assert min(result.plan.weight_bytes) > sum(result.plan.weight_bytes) / 10


@pytest.mark.parametrize("replicas", ["cpu+vulkan:0+cpu"], indirect=True)
def test_the_default_optimizer_clips_by_the_norm_of_all_stages_and_evaluation_agrees(replicas):
    def metrics(model, batch):
        return {"largest": model(batch).amax(-1).mean()}

    options = {"optimizer": None, "max_norm": 0.05, "eval_data": tokens(4), "metrics": metrics, "steps": 3}
    result, expected = assert_as_one_device(Stack(), tokens(), next_token, replicas, atol=2e-5, **options)
    assert result.eval_history[-1].loss == pytest.approx(expected.eval_history[-1].loss, rel=1e-5)
    assert result.eval_history[-1].metrics == pytest.approx(expected.eval_history[-1].metrics, rel=1e-5)
    assert result.optimizer_bytes == expected.optimizer_bytes and not result.devices[0].fallbacks
    assert_as_one_device(Stack(), tokens(), next_token, replicas, max_norm=0.05, recompute=True)


def test_micro_batches_of_other_lengths_are_in_flight_together_and_one_may_count_nothing():
    def masked(model, rows):
        labels = rows[:, 1:].flatten()
        mean = functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), labels, ignore_index=0)
        return mean * (labels != 0).sum(), (labels != 0).sum()

    data = [row[: 4 + i] for i, row in enumerate(tokens(8, 12))]
    data[2:4] = [torch.zeros(5, dtype=torch.int64)] * 2
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
    assert_as_one_device(
        Stack(), data, masked, "cpu+cpu+cpu", collate_fn=pad, micro_batch_size=2, shuffle=False
    )


def test_batch_norm_keeps_its_batch_whole_and_its_statistics():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh()) for _ in range(4)))
    data, loss_fn = list(torch.randn(16, 6)), lambda model, x: functional.mse_loss(model(x), x)
    result, _ = assert_as_one_device(model, data, loss_fn, "cpu+cpu")
    assert result.plan.micro_batch_size == [8, 8]


def test_samples_that_interact_are_not_divided():
    def contrastive(model, rows):
        pooled = model(rows).mean(1)
        return functional.cross_entropy(pooled @ pooled.T, torch.arange(rows.shape[0]))

    result, _ = assert_as_one_device(Stack(2), tokens(), contrastive, "cpu+cpu")
    assert result.plan.micro_batch_size == [8, 8]


@pytest.mark.parametrize("replicas", [f"{MIXED},cpu+cpu,cpu"], indirect=True)
def test_replicas_that_are_cut_differently_train_together(replicas):
    shares, options = [[3, 1], [1, 3], [4]], {"optimizer": None, "max_norm": 0.5, "batch_size": 6}
    result, _ = assert_as_one_device(Stack(), tokens(), next_token, replicas, shares, atol=2e-5, **options)
    assert [each.device for each in result.devices] == replicas.split(",")
    first, second, third, fourth, _ = result.plan.weight_bytes
    assert second < first and third < fourth


@pytest.mark.parametrize("replicas", [MIXED], indirect=True)
def test_a_checkpoint_resumes_on_any_other_layout(replicas, tmp_path):
    options = {"batch_size": 2, "verbose": False, "lr": 0.01}
    model, data = Stack(2, 48), tokens()  # Wide enough for 4-bit state.
    layouts = [{"replicas": replicas, "shares": [1, 1]}, {"replicas": "cpu+cpu+cpu"}, {"devices": "cpu"}]
    for steps, layout in enumerate([*layouts, layouts[0]], 1):
        result = potluck.train(
            model, data, next_token, steps=steps, checkpoint_dir=tmp_path, **layout, **options
        )
        assert result.resumed_from == steps - 1
    expected = potluck.train(model, data, next_token, steps=4, devices="cpu", **options)
    assert result.loss_history == pytest.approx(expected.loss_history, rel=1e-4)
    for name, weight in expected.params.items():  # A moment near a boundary may round to the other code.
        assert (result.params[name] - weight).abs().mean() < 1e-5
