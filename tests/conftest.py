"""With POTLUCK_REQUIRE_GPU=1, a test marked `gpu` fails where it would be skipped."""

import os
import random
import shutil
import signal
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
import torch

# A test runner started in the background inherits an ignored Ctrl-C, and would hand that down.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Other programs' caches that follow XDG_CACHE_HOME: the variable that pins each, and its usual folder there.
# Triton's is in ~/.triton whatever XDG_CACHE_HOME says.
_OTHERS_CACHES = {
    "HF_HOME": "huggingface",
    "MESA_SHADER_CACHE_DIR": "",
    "MPLCONFIGDIR": "matplotlib",
}


def pytest_configure(config):
    """Give each test process, and its children, an empty cache of potluck's in place of the user's.

    This is a hook and not a fixture, so that it precedes collection and covers the docstrings' examples.
    """
    patch, folder = pytest.MonkeyPatch(), tempfile.TemporaryDirectory(prefix="cache-of-potluck-tests-")
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    for variable, name in _OTHERS_CACHES.items():
        patch.setenv(variable, os.environ.get(variable, str(usual / name)))
    patch.setenv("XDG_CACHE_HOME", folder.name)
    # A first check would run amid the faults that a test injects, and turn off the kernel that it tests.
    patch.setenv("POTLUCK_CHECKS", "0")


@pytest.fixture(scope="session")
def llama_cpp():
    """Runs a program of llama.cpp's on one CPU core, as in `llama_cpp("llama-quantize", a, b, "q8_0")`.

    It returns the program's output. With POTLUCK_REQUIRE_LLAMA_CPP=1, a test fails without llama.cpp on PATH.
    """
    if shutil.which("llama-quantize") is None:
        required = os.environ.get("POTLUCK_REQUIRE_LLAMA_CPP") == "1"
        (pytest.fail if required else pytest.skip)("needs llama.cpp's programs on PATH")

    def run(*command, input=""):
        variables = {"LLAMA_ARG_THREADS": "1", "OMP_THREAD_LIMIT": "1", "GGML_DISABLE_VULKAN": "1"}
        ended = subprocess.run(
            list(map(str, command)), input=input.encode(), capture_output=True, env=os.environ | variables
        )
        assert ended.returncode == 0, ended.stderr.decode(errors="replace")[-3000:]
        return ended.stdout.decode(errors="replace")

    return run


def pytest_collection_modifyitems(items):
    has_gpu, sweeps = torch.cuda.is_available(), defaultdict(list)
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not has_gpu, reason="needs a CUDA or ROCm device"))
        elif (sweep := item.get_closest_marker("sweep")) and os.environ.get("POTLUCK_SWEEP") != "all":
            sweeps[item.nodeid.partition("[")[0], sweep.kwargs.get("keep", 0)].append(item)
    for (name, keep), cases in sweeps.items():
        for item in random.Random(name).sample(cases, max(len(cases) - keep, 0)):
            item.add_marker(pytest.mark.skip(reason="POTLUCK_SWEEP=all runs it"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    required = os.environ.get("POTLUCK_REQUIRE_GPU") == "1" and item.get_closest_marker("gpu")
    if required and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"POTLUCK_REQUIRE_GPU=1, but: {report.longrepr[2]}"
    return report
