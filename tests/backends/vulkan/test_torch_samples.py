"""A seeded part of torch's own samples. `make test-torch-samples` runs them all."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[3] / "tools/torch_samples.py"


def counts(*arguments):
    """In a process of its own, since importing torch's tests changes torch's settings."""
    done = subprocess.run([sys.executable, TOOL, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Validation Error" not in done.stdout + done.stderr
    return {name: int(count) for count, name in re.findall(r"^ *(\d+) (.+)$", done.stdout, re.MULTILINE)}


@pytest.mark.slow
def test_torchs_samples_are_right_or_refused(driver):
    ran = counts("--dtypes", "float32", "int64", "--operations", "60", "--samples", "1")
    assert ran["forward device"] >= 40 and ran["backward device"] >= 25, ran
