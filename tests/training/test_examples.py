import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("name", "last_line"), [("data_parallel", "PASS"), ("digits", "Held-out accuracy")])
@pytest.mark.slow
def test_the_example_passes(name, last_line, script_env):
    script = Path(__file__).parents[2] / "examples" / f"{name}.py"
    ended = subprocess.run([sys.executable, script], env=script_env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert ended.stdout.splitlines()[-1].startswith(last_line)
