"""These tests run under the validation layers too, and fail on any message."""

import pytest
from backends.vulkan.conftest import driver, no_validation_message  # noqa: F401

from potluck.backends.vulkan.backend import VulkanBackend


@pytest.fixture(autouse=True)
def needs_a_driver(driver):  # noqa: F811
    pass


@pytest.fixture(autouse=True)
def operands_in_float16(monkeypatch):
    """The tolerances are those of float16's 11 bits, on any device. `test_loss.py` tests bfloat16."""
    monkeypatch.setattr(VulkanBackend, "multiplies_bf16", False)
