"""However a run ends, its last good step is saved, and the error carries the result so far."""

import errno
import io
import os
import resource
import signal
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from backends.vulkan.conftest import driver, no_validation_message  # noqa: F401
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset
from training import processes
from training import toy_models as toy
from training.thread_workers import train_in_threads

import potluck
from potluck import peers
from potluck.errors import OutOfMemory
from potluck.training.checkpoint.folder import Checkpoints

WORKERS = pytest.param("cpu,cpu", marks=pytest.mark.slow)
PLAIN = {"batch_size": 4, "optimizer": toy.adamw}


def train(model=None, data=None, loss_fn=toy.squared_error, **options):
    options = {"batch_size": 4, "devices": "cpu", "verbose": False, "shuffle": False, **options}
    return potluck.train(model or toy.mlp(), toy.points() if data is None else data, loss_fn, **options)


def normed():
    return toy.seeded(lambda: nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 2)))


def failing_on(sample, fault):
    """A loss that fails on one sample, once its forward pass has moved the buffers."""

    def loss_fn(model, batch):
        loss = toy.squared_error(model, batch)
        if model.training and (batch[0].cpu() == sample[0]).all(1).any():
            if fault == "nan":
                return loss * torch.nan
            raise fault
        return loss

    return loss_fn


def raising_at(step, error):
    def on_step(record):
        if record.step == step:
            raise error

    return on_step


def assert_kept(error, folder, model, steps):
    """Both the error's result and the checkpoint are those of a plain loop of so many steps."""
    expected = toy.plain_loop(model, toy.points(), toy.squared_error, steps=steps, **PLAIN)
    toy.assert_same(error.result.model, error.result.loss_history, expected)
    saved = Checkpoints(folder).latest()
    assert saved.step == steps
    torch.testing.assert_close(saved.state["model"], dict(expected[0].state_dict()), rtol=0, atol=1e-10)


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("devices", "step", "kind"),
    [
        ("cpu", 3, OSError),
        ("cpu", 5, SystemExit),
        pytest.param("cpu,cpu", 3, OSError, marks=pytest.mark.slow),
    ],
)
def test_an_error_in_on_step_is_raised_once_that_step_is_saved(tmp_path, devices, step, kind):
    with pytest.raises(kind, match="logger") as caught:
        train(
            steps=5,
            devices=devices,
            checkpoint_dir=tmp_path,
            on_step=raising_at(step, kind("logger")),
            **PLAIN,
        )
    assert caught.value.result.stopped == (step < 5)
    assert_kept(caught.value, tmp_path, toy.mlp(), step)


@pytest.mark.parametrize(
    ("devices", "fault"),
    [("cpu", KeyError), ("cpu", "nan"), ("cpu", OutOfMemory), ("cpu", SystemExit)]
    + [pytest.param("cpu,cpu", fault, marks=pytest.mark.slow) for fault in (KeyError, "nan")],
)
@pytest.mark.slow
def test_a_step_that_fails_leaves_the_one_before_it_saved_with_its_buffers(tmp_path, devices, fault):
    loss_fn = failing_on(toy.points()[15], fault)
    with pytest.raises(fault if fault in (KeyError, SystemExit) else potluck.Error) as caught:
        train(normed(), loss_fn=loss_fn, steps=5, devices=devices, checkpoint_dir=tmp_path, **PLAIN)
    assert_kept(caught.value, tmp_path, normed(), 3)
    assert train(normed(), steps=5, checkpoint_dir=tmp_path, **PLAIN).resumed_from == 3


def test_an_evaluation_that_fails_on_one_worker_loses_no_step(tmp_path):
    held_out = [*toy.points(3), (torch.zeros(5), torch.zeros(2))]
    options = {"steps": 5, "eval_data": held_out, "eval_every": 2, "checkpoint_dir": tmp_path}
    with pytest.raises(RuntimeError, match="equal size"):
        train_in_threads(toy.mlp(), toy.points(), toy.squared_error, [1, 1], **options, **PLAIN)
    assert Checkpoints(tmp_path).steps() == [2]


@pytest.mark.parametrize("shares", [[1], [1, 1]])
def test_a_scheduler_that_fails_after_the_last_update_loses_no_step(tmp_path, shares):
    options = {"scheduler": lambda o: lr_scheduler.LambdaLR(o, lambda step: [1, 1, 1][step]), "steps": 3}
    with pytest.raises(IndexError):
        train_in_threads(
            toy.mlp(), toy.points(), toy.squared_error, shares, checkpoint_dir=tmp_path, **options, **PLAIN
        )
    saved = Checkpoints(tmp_path).latest()
    expected, _ = toy.plain_loop(toy.mlp(), toy.points(), toy.squared_error, steps=3, **PLAIN)
    torch.testing.assert_close(saved.state["model"], dict(expected.state_dict()), rtol=0, atol=1e-10)


def test_an_update_that_fails_halfway_is_not_saved(tmp_path):
    class Breaking(torch.optim.AdamW):
        def step(self):
            super().step()
            if next(iter(self.state.values()))["step"] == 4:
                raise ArithmeticError

    def optimizer(parameters):
        breaking = toy.adamw(parameters)
        breaking.__class__ = Breaking
        return breaking

    with pytest.raises(ArithmeticError) as caught:
        train(steps=5, optimizer=optimizer, checkpoint_dir=tmp_path, checkpoint_every=2)
    assert_kept(caught.value, tmp_path, toy.mlp(), 2)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_a_hangup_or_a_termination_saves_and_exits(tmp_path, number):
    def on_step(record):
        for _ in range((record.step == 2) * 2):
            signal.raise_signal(number)

    before = signal.signal(number, signal.SIG_DFL)  # The tests may run under nohup.
    try:
        with pytest.raises(SystemExit) as caught:
            train(steps=5, checkpoint_dir=tmp_path, on_step=on_step, **PLAIN)
    finally:
        assert signal.signal(number, before) == signal.SIG_DFL
    assert caught.value.code == 128 + number
    assert_kept(caught.value, tmp_path, toy.mlp(), 2)


@pytest.mark.slow
@pytest.mark.parametrize("everyone", [False, True])
def test_a_termination_that_reaches_workers_saves_and_exits(tmp_path, everyone):
    def loss_fn(model, batch):
        if model.training and (everyone or len(batch[0]) == 1):
            processes.note_pids(tmp_path)
        return toy.squared_error(model, batch)

    def on_step(record):
        pids = [*processes.noted(tmp_path), os.getpid()] if everyone else processes.noted(tmp_path, "worker")
        for pid in pids * (record.step == 2):
            os.kill(pid, signal.SIGTERM)

    options = {"devices": "cpu,cpu", "shares": [3, 1], "checkpoint_dir": tmp_path / "run", "on_step": on_step}
    with pytest.raises(SystemExit) as caught:
        train(loss_fn=loss_fn, steps=50, **options, **PLAIN)
    assert caught.value.code == 128 + signal.SIGTERM
    steps = len(caught.value.result.loss_history)
    assert steps in (2, 3, 4)
    assert_kept(caught.value, tmp_path / "run", toy.mlp(), steps)


def test_a_closed_pipe_saves(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        with pytest.raises(BrokenPipeError) as caught:
            close = lambda record: record.step == 2 and os.close(reader)  # noqa: E731
            train(steps=5, verbose=1, checkpoint_dir=tmp_path, on_step=close, **PLAIN)
    assert_kept(caught.value, tmp_path, toy.mlp(), 3)


@pytest.mark.parametrize("devices", ["cpu", WORKERS])
def test_a_full_disk_at_the_last_save_keeps_the_model_and_tells_the_truth(tmp_path, devices):
    model = toy.seeded(lambda: nn.Sequential(nn.Linear(4, 8000), nn.Linear(8000, 2)))
    with full_disk(), pytest.raises(potluck.Error, match=r"step 2 could not.*no earlier one") as caught:
        train(model, steps=2, devices=devices, checkpoint_dir=tmp_path, **PLAIN)
    result, expected = (
        caught.value.result,
        toy.plain_loop(model, toy.points(), toy.squared_error, steps=2, **PLAIN),
    )
    toy.assert_same(result.model, result.loss_history, expected, 1e-8)
    assert not result.stopped


@pytest.mark.parametrize("where", ["on_step", "loss_fn"])
def test_one_peers_error_saves_every_peer(tmp_path, where):
    data, options = [toy.points(), toy.points(9)], {"steps": 6, "verbose": False, "shuffle": False, **PLAIN}
    loss_fn = failing_on(data[0][15], KeyError) if where == "loss_fn" else toy.squared_error
    on_step = raising_at(3, KeyError()) if where == "on_step" else None
    with pytest.raises(KeyError) as caught:
        peers.simulate(toy.mlp(), data, loss_fn, on_step=on_step, checkpoint_dir=tmp_path, **options)
    reached = [len(result.loss_history) for result in caught.value.result]
    resumed = peers.simulate(toy.mlp(), data, toy.squared_error, checkpoint_dir=tmp_path, **options)
    assert min(reached) == 3 and [result.resumed_from for result in resumed] == reached


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("large", torch.zeros(1 << 18))

    def forward(self, x):
        self.seen += len(x)
        self.large += len(x)
        return super().forward(x)


@pytest.mark.parametrize("after", [0, 8])
@pytest.mark.parametrize("shares", [[1], [3, 1]])
@pytest.mark.filterwarnings("ignore:cpu ran out")
def test_a_step_repeated_for_lack_of_memory_advances_buffers_once(shares, after):
    def loss_fn(model, batch):
        loss = toy.squared_error(model, batch)
        if len(batch[0]) > 2 and model.seen > after:
            raise OutOfMemory
        return loss * len(batch[0]), len(batch[0])

    model, *_ = train_in_threads(toy.seeded(Counting), toy.points(), loss_fn, shares, steps=4, **PLAIN)
    assert model.seen == model.large[0] == (16 if len(shares) == 1 else 12)


@pytest.mark.slow
@pytest.mark.parametrize("micro_batch_size", [None, 2])
@pytest.mark.filterwarnings("ignore:With micro_batch_size")
def test_a_vulkan_worker_saves_no_buffer_that_a_bad_sample_spoiled(tmp_path, driver, micro_batch_size):  # noqa: F811
    data = toy.points(dtype=torch.float32)
    options = {"devices": "vulkan:0", "micro_batch_size": micro_batch_size, "checkpoint_every": 2}
    data.tensors[0][15] = torch.nan
    with pytest.raises(potluck.Error, match="nan at step 4") as caught:
        train(normed().float(), data, steps=5, checkpoint_dir=tmp_path, **options)
    steps, saved = 3 if micro_batch_size else 2, Checkpoints(tmp_path).latest()
    assert saved.step == len(caught.value.result.loss_history) == steps
    assert saved.state["model"]["1.num_batches_tracked"] == steps * (2 if micro_batch_size else 1)
    assert saved.state["model"]["1.running_mean"].isfinite().all()


@pytest.mark.parametrize("every", [None, 1, 10])
@pytest.mark.filterwarnings("ignore:The checkpoint")
def test_after_a_nan_a_lower_rate_finishes_the_run(tmp_path, every):
    def at(lr):
        model, data = toy.seeded(lambda: nn.Linear(4, 2)).float(), toy.points(dtype=torch.float32)
        options = {"checkpoint_dir": tmp_path, "checkpoint_every": every, "batch_size": 23}
        return train(model, data, steps=60, optimizer=lambda p: torch.optim.SGD(p, lr=lr), **options)

    with pytest.raises(potluck.Error, match="Lower the learning rate"):
        at(30.0)
    result = at(0.1)
    assert result.loss_history[-1] < result.loss_history[result.resumed_from]


SCHEDULES = {
    "none": lambda lr: {"lr": lr},
    "steps": lambda lr: {"lr": lr, "scheduler": toy.decay},
    "one cycle": lambda lr: {"scheduler": lambda o: lr_scheduler.OneCycleLR(o, lr, total_steps=9)},
    "plateau": lambda lr: {
        "lr": lr,
        "scheduler": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=1),
    },
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_resumed_run_follows_a_new_rate_from_its_place_in_the_schedule(tmp_path, name):
    whole, rest = [], []
    train(steps=9, batch_size=12, on_step=whole.append, **SCHEDULES[name](0.01))
    train(steps=5, batch_size=12, checkpoint_dir=tmp_path, **SCHEDULES[name](0.1))
    with pytest.warns(UserWarning, match="goes on with its own rate"):
        train(steps=9, batch_size=12, checkpoint_dir=tmp_path, on_step=rest.append, **SCHEDULES[name](0.01))
    assert [record.lr for record in rest] == pytest.approx(
        [record.lr for record in whole[5:]], abs=0, rel=1e-9
    )


@pytest.mark.parametrize("evaluates", [True, False])
def test_a_plateau_is_judged_by_evaluations_or_else_by_epochs(evaluates):
    seen = []

    class Watching(lr_scheduler.ReduceLROnPlateau):
        def step(self, loss):
            seen.append(loss)

    held_out = {"eval_data": toy.points(5), "eval_every": 4, "eval_first": True} if evaluates else {}
    result = train(data=toy.points(12), steps=10, scheduler=Watching, **held_out)
    epochs = np.reshape(result.loss_history[:9], (3, 3)).mean(1).tolist()
    assert seen == pytest.approx(
        [record.loss for record in result.eval_history[1:3]] if evaluates else epochs
    )


class Noisy(list):
    """Augments its samples, from the global generator or from one that potluck cannot seed."""

    seeded = True

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + (torch.rand(()) if self.seeded else np.random.default_rng().random()), y


@pytest.mark.parametrize("steps", [2, 4])
@pytest.mark.parametrize("change", ["labels", "scale", "order"])
def test_other_data_of_the_same_length_is_refused(tmp_path, change, steps):
    data = list(toy.points(200))
    others = {
        "labels": [(x, -y) for x, y in data],
        "scale": [(x * 2, y) for x, y in data],
        "order": data[::-1],
    }
    train(data=Noisy(data), steps=2, checkpoint_dir=tmp_path)
    with pytest.raises(potluck.Error, match="its data differs in 64 of the 64"):
        train(data=Noisy(others[change]), steps=steps, checkpoint_dir=tmp_path)


@pytest.mark.parametrize("seeded", [True, False])
@pytest.mark.filterwarnings("error")
def test_the_same_data_resumes_despite_rounding_and_augmentation(tmp_path, seeded):
    for steps, scale in ((2, 1), (4, 1 + 1e-6)):
        data = Noisy((x * scale, y) for x, y in toy.points())
        data.seeded = seeded
        assert train(data=data, steps=steps, checkpoint_dir=tmp_path).resumed_from == steps - 2


@pytest.mark.parametrize("kind", [list, TensorDataset])
def test_changes_between_the_evenly_spaced_samples_are_seen(tmp_path, kind, monkeypatch):
    def changed(rows, scale=1):
        inputs, targets = toy.points(63 * 20 + 1).tensors
        targets[rows] += 1
        data = TensorDataset(inputs * scale, targets)
        return list(data) if kind is list else data

    monkeypatch.setattr("potluck.training.checkpoint.fingerprints._SECONDS", 1e9)
    train(data=changed([]), steps=1, checkpoint_dir=tmp_path)
    with warnings.catch_warnings(action="error"):
        train(data=changed([], 1 + 1e-6), steps=2, checkpoint_dir=tmp_path)
    with pytest.raises(potluck.Error, match="its data differs in 63 of the"):
        train(data=changed(slice(7, None, 20)), steps=3, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="changed since the checkpoint, in 2 of the"):
        train(data=changed([7, 1259]), steps=3, checkpoint_dir=tmp_path)


def test_a_mended_sample_resumes_with_a_warning(tmp_path):
    data = toy.points()
    data.tensors[0][15] = torch.nan
    with pytest.raises(potluck.Error, match="bad sample"):
        train(data=data, steps=5, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="changed since the checkpoint, in 1 of the 23"):
        assert train(steps=5, checkpoint_dir=tmp_path).resumed_from == 3


def test_a_passing_read_error_sets_no_checkpoint_aside(tmp_path, monkeypatch):
    def failing(path):
        raise OSError(errno.EIO, "Input/output error")

    train(steps=4, checkpoint_dir=tmp_path, checkpoint_every=2)
    with monkeypatch.context() as patch, pytest.raises(potluck.Error, match="step-00000004 cannot be read"):
        patch.setattr(Path, "read_bytes", failing)
        train(steps=5, checkpoint_dir=tmp_path)
    assert train(steps=5, checkpoint_dir=tmp_path).resumed_from == 4


def test_parameter_groups_are_chosen_by_name():
    def optimizer(parameters):
        biases = [p for name, p in parameters.named_parameters() if name.endswith("bias")]
        weights = [p for name, p in parameters.named_parameters() if not name.endswith("bias")]
        return torch.optim.SGD([{"params": biases, "lr": 0.0}, {"params": weights}], lr=0.1)

    before, after = dict(toy.mlp().named_parameters()), train(steps=1, optimizer=optimizer).params
    assert all(after[name].equal(before[name]) == name.endswith("bias") for name in before)
