"""Stages in torchrun's processes make one device's update, and none waits for a stage that has failed."""

import subprocess
import sys

import pytest
import torch
from training.stages import spread_job
from training.stages.small_models import Stack, next_token, tokens

import potluck

LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def launch(folder, env, *cases):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", *LOOPBACK]
    ended = subprocess.run([*command, spread_job.__file__, folder, *cases], env=env, capture_output=True)
    assert (ended.returncode == 0) == ("killed" not in cases), ended.stderr.decode()
    assert (folder / f"{cases[-1]}-0.pt").exists(), ended.stderr.decode()


def outcomes(folder, case, ranks=(0, 1, 2)):
    return [torch.load(folder / f"{case}-{rank}.pt", weights_only=False) for rank in ranks]


def assert_as_one_device(folder, case, atol=2e-6):
    parts, options, layout = spread_job.job(case)
    expected, replicas = (
        potluck.train(*parts, devices="cpu", **options),
        layout.get("replicas", "cpu+cpu+cpu"),
    )
    for result in outcomes(folder, case):
        assert result["loss_history"] == pytest.approx(expected.loss_history, rel=2e-5)
        torch.testing.assert_close(result["weights"], expected.model.state_dict(), rtol=0, atol=atol)
        for ours, theirs in zip(result["eval_history"], expected.eval_history, strict=True):
            assert ours.loss == pytest.approx(theirs.loss, rel=1e-5)
            assert ours.metrics == pytest.approx(theirs.metrics, rel=1e-5)
        assert result["optimizer_bytes"] == expected.optimizer_bytes
        assert [each.device for each in result["devices"]] == replicas.split(",")
        assert sum(each.samples for each in result["devices"]) == 2 * options["batch_size"]
        assert result["plan"].devices == replicas.replace("+", ",").split(",")


@pytest.mark.slow
def test_stages_in_three_processes(tmp_path, script_env):
    """One job runs all cases, since starting it takes longest."""
    parts, options, _ = spread_job.job("resumed")
    saving = {"checkpoint_dir": tmp_path / "resumed"}
    potluck.train(*parts, devices="cpu", **options | saving | {"steps": 1})
    cases = "tied", "together", "lists", "norms", "unet lora", "chosen"
    launch(tmp_path, script_env, *cases, "resumed", "raises", "unreadable", "killed")
    for case in cases:
        assert_as_one_device(tmp_path, case)

    assert [result["resumed_from"] for result in outcomes(tmp_path, "resumed")] == [1, 1, 1]
    result = potluck.train(*parts, devices="cpu", **options | saving | {"steps": 4})
    expected = potluck.train(*parts, devices="cpu", **options | {"steps": 4})
    assert result.resumed_from == 2 and result.loss_history == pytest.approx(expected.loss_history, rel=1e-4)
    for name, weight in expected.params.items():  # A moment near a boundary may round to the other code.
        assert (result.params[name] - weight).abs().mean() < 1e-5

    theirs = "Rank 1, which has stage 2, failed: RuntimeError('A kernel failed.')", 2
    assert outcomes(tmp_path, "raises") == [theirs, ("A kernel failed.", 2), theirs]
    theirs = "Rank 1, which has stage 2, failed, so training ended. It says why.", 2
    assert outcomes(tmp_path, "unreadable") == [theirs, ("The disk failed.", 2), theirs]
    for fault in "raises", "unreadable":
        assert (tmp_path / fault / "step-00000002").is_dir()
    for message, _ in outcomes(tmp_path, "killed", (0, 2)):
        assert "lost touch" in message and "Timed out" not in message


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.timeout(900)
def test_real_architectures_and_vulkan_stages(driver, tmp_path, script_env):
    names = "llama", "gpt2", "bert", "t5", "vit", "unet"
    cases = "vulkan", *names, *(f"{name} lora" for name in names)
    launch(tmp_path, script_env, *cases)
    for case in cases:
        assert_as_one_device(tmp_path, case, atol=2e-5 if case == "vulkan" else 1e-5)


@pytest.mark.gpu
@pytest.mark.slow
def test_cuda_stages(tmp_path, script_env):
    launch(tmp_path, script_env, "cuda")
    assert_as_one_device(tmp_path, "cuda", atol=2e-5)


def test_replicas_that_fit_no_number_of_processes_are_refused(monkeypatch):
    job = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    for name, value in job.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(ValueError, match="Name a device for each process of the job, or a list for each"):
        potluck.train(Stack(1), tokens(), next_token, replicas="cpu+cpu+cpu", steps=1)
    with pytest.raises(potluck.Error, match="cuda:99 was asked for"):
        potluck.train(Stack(1), tokens(), next_token, replicas="cuda:99+cpu", steps=1)
