"""Stages keep to their limits, are chosen when whole copies do not fit, and end clearly when they fail."""

import functools
import os
import signal
import threading
from contextlib import closing

import pytest
import torch
from torch import nn
from training.planning import hollow
from training.stages.small_models import Stack, next_token, tokens

import potluck
from potluck.backends.torch import cpu
from potluck.backends.vulkan.runtime.device import VulkanDevice
from potluck.distributed.process_group import ProcessGroup
from potluck.training.failures import SharedFailure
from potluck.training.parallel import choice
from potluck.training.parallel.data_parallel import DataParallel
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.planning import host
from potluck.training.planning.limits import gradient_bytes
from potluck.training.settings import Settings
from potluck.training.task import TrainingTask

MIB = 1 << 20
OPTIONS = {"batch_size": 8, "steps": 2, "verbose": False}
slow = pytest.mark.slow


@slow
def test_each_stage_keeps_to_its_own_limit_and_to_its_plan(driver, monkeypatch):
    model, data, held, allocate = Stack(8, 32, 0.0), tokens(8, 1025), {}, VulkanDevice.allocate

    def counting(self, nbytes):
        buffer = allocate(self, nbytes)
        held[self] = max(held.get(self, 0), sum(each.nbytes for each in self._buffers if each.host is None))
        return buffer

    options = {
        "replicas": "vulkan:0+vulkan:0",
        "memory": [9 * MIB, 12 * MIB],
        **OPTIONS,
        "batch_size": 3,
        "steps": 1,
    }
    with monkeypatch.context() as patch:
        patch.setattr(VulkanDevice, "__init__", None)
        plan = potluck.plan_training(model, data, next_token, **options)
    monkeypatch.setattr(VulkanDevice, "allocate", counting)
    result = potluck.train(model, data, next_token, **options)
    for peak, planned, limit in zip(
        list(held.values())[-2:], plan.peak_bytes, options["memory"], strict=True
    ):
        assert 0.9 * planned <= peak <= planned <= limit
    assert result.plan.peak_bytes == plan.peak_bytes and plan.recomputed[0] > 0
    assert sum(plan.weight_bytes) < 1.1 * sum(p.nbytes for p in model.parameters())


@slow
def test_a_stage_runs_further_ahead_only_in_memory_that_is_left_over():
    job, options = (Stack(8, 32, 0.0), tokens(8, 257), next_token), OPTIONS | {"replicas": "cpu+cpu"}
    roomy = potluck.plan_training(*job, **options)
    tight = potluck.plan_training(*job, memory=[roomy.peak_bytes[0] - 1, None], **options)
    assert (tight.weight_bytes, tight.recomputed) == (roomy.weight_bytes, roomy.recomputed)
    assert tight.activation_bytes[0] < 0.8 * roomy.activation_bytes[0] and tight.seconds > roomy.seconds


@slow
def test_a_faster_stage_takes_more_layers_as_far_as_its_memory_allows():
    model = Stack(8, 256, 0.0)

    def first_part(length, **changes):
        plan = potluck.plan_training(
            model, tokens(8, length), next_token, replicas="cpu+cpu", **OPTIONS, **changes
        )
        return plan.weight_bytes[0] / sum(plan.weight_bytes)

    assert first_part(257) == pytest.approx(0.5, abs=0.07)
    assert first_part(257, shares=[3, 1]) == pytest.approx(0.75, abs=0.07)
    assert 0.2 < first_part(9, shares=[3, 1], memory=["12MiB", None]) < 0.33


@slow
@pytest.mark.timeout(900)
@pytest.mark.sweep
def test_an_adapter_on_an_8b_model_fits_two_stages_of_4_gib(driver, monkeypatch):
    hollow.pretend_gpus(monkeypatch, bf16=True)
    monkeypatch.setattr(choice, "replica_devices", lambda groups, here: groups)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (4, 1024))]
    options = {"batch_size": 4, "replicas": [["cuda:0", "vulkan:0"]], "precision": "bf16", "memory": "4GiB"}
    plan = potluck.plan_training(hollow.adapted_llama("8b"), data, **options)
    print(plan)
    assert max(plan.peak_bytes) <= 4 << 30 and not any(plan.streamed_bytes)
    assert sum(plan.weight_bytes) / 2**30 == pytest.approx(4.58 + 0.16, abs=0.02)  # With the adapter.


@slow
def test_devices_share_a_model_that_fits_on_none_of_them(capsys):
    model, data = Stack(8, 128, 0.0), tokens()
    options = {**OPTIONS, "optimizer": functools.partial(torch.optim.SGD, lr=0.1)}
    result = potluck.train(
        model, data, next_token, devices="cpu,cpu", memory="6MiB", **options | {"verbose": True}
    )
    assert "".join(capsys.readouterr()).count("so the replicas are cpu+cpu (about") == 1
    expected = potluck.train(model, data, next_token, devices="cpu", **options)
    torch.testing.assert_close(result.params, expected.params, rtol=0, atol=2e-6)

    plan = potluck.plan_training(model, data, next_token, devices=["cpu"] * 4, memory="8MiB", **options)
    assert "the replicas are cpu+cpu,cpu+cpu (" in str(plan) and "next best is cpu+cpu+cpu+cpu (" in str(plan)
    roomy = potluck.plan_training(model, data, next_token, devices="cpu,cpu", memory="16MiB", **options)
    assert "replica" not in str(roomy)
    with pytest.raises(MemoryError, match=r"stage \d of cpu\+cpu"):  # They come closer than whole copies.
        potluck.train(model, data, next_token, devices="cpu,cpu", memory="3MiB", **options)


@slow
def test_a_cpu_that_cannot_hold_the_job_is_left_out_and_that_is_said(driver, caplog):
    options = {"devices": "cpu,vulkan:0", "memory": ["64KiB", "64MiB"], **OPTIONS}
    result = potluck.train(Stack(2, 64), tokens(), next_token, **options)
    assert result.plan.devices == ["vulkan:0"] and "so the replicas are vulkan:0 (" in caplog.text


@slow
def test_a_worker_with_no_samples_keeps_to_its_limit_and_stages_plan_again_as_their_share_grows():
    task = TrainingTask(Stack(2, 64), tokens(), next_token, Settings(steps=1), None)

    def worker(limit):
        layout = (
            choice.replica_layout("cpu+cpu", "auto", "64MiB")
            if limit is None
            else WorkerLayout(("cpu",), limits=(limit,))
        )
        return closing(DataParallel(task, layout, ProcessGroup(), None, 1))

    with worker(2 * gradient_bytes(task.model)) as crowded, pytest.raises(SharedFailure) as caught:
        crowded.step.plan(1, range(0), [0])
    assert "does not fit on cpu" in str(caught.value.__cause__)
    with worker(None) as staged:
        for samples in 0, 1, 8:
            staged.step.plan(1, range(samples), [samples])
        assert len(staged.step.batching.pieces(range(8))) == 8


@slow
def test_stages_that_cannot_fit_say_by_how_much():
    options = {"replicas": "cpu+cpu", **OPTIONS}
    with pytest.raises(MemoryError, match=r"is missing.* stage \d of cpu\+cpu") as caught:
        potluck.train(Stack(4, 128, 0.0), tokens(), next_token, memory="1MiB", **options)
    enough = caught.value.remedies["memory"]
    plan = potluck.plan_training(Stack(4, 128, 0.0), tokens(), next_token, memory=enough, **options)
    assert MIB < max(plan.peak_bytes) <= enough


def test_workers_that_the_host_cannot_hold_are_refused_before_they_start(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 8 * MIB)
    for call in potluck.train, potluck.plan_training:
        with pytest.raises(MemoryError, match=r"cpu, cpu need 10\.2 MiB of host memory") as refusal:
            call(Stack(4, 128), tokens(), next_token, devices="cpu,cpu", **OPTIONS)
        if call is potluck.train:
            assert refusal.value.result.loss_history == []


@slow
def test_a_stage_that_fails_ends_the_run_with_its_last_step_saved(tmp_path, monkeypatch):
    def lost(self):
        raise potluck.Error("A kernel failed.")

    def on_step(record):
        if record.step == 2:
            monkeypatch.setattr(cpu._Call, "__call__", lost)

    model, options = Stack(2), {**OPTIONS, "steps": 4}
    with pytest.raises(potluck.Error, match="kernel failed"):
        potluck.train(
            model,
            tokens(),
            next_token,
            replicas="cpu+cpu",
            checkpoint_dir=tmp_path,
            on_step=on_step,
            **options,
        )
    assert not any(thread.name == "potluck-cpu" for thread in threading.enumerate())
    result = potluck.train(model, tokens(), next_token, devices="cpu", checkpoint_dir=tmp_path, **options)
    expected = potluck.train(model, tokens(), next_token, devices="cpu", **options)
    assert result.resumed_from == 2 and result.loss_history == pytest.approx(expected.loss_history, rel=1e-5)


@slow
def test_the_run_goes_on_with_another_replica_when_one_is_killed(tmp_path):
    def loss_fn(model, batch):
        if torch.compiler.is_compiling():  # Only the replica with stages traces.
            (tmp_path / "pid").write_text(str(os.getpid()))
        return next_token(model, batch)

    def on_step(record):
        if record.step == 1 and len(record.shares) == 2:
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)

    model, options = Stack(2), {**OPTIONS, "steps": 3}
    with pytest.warns(UserWarning, match=r"on cpu\+cpu .* is dropped"):
        result = potluck.train(
            model, tokens(), loss_fn, replicas="cpu+cpu,cpu", shares=[1, 1], on_step=on_step, **options
        )
    expected = potluck.train(model, tokens(), next_token, devices="cpu", **options)
    assert result.loss_history == pytest.approx(expected.loss_history, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": "cpu+cpu", "devices": "cpu"}, "either devices or replicas"),
        ({"replicas": [["cpu"], []]}, "no device"),
        ({"replicas": "cpu+gpu"}, "is not a device"),
        ({"replicas": "cpu+cpu", "shares": [1, 0]}, "nothing to do"),
        ({"replicas": "cpu+cpu,cpu", "shares": [[1, 1]]}, "Nest it as replicas is"),
        ({"replicas": "cpu+cpu", "memory": [1, 2, 3]}, "3 entries for 2 devices"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        potluck.train(Stack(1), tokens(), next_token, **OPTIONS, **options)


@slow
def test_a_model_with_too_few_layers_is_refused():
    with pytest.raises(potluck.Error, match="at most 1 stages"):
        potluck.train(
            nn.Linear(2, 2, bias=False),
            [torch.ones(2)] * 8,
            lambda m, x: m(x).mean(),
            replicas="cpu+cpu",
            **OPTIONS,
        )
