import os
from pathlib import Path

import pytest


@pytest.fixture
def script_env(tmp_path):
    """For a child interpreter: it can import training.toy_models, and has its own temporary folder."""
    (tmp_path / "tmp").mkdir()
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "TMPDIR": str(tmp_path / "tmp")}
