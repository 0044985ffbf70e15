"""Every test here runs under the validation layers where they are installed, and fails on any message.

With POTLUCK_REQUIRE_VULKAN=1, a missing driver, layer or tool fails the test that needs it.
"""

import os
from dataclasses import replace

import pytest
from backends.vulkan.harness import needs, validation_is_installed

from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.runtime import queues
from potluck.devices.vulkan import adapters

if validation_is_installed():  # Set while tests are collected, which is before any makes the instance.
    os.environ["VK_INSTANCE_LAYERS"] = "VK_LAYER_KHRONOS_validation"
    # Checking a specialized shader takes a second, so only test_drivers.py asks for that.
    os.environ.setdefault("VK_LAYER_DISABLES", "VK_VALIDATION_FEATURE_DISABLE_SHADERS_EXT")
    os.environ["VK_LAYER_ENABLES"] = "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"


@pytest.fixture(scope="session")
def driver():
    needs(adapters.adapters(), "a Vulkan driver")
    return adapters.instance()


@pytest.fixture(scope="session")
def vulkan(driver):
    backend = VulkanBackend(0)
    yield backend
    backend.close()
    assert not driver.messages


@pytest.fixture
def lanes(driver, monkeypatch):
    """vulkan:0 copies alongside its runs. If it has no queues for that, its one queue stands in for both."""
    card = adapters.adapter(0)
    if not card.copy_queues:
        others = [each for each in driver.adapters if each is not card]
        monkeypatch.setattr(driver, "adapters", [replace(card, copy_queues=((0, 0), (0, 0))), *others])
        monkeypatch.setattr(queues, "_open", {})
    yield
    assert not driver.messages


@pytest.fixture(autouse=True)
def no_validation_message():
    yield
    if adapters.adapters():
        messages = adapters.instance().messages
        seen, messages[:] = list(messages), []
        assert not seen
