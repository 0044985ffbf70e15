"""Whole runs on worker processes. Starting them takes seconds, so each run is asked several questions."""

import datetime
import os
import random
import re
import signal
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from training import processes
from training import toy_models as toy

import potluck
from potluck.training.checkpoint.folder import Checkpoints
from potluck.training.parallel import choice


@pytest.fixture(autouse=True)
def nothing_remains(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    yield
    assert not any(map(processes.alive, processes.noted(tmp_path)))
    assert not list((tmp_path / "tmp").glob("potluck*"))
    assert not [link for link in processes.descriptors() if "memfd:potluck" in link]


def noting(folder, loss_fn=toy.squared_error):
    def noting_loss(model, batch):
        if model.training:  # The caller tries the loss too, in eval mode.
            processes.note_pids(folder)
        return loss_fn(model, batch)

    return noting_loss


def state_of_caller():
    return (
        torch.get_default_device(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        dict(os.environ),
        torch.get_rng_state().tolist(),
        random.getstate(),
        torch.distributed.is_initialized(),
        threading.active_count(),
    )


def test_workers_equal_a_plain_loop_and_leave_the_caller_as_it_was(tmp_path):
    class Wide(nn.Sequential):
        def __init__(self):
            super().__init__(
                nn.Linear(4, 600), nn.BatchNorm1d(600), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 2)
            )

    def on_step(record):
        records.append(record)
        listening.update(*map(processes.listening_addresses, processes.noted(tmp_path)))

    model, data, records, listening = toy.seeded(Wide), toy.points(), [], set()
    options = {"batch_size": 9, "steps": 5, "optimizer": toy.sgd, "scheduler": toy.decay, "max_norm": 0.5}
    expected = toy.plain_loop(model, data, toy.masked_error, **options)
    before = state_of_caller()
    result = potluck.train(
        model,
        data,
        noting(tmp_path, toy.masked_error),
        devices="cpu,cpu,cpu",
        shares=[3, 1, 2],
        shuffle=False,
        on_step=on_step,
        eval_data=data,
        verbose=False,
        **options,
    )
    assert state_of_caller() == before
    toy.assert_same(result.model, result.loss_history, expected)
    assert type(result.model) is Wide and not result.model.training
    assert [record.step for record in records] == [1, 2, 3, 4, 5]
    assert [part.samples for part in result.devices] == [25, 5, 15]
    assert len(processes.noted(tmp_path, "worker")) == 3
    assert listening == {"0100007F"}


@pytest.mark.slow
def test_a_random_factory_and_dropout_repeat_and_a_stop_resumes(tmp_path):
    def loss_fn(model, batch):
        output = model(batch[0])
        with (tmp_path / f"{'masks' if model.training else 'checks'}-{os.getpid()}.txt").open("a") as log:
            print((output == 0).tolist(), file=log)
        return output.square().sum(), len(output)

    def train(**options):
        return potluck.train(
            lambda: nn.Sequential(nn.Linear(4, 80), nn.Linear(80, 80), nn.Dropout()),
            toy.points(dtype=torch.float32),
            loss_fn,
            batch_size=4,
            steps=6,
            devices=["cpu", "cpu"],
            shares=[1, 1],
            verbose=False,
            **options,
        )

    whole, stop = train(), threading.Event()
    masks = [line for log in tmp_path.glob("masks-*") for line in log.read_text().splitlines()]
    assert len(set(masks)) == len(masks) == 12
    part = train(checkpoint_dir=tmp_path / "run", stop=stop, on_step=lambda r: r.step == 2 and stop.set())
    assert part.stopped and len(part.loss_history) == 2
    rest = train(checkpoint_dir=tmp_path / "run")
    toy.assert_same(rest.model, rest.loss_history, (whole.model, whole.loss_history), 0)


def test_data_is_shared_warnings_arrive_and_a_stop_needs_no_callback(tmp_path):
    data, stop = torch.ones(64, 2**18), threading.Event()

    def loss_fn(model, batch):
        assert data.sum() == data.numel() and torch.get_default_dtype() == torch.float64
        maps = Path("/proc/self/smaps").read_text()
        copied = re.findall(r"memfd:potluck.*?^Anonymous: +(\d+) kB", maps, re.DOTALL | re.MULTILINE)
        start = [
            int(a, 16) <= data.data_ptr() < int(b, 16)
            for a, b in re.findall(r"(\w+)-(\w+) .*memfd:potluck", maps)
        ]
        assert any(start) and sum(map(int, copied)) < 1024
        processes.note_pids(tmp_path)
        return model(batch[:, :4].double()).sum()

    watcher = threading.Thread(
        target=lambda: (processes.eventually(lambda: processes.noted(tmp_path)), stop.set()), daemon=True
    )
    watcher.start()
    model = toy.mlp()
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.warns(UserWarning, match="not a mean over samples"):
            result = potluck.train(
                model, data, loss_fn, batch_size=2, steps=10**9, devices="cpu,cpu", stop=stop, verbose=False
            )
    finally:
        torch.set_default_dtype(torch.float32)
    assert result.stopped and result.loss_history


@pytest.mark.slow
def test_an_exception_arrives_with_its_traceback_and_device(tmp_path):
    def choke_on_one(model, batch):
        if not model.training:
            return toy.squared_error(model, batch)
        if len(batch[0]) == 1:
            (tmp_path / "raised").write_text(str(time.time()))
            raise KeyError("no such column")
        time.sleep(3600)

    with pytest.raises(
        potluck.Error,
        match=r"(?s)Worker 1 on cpu failed with KeyError.*test_workers.py\S+ line \d+, in choke_on",
    ) as caught:
        potluck.train(
            toy.mlp(), toy.points(), noting(tmp_path, choke_on_one), batch_size=3, steps=2, devices="cpu,cpu"
        )
    assert isinstance(caught.value, KeyError)
    assert time.time() - float((tmp_path / "raised").read_text()) < 10


@pytest.mark.slow
def test_killed_frozen_and_stuck_workers_are_dropped_and_the_result_is_undisturbed(tmp_path):
    """Four workers lose one in each way. No folder is named, so the checkpoints are temporary."""
    steps = []

    def loss_fn(model, batch):
        if model.training:
            (tmp_path / f"last-{len(batch[0])}").write_text(str(os.getpid()))
        if len(batch[0]) == 4 and (tmp_path / "stick").exists():
            time.sleep(3600)
        return toy.masked_error(model, batch)

    def on_step(record):
        steps.append(record.step)
        if record.step in (1, 5):
            victim = int((tmp_path / f"last-{record.shares[0]}").read_text())
            os.kill(victim, signal.SIGKILL if record.step == 1 else signal.SIGSTOP)
        if record.step == 7:
            assert record.shares == (4, 6)
            (tmp_path / "stick").touch()

    model, data = toy.mlp(dtype=torch.float32), toy.points(dtype=torch.float32)
    options = {"batch_size": 10, "steps": 9, "verbose": False}
    with pytest.warns(UserWarning) as warned:
        result = potluck.train(
            model,
            data,
            noting(tmp_path, loss_fn),
            devices=["cpu"] * 4,
            shares=[1, 2, 3, 4],
            checkpoint_every=2,
            on_step=on_step,
            worker_timeout=4,
            **options,
        )
    assert [re.sub(r" \(.*\)", "", str(warning.message)) for warning in warned] == [
        "Worker 0 on cpu was killed, or crashed, and is dropped. The rest go on from step 0.",
        "Worker 1 on cpu was frozen for 4 s, and is dropped. The rest go on from step 4.",
        "Worker 2 on cpu was frozen for 4 s, and is dropped. The rest go on from step 6.",
    ]
    assert steps == list(range(1, 10))
    alone = potluck.train(model, data, toy.masked_error, devices="cpu", **options)
    toy.assert_same(result.model, result.loss_history, (alone.model, alone.loss_history), 1e-5)


@pytest.mark.slow
def test_losing_every_worker_is_an_error_that_leaves_the_checkpoint(tmp_path):
    def loss_fn(model, batch):
        if (tmp_path / "run" / "step-00000002").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return toy.squared_error(model, batch)

    with (
        pytest.raises(potluck.Error, match=r"No worker is left.*Run again to resume"),
        warnings.catch_warnings(action="ignore"),
    ):
        potluck.train(
            toy.mlp(),
            toy.points(),
            noting(tmp_path, loss_fn),
            steps=9,
            devices="cpu,cpu",
            checkpoint_dir=tmp_path / "run",
            checkpoint_every=2,
        )
    assert Checkpoints(tmp_path / "run").latest().step == 2


@pytest.mark.slow
def test_auto_leaves_out_a_slow_device_and_says_why(tmp_path, monkeypatch, capsys):
    """Two CPU workers stand for two cards. The second is slow even with nothing to do."""
    monkeypatch.setattr(choice, "resolve_devices", lambda request, vulkan: ["cpu", "cpu"])

    slow = []

    def loss_fn(model, batch):
        time.sleep(0.1 * len(batch[0]) * any(slow))
        return toy.squared_error(model, batch)

    def optimizer(parameters):
        def dawdle(*_):
            slow.append(parameters[2].grad is None)  # the largest tensor is the first worker's
            time.sleep(0.2 * slow[-1])

        built = potluck.AdamW4bit(parameters)
        built.register_step_pre_hook(dawdle)
        return built

    stop = threading.Event()
    options = {"batch_size": 8, "verbose": True}
    result = potluck.train(
        toy.mlp(),
        toy.points(),
        noting(tmp_path, loss_fn),
        steps=10**4,
        stop=stop,
        on_step=lambda r: r.step == 15 and stop.set(),
        optimizer=optimizer,
        **options,
    )
    assert re.search(
        r"Leaving out cpu: a step takes [\d.]+ ms, but [\d.]+ on cpu alone", capsys.readouterr().out
    )
    alone = potluck.train(toy.mlp(), toy.points(), toy.squared_error, steps=15, devices="cpu", **options)
    toy.assert_same(result.model, result.loss_history, (alone.model, alone.loss_history))


@pytest.mark.slow
def test_state_that_no_checkpoint_can_hold_stops_no_run_that_asked_for_none():
    class Dated(nn.Linear):
        trained = None

        def get_extra_state(self):
            return datetime.date(2001, 2, 3)

        def set_extra_state(self, state):
            self.trained = state

    def optimizer(parameters):
        def annotate(self, *_):
            for state in self.state.values():
                state["note"] = print

        built = potluck.AdamW4bit(parameters)
        built.register_step_post_hook(annotate)
        return built

    with pytest.warns(UserWarning, match=r"a checkpoint cannot hold.*Training goes on"):
        result = potluck.train(
            Dated(4, 2).double(),
            toy.points(),
            toy.squared_error,
            steps=3,
            optimizer=optimizer,
            devices="cpu,cpu",
            checkpoint_every=1,
        )
    assert len(result.loss_history) == 3 and result.model.trained == datetime.date(2001, 2, 3)
