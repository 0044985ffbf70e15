import getpass
import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from backends.vulkan.harness import needs_drivers
from training.planning import hollow

import potluck
from potluck.checks import doctor, isolation
from potluck.checks.capacity import SHAPES
from potluck.checks.cases import CHECKS


def run(*words, **variables):
    command = [sys.executable, "-m", "potluck", *words]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.slow
def test_the_report_has_results_speeds_and_sizes_and_nothing_personal():
    done = run("doctor", "--devices", "cpu")
    assert done.returncode == 0, done.stderr
    assert all(
        word in done.stdout for word in ("quantized, every format", "GFLOP/s", "8B", torch.__version__)
    )
    assert "WRONG" not in done.stdout and "not used" not in done.stdout
    assert not {platform.node(), getpass.getuser()} & set(done.stdout.split())
    assert str(Path.home()) not in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("device", ["vulkan:0", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_good_device_passes_every_check_well_within_its_tolerance(device, driver):
    done = run("doctor", "--devices", device, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    (found,) = json.loads(done.stdout)["devices"]
    assert [each["check"] for each in found["findings"]] == list(CHECKS)
    assert all(
        each["first"]["difference"] <= CHECKS[each["check"]].tolerance / 4 for each in found["findings"]
    )
    assert not found["off"] and all(found["speeds"].values())


@pytest.mark.sweep
def test_a_driver_that_really_crashes_gets_its_report():
    """Lavapipe overruns its own stack with vectors this wide."""
    lavapipe = needs_drivers() / "lavapipe-26.2"
    variables = {
        "VK_ICD_FILENAMES": str(next(lavapipe.glob("share/vulkan/icd.d/*.json"))),
        "VK_INSTANCE_LAYERS": "",
        "LD_LIBRARY_PATH": str(lavapipe / "lib"),
        "LP_NATIVE_VECTOR_WIDTH": "1024",
        "POTLUCK_VULKAN_COOPERATIVE": "0",
    }
    done = run("doctor", "--devices", "vulkan:0", **variables)
    assert done.returncode == 1 and "the process crashed" in done.stdout and "8B" not in done.stdout


@pytest.mark.slow
def test_a_crash_and_a_hang_are_errors_and_the_next_call_has_a_new_process(monkeypatch):
    monkeypatch.setattr(isolation, "PATIENCE", 1)
    isolated = isolation.Isolated()
    with pytest.raises(potluck.Error, match="crashed"):
        isolated.call(os._exit, 1)
    with pytest.raises(potluck.Error, match="no answer in 1 s"):
        isolated.call(time.sleep, 1000)
    assert isolated.call(abs, -1) == 1
    isolated.close()


def test_a_message_loses_the_names_of_the_user_and_the_machine(monkeypatch):
    monkeypatch.setenv("LOGNAME", "zoe")
    monkeypatch.setattr(platform, "node", lambda: "zoes-pc")
    assert doctor.impersonal("zoe@zoes-pc: /home/zoe/a/b.so, 1/2") == "...@...: b.so, 1/2"


@pytest.mark.sweep
@pytest.mark.parametrize("size", ["1B", "8B"])
def test_the_planner_fits_a_model_in_the_estimate_without_streaming(size, driver, monkeypatch):
    monkeypatch.setenv("POTLUCK_CHECKS", "0")
    hollow.pretend_gpus(monkeypatch, bf16=True)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (1, 2048))]
    options = {"batch_size": 1, "devices": "vulkan:0", "precision": "bf16"}
    estimate = SHAPES[size].bytes_to_tune
    plan = potluck.plan_training(hollow.adapted_llama(size.lower()), data, memory=estimate, **options)
    assert not plan.streamed_bytes[0] and plan.recomputed[0]
