"""`potluck.train` on Vulkan devices, alone and beside others, against the same plain loop."""

import os
import signal
import warnings

import pytest
import torch
import transformers
from backends.vulkan.conftest import driver, no_validation_message  # noqa: F401
from torch import nn
from torch.nn import functional as F
from torch.utils.data import default_collate
from training import toy_models as toy
from training.test_labels import gpt2, padded_text
from training.thread_workers import train_in_threads

import potluck
from potluck.training.parallel import choice, gradient_sync
from potluck.training.replicas.device_model import DeviceModel

pytestmark = [
    pytest.mark.usefixtures("driver"),
    pytest.mark.filterwarnings("ignore:.* runs on the host"),
]

ROUNDING = 5e-6


def mlp(width=8):
    return toy.mlp(width, torch.float32)


def points(count=23):
    return toy.points(count, torch.float32)


def train(model, data, loss_fn, devices="vulkan:0", **options):
    options = {"batch_size": 8, "shuffle": False, "verbose": False, **options}
    return potluck.train(model, data, loss_fn, devices=devices, **options)


def four_bit(parameters):
    """Toy tensors keep fp32 moments, so this runs on the device and is still a full-precision optimizer."""
    return potluck.AdamW4bit(parameters, lr=0.01, eps=1e-3, weight_decay=0.1)


@pytest.mark.parametrize(
    ("optimizer", "loss_fn", "micro_batch_size"),
    [(four_bit, toy.squared_error, 5), (four_bit, toy.masked_error, 1), (toy.sgd, toy.squared_error, 5)],
)
@pytest.mark.sweep(keep=2)
def test_one_device_equals_a_plain_loop(optimizer, loss_fn, micro_batch_size):
    """The last batch is short, and some single samples have a count of 0 and a NaN total."""
    options = {"batch_size": 9, "epochs": 1, "optimizer": optimizer, "scheduler": toy.decay, "max_norm": 0.3}
    result = train(
        mlp(), points(), loss_fn, micro_batch_size=micro_batch_size, eval_data=points(7), **options
    )
    expected = toy.plain_loop(mlp(), points(), loss_fn, **options)
    toy.assert_same(result.model, result.loss_history, expected, ROUNDING)
    held_out = loss_fn(expected[0], points(7).tensors)
    held_out = held_out[0] / held_out[1] if isinstance(held_out, tuple) else held_out
    assert result.eval_history[-1].loss == pytest.approx(held_out.item(), abs=ROUNDING)
    assert result.devices[0].fallbacks == ()


def test_only_an_optimizer_without_a_shader_gets_a_note():
    with pytest.warns(UserWarning, match="SGD runs on the host for vulkan:0, which is slower"):
        train(mlp(), points(), toy.squared_error, steps=1, optimizer=toy.sgd)
    with warnings.catch_warnings(action="error"):
        train(mlp(), points(), toy.squared_error, steps=2, scheduler=toy.decay)


def test_with_one_device_no_weight_gradient_or_state_crosses_in_a_step(monkeypatch):
    events = []
    for name in dir(DeviceModel):
        if name.startswith(("upload", "download")):
            real = getattr(DeviceModel, name)
            monkeypatch.setattr(
                DeviceModel, name, lambda *args, f=real: events.append(f.__name__) or f(*args)
            )
    train(mlp(80), points(), toy.squared_error, steps=3, max_norm=1, on_step=lambda r: events.append(r.step))
    assert events[events.index(1) :] == [1, 2, 3, "download"]


@pytest.mark.parametrize(
    ("devices", "shares", "optimizer", "buckets"),
    [
        (["vulkan:0", "cpu"], [3, 1], four_bit, False),
        (["cpu", "vulkan:0", "vulkan:0"], [1, 0, 2], four_bit, True),
        (["vulkan:0", "vulkan:0"], [1, 1], toy.sgd, True),
        pytest.param(["vulkan:0", "cuda:0"], [1, 1], four_bit, True, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
@pytest.mark.sweep(keep=2)
def test_mixed_workers_hold_the_same_bits_and_equal_a_plain_loop(
    devices, shares, optimizer, buckets, monkeypatch
):
    if buckets:
        monkeypatch.setattr(gradient_sync, "SMALL_BYTES", -1)
        monkeypatch.setattr(gradient_sync, "BUCKET_BYTES", 128)

    def spare_parts():
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 8), nn.Linear(8, 2))
        model[2].weight = model[0].weight
        model[3].bias.requires_grad_(False)
        model.idle = nn.Parameter(torch.ones(3))
        return model

    model = toy.seeded(spare_parts, torch.float32)
    options = {"batch_size": 9, "epochs": 1, "optimizer": optimizer, "scheduler": toy.decay, "max_norm": 0.3}
    trained, outcome, _ = train_in_threads(model, points(), toy.masked_error, shares, devices, **options)
    expected = toy.plain_loop(model, points(), toy.masked_error, **options)
    toy.assert_same(trained, outcome.progress.losses, expected, ROUNDING)


@pytest.mark.slow
def test_a_transformers_model_needs_no_loss_fn():
    def collate(samples):
        return transformers.BatchEncoding(default_collate(samples))

    model, options = toy.seeded(gpt2, torch.float32), {"batch_size": 4, "steps": 3, "optimizer": toy.sgd}
    result = train(model, padded_text(), None, micro_batch_size=2, collate_fn=collate, **options)
    expected = toy.plain_loop(model, padded_text(), lambda model, batch: model(**batch).loss, **options)
    toy.assert_same(result.model, result.loss_history, expected, ROUNDING)
    assert result.devices[0].fallbacks == ()


def test_asking_for_fp32_rounds_nothing():
    options = {"batch_size": 9, "steps": 2, "optimizer": four_bit}
    result = train(mlp(), points(), toy.squared_error, precision="fp32", **options)
    expected = toy.plain_loop(mlp(), points(), toy.squared_error, **options)
    toy.assert_same(result.model, result.loss_history, expected, ROUNDING)


def test_a_count_may_be_the_batchs_length():
    def loss_fn(model, batch):
        return (model(batch[0]) - batch[1]).square().sum(), len(batch[0])

    options = {"batch_size": 9, "epochs": 1, "optimizer": four_bit}
    model, data = mlp(), points()
    with torch.device("meta"):  # and the caller's default device does not matter
        result = train(model, data, loss_fn, **options)
    expected = toy.plain_loop(model, data, loss_fn, **options)
    toy.assert_same(result.model, result.loss_history, expected, ROUNDING)


def test_sparse_gradients_reach_a_sparse_optimizer():
    model = toy.seeded(lambda: nn.Embedding(30, 2, sparse=True), torch.float32)
    data = [(index * 7 % 30, target) for index, (_, target) in enumerate(points())]
    options = {"batch_size": 8, "steps": 4, "optimizer": lambda p: torch.optim.SparseAdam(p, lr=0.1)}
    result = train(model, data, toy.squared_error, **options)
    expected = toy.plain_loop(model, data, toy.squared_error, **options)
    toy.assert_same(result.model, result.loss_history, expected, ROUNDING)


@pytest.mark.slow
def test_a_checkpoint_moves_between_vulkan_and_the_cpu(tmp_path):
    model, data, options = mlp(96), points(200), {"batch_size": 16, "lr": 1e-3, "scheduler": toy.decay}
    whole = train(model, data, toy.squared_error, "cpu", steps=12, **options)
    options["checkpoint_dir"] = tmp_path
    train(model, data, toy.squared_error, "cpu", steps=3, **options)
    train(model, data, toy.squared_error, steps=6, **options)
    train_in_threads(model, data, toy.squared_error, [1, 1], ["vulkan:0", "cpu"], steps=9, **options)
    result = train(model, data, toy.squared_error, "cpu", steps=12, **options)
    assert result.resumed_from == 9 and result.optimizer_bytes == whole.optimizer_bytes
    assert result.loss_history == pytest.approx(whole.loss_history, rel=1e-3)


@pytest.mark.slow
def test_dropout_resumes_bit_for_bit(tmp_path):
    def network():
        return nn.Sequential(nn.Linear(4, 80), nn.Dropout(), nn.Linear(80, 80), nn.Linear(80, 2))

    whole = train(network, points(), toy.squared_error, steps=4)
    train(network, points(), toy.squared_error, steps=2, checkpoint_dir=tmp_path)
    rest = train(network, points(), toy.squared_error, steps=4, checkpoint_dir=tmp_path)
    toy.assert_same(rest.model, rest.loss_history, (whole.model, whole.loss_history), 0)


def normalised():
    return toy.seeded(
        lambda: nn.Sequential(
            nn.Conv2d(2, 3, 2, bias=False),
            nn.BatchNorm2d(3),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(12, 5, bias=False),
            nn.BatchNorm1d(5, affine=False),
            nn.Linear(5, 2),
        ),
        torch.float32,
    )


def test_batch_norm_on_one_device_stores_its_statistics():
    data, options = toy.images(dtype=torch.float32), {"batch_size": 8, "steps": 3, "optimizer": four_bit}
    result = train(normalised(), data, toy.squared_error, **options)
    expected = toy.plain_loop(normalised(), data, toy.squared_error, **options)
    toy.assert_same(result.model, result.loss_history, expected, ROUNDING)


class Residual(nn.Module):
    """Its two branches are independent, so only the meetings' own order keeps the workers in step."""

    def __init__(self):
        super().__init__()
        self.main, self.shortcut = (
            normalised(),
            nn.Sequential(nn.Flatten(), nn.Linear(18, 2, bias=False), nn.BatchNorm1d(2)),
        )

    def forward(self, x):
        return self.main(x) + self.shortcut(x)


@pytest.mark.filterwarnings("error:Workers reached different")
@pytest.mark.parametrize(
    ("devices", "shares"), [(["vulkan:0", "cpu"], [3, 1]), (["vulkan:0", "vulkan:0", "vulkan:0"], [0, 7, 1])]
)
@pytest.mark.slow
def test_batch_norm_over_several_workers_has_the_whole_batchs_statistics(devices, shares):
    model, data = toy.seeded(Residual, torch.float32), toy.images(dtype=torch.float32)
    options = {"batch_size": 8, "steps": 3, "optimizer": four_bit}
    trained, outcome, _ = train_in_threads(model, data, toy.squared_error, shares, devices, **options)
    expected = toy.plain_loop(model, data, toy.squared_error, **options)
    toy.assert_same(trained, outcome.progress.losses, expected, ROUNDING)
    assert not any(part.fallbacks for part in outcome.devices)


@pytest.mark.slow
def test_a_nan_gradient_that_shared_statistics_would_spread_is_an_error():
    data = toy.images(8, torch.float32)
    data.tensors[1][0] = -1
    with pytest.raises(potluck.Error, match="Make the total a sum"):
        train_in_threads(
            normalised(), data, toy.masked_error, [1, 7], ["vulkan:0", "cpu"], steps=1, batch_size=8
        )


def test_the_summary_names_what_fell_back(capsys):
    def loss_fn(model, batch):
        return F.mse_loss(model(batch[0]).lgamma(), batch[1])

    options = {"batch_size": 8, "steps": 1, "optimizer": toy.sgd, "max_norm": 1}
    result = train(mlp(), points(), loss_fn, verbose=True, **options)
    assert any("lgamma" in name for name in result.devices[0].fallbacks)
    assert "vulkan:0 lacks these, so they ran on the CPU" in capsys.readouterr().out
    expected = toy.plain_loop(mlp(), points(), loss_fn, **options)
    toy.assert_same(result.model, result.loss_history, expected, 1e-4)


def branching(model, batch):
    loss = toy.squared_error(model, batch)
    return loss * 2 if loss > 1 else loss


def test_a_loss_that_cannot_be_captured_is_named_by_its_line():
    with pytest.raises(potluck.Error, match="if loss > 1"):
        train(mlp(), points(), branching, steps=1)


@pytest.mark.parametrize(
    ("build", "loss_fn", "reason"),
    [
        (mlp, toy.squared_error, None),
        (toy.mlp, toy.squared_error, "float64"),
        (mlp, branching, "if loss > 1"),
    ],
)
def test_auto_takes_a_vulkan_gpu_that_can_train_the_model(build, loss_fn, reason, monkeypatch, capsys):
    """The software driver stands for a card."""
    monkeypatch.setattr(
        choice, "resolve_devices", lambda request, vulkan=False: ["vulkan:0" if vulkan else "cpu"]
    )
    data = toy.points(dtype=next(build().parameters()).dtype)
    result = train(build(), data, loss_fn, "auto", steps=2, verbose=True)
    assert [part.device for part in result.devices] == ["cpu" if reason else "vulkan:0"]
    said = capsys.readouterr().out.partition("Leaving out vulkan:0")[2]
    assert reason in said if reason else not said


@pytest.mark.gpu
def test_vulkan_cuda_and_cpu_processes_follow_the_4_bit_curve_of_cuda_alone():
    model, data, options = mlp(800), points(200), {"steps": 30, "batch_size": 48, "lr": 1e-4, "max_norm": 1}
    alone = train(model, data, toy.squared_error, "cuda:0", **options)
    mixed = train(model, data, toy.squared_error, "vulkan:0,cuda:0,cpu", **options)
    assert mixed.loss_history == pytest.approx(alone.loss_history, rel=0.01)
    assert all(part.samples for part in mixed.devices)


@pytest.mark.slow
def test_worker_processes_survive_losing_one(tmp_path):
    def optimizer(parameters):
        (tmp_path / f"{os.getpid()}.pid").touch()
        return four_bit(parameters)

    def on_step(record):
        if record.step == 3:  # Workers are forked in the order of their ranks.
            os.kill(min(int(path.stem) for path in tmp_path.glob("*.pid")), signal.SIGKILL)

    options = {"batch_size": 12, "steps": 5, "max_norm": 0.5}
    with pytest.warns(UserWarning, match="was killed.*from step 2"):
        result = train(
            mlp(),
            points(),
            toy.squared_error,
            "cpu,vulkan:0",
            shares=[1, 1],
            optimizer=optimizer,
            checkpoint_every=2,
            on_step=on_step,
            **options,
        )
    expected = toy.plain_loop(mlp(), points(), toy.squared_error, optimizer=four_bit, **options)
    toy.assert_same(result.model, result.loss_history, expected, ROUNDING)
