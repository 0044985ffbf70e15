import pytest
from backends.vulkan.conftest import driver  # noqa: F401

from potluck.checks import first_use
from potluck.devices import verdicts


@pytest.fixture
def new_process(monkeypatch):
    """A function that forgets all verdicts but those on disk."""

    def forget():
        verdicts.assume("cpu", verdicts.Verdict())
        verdicts._known.clear()
        first_use._warn_once.cache_clear()

    return forget


@pytest.fixture(autouse=True)
def new_machine(monkeypatch, tmp_path, new_process):
    monkeypatch.delenv("POTLUCK_CHECKS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    new_process()
    yield
    new_process()
