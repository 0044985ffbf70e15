import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def _cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def _own_rates(_cache, monkeypatch):
    """Rates measured beside a test run must not become the user's. Downloaded models stay where they are."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(usual / "huggingface")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(_cache))
