"""What conftest.py promises of every test run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from potluck.storage import cache


def run_pytest(test, **environment):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"{__file__}::{test}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.gpu
def test_a_gpu_computes():
    import torch

    assert torch.ones(2, device="cuda").sum() == 2


@pytest.mark.parametrize(("switch", "status", "word"), [("", 0, "1 skipped"), ("1", 1, "needs a CUDA")])
@pytest.mark.slow
def test_a_switch_makes_a_skipped_gpu_test_fail(switch, status, word):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    done = run_pytest("test_a_gpu_computes", POTLUCK_REQUIRE_GPU=switch, **hidden)
    assert done.returncode == status and word in done.stdout


def test_a_test_may_write_to_the_cache():
    cache.Cache("test").write(b"key", b"content")
    assert cache.Cache("test").read(b"key") == b"content"
    assert not Path(os.environ["HF_HOME"]).is_relative_to(cache.folder().parent)


@pytest.mark.slow
def test_the_users_cache_is_left_alone(tmp_path):
    assert run_pytest("test_a_test_may_write_to_the_cache", XDG_CACHE_HOME=str(tmp_path)).returncode == 0
    assert not (tmp_path / "potluck").exists()
