"""These tests run under the validation layers too, and fail on any message."""

import pytest
from backends.vulkan.conftest import driver, no_validation_message  # noqa: F401
from wrapping.loops import Traffic


@pytest.fixture(autouse=True)
def needs_a_driver(driver):  # noqa: F811
    pass


@pytest.fixture
def traffic(monkeypatch):
    return Traffic(monkeypatch)
