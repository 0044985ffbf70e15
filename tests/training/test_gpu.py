import subprocess
import sys

import pytest
import torch
from torch import nn
from training import torchrun_job
from training import toy_models as toy
from training.thread_workers import train_in_threads

import potluck

pytestmark = pytest.mark.gpu

OPTIONS = {"batch_size": 8, "steps": 6, "optimizer": toy.sgd, "scheduler": toy.decay, "max_norm": 0.5}


def wide():
    return toy.seeded(
        lambda: nn.Sequential(
            nn.Linear(4, 600), nn.BatchNorm1d(600), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 2)
        )
    )


@pytest.mark.parametrize("devices", ["cuda:0", "cuda:0,cuda:0", "cuda:0,cpu"])
def test_a_layout_equals_a_plain_loop_after_the_caller_has_used_cuda(devices):
    model = wide().cuda()
    before = torch.cuda.get_rng_state()
    result = potluck.train(
        model,
        toy.points(),
        toy.masked_error,
        devices=devices,
        shares=[3, 1][: devices.count(",") + 1],
        shuffle=False,
        **OPTIONS,
    )
    assert torch.equal(torch.cuda.get_rng_state(), before) and next(model.parameters()).is_cuda
    toy.assert_same(
        result.model,
        result.loss_history,
        toy.plain_loop(model.cpu(), toy.points(), toy.masked_error, **OPTIONS),
    )


@pytest.mark.parametrize("width", [80, 800])
def test_a_cpu_beside_a_gpu_holds_the_same_bits_and_the_4_bit_curve(width):
    model, data = toy.mlp(width, torch.float32), toy.points(200, torch.float32)
    options = {"steps": 20, "batch_size": 16, "lr": 1e-4, "shuffle": True}
    alone = potluck.train(model, data, toy.squared_error, devices="cuda:0", **options)
    _, outcome, _ = train_in_threads(model, data, toy.squared_error, [1, 1], ["cuda:0", "cpu"], **options)
    assert outcome.progress.losses == pytest.approx(alone.loss_history, rel=0.01)


@pytest.mark.parametrize("build", [wide, lambda: toy.mlp(600), lambda: toy.seeded(toy.Branching)])
def test_nccl_with_one_rank_equals_a_plain_loop(build):
    trained, outcome, _ = train_in_threads(
        build(), toy.points(), toy.masked_error, [1], ["cuda:0"], nccl=True, **OPTIONS
    )
    toy.assert_same(
        trained, outcome.progress.losses, toy.plain_loop(build(), toy.points(), toy.masked_error, **OPTIONS)
    )


def test_nccl_under_torchrun(tmp_path, script_env):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=1",
    ]
    ended = subprocess.run(
        [*launch, torchrun_job.__file__, tmp_path, "auto", "0"],
        env=script_env,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    torchrun_job.check(tmp_path, size=1, resumed_from=0, tolerance=1e-6)  # the optimizer's state is float32


@pytest.mark.parametrize("devices", ["cuda:0", "cuda:0,cpu"])
def test_a_gpu_out_of_memory_halves_its_micro_batch(devices):
    def greedy(model, batch):
        if batch[0].is_cuda and len(batch[0]) > 2 and model.training:
            torch.empty(2**40, device="cuda")
        return toy.squared_error(model, batch)

    with pytest.warns(UserWarning, match="cuda:0 ran out of memory"):
        result = potluck.train(toy.mlp(600), toy.points(), greedy, devices=devices, shuffle=False, **OPTIONS)
    toy.assert_same(
        result.model,
        result.loss_history,
        toy.plain_loop(toy.mlp(600), toy.points(), toy.squared_error, **OPTIONS),
    )


@pytest.mark.parametrize("devices", ["cuda:0", "cpu", "cuda:0,cpu"])
def test_under_a_default_device_new_tensors_land_on_each_workers_own(devices):
    def loss_fn(model, batch):
        return toy.squared_error(model, [batch[0] + torch.ones(4), batch[1]])

    model, data = wide(), toy.points()
    with torch.device("cuda"):
        result = potluck.train(model, data, loss_fn, devices=devices, shuffle=False, **OPTIONS)
    toy.assert_same(result.model, result.loss_history, toy.plain_loop(model, data, loss_fn, **OPTIONS))


def test_a_checkpoint_moves_between_gpu_workers_and_the_cpu(tmp_path):
    model, data = toy.mlp(800, torch.float32), toy.points(200, torch.float32)
    options = {"batch_size": 16, "lr": 1e-4, "eval_data": data}
    whole = potluck.train(model, data, toy.squared_error, steps=12, devices="cuda:0", **options)
    for steps, devices in ((3, "cuda:0"), (6, "cuda:0,cuda:0"), (9, "cpu"), (12, "auto")):
        result = potluck.train(
            model, data, toy.squared_error, steps=steps, devices=devices, checkpoint_dir=tmp_path, **options
        )
    assert result.resumed_from == 9
    assert result.loss_history == pytest.approx(whole.loss_history, rel=0.01)


def test_dropout_under_bf16_resumes_bit_for_bit(tmp_path):
    def train(steps, **options):
        return potluck.train(
            lambda: nn.Sequential(nn.Linear(4, 80), nn.Dropout(), nn.Linear(80, 80), nn.Linear(80, 2)),
            toy.points(dtype=torch.float32),
            toy.squared_error,
            steps=steps,
            devices="cuda:0",
            precision="bf16",
            **options,
        )

    whole = train(6)
    train(3, checkpoint_dir=tmp_path)
    rest = train(6, checkpoint_dir=tmp_path)
    toy.assert_same(rest.model, rest.loss_history, (whole.model, whole.loss_history), 0)
