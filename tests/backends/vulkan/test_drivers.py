"""Machines with no Vulkan, devices that fail, and the checks that CI relies on."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from backends.vulkan.harness import needs, validation_is_installed

import potluck
from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.runtime.device import VulkanDevice
from potluck.devices.vulkan import adapters, api
from potluck.devices.vulkan.api import vk
from potluck.errors import OutOfMemory

HERE = Path(__file__).parent
WITHOUT_VULKAN = """
import torch, potluck
assert "vulkan" not in {device.kind for device in potluck.list_devices()}
with potluck.schedule(torch.neg, devices="auto") as program:
    assert program(torch.ones(1)).item() == -1
try:
    potluck.schedule(torch.neg, devices="vulkan:0")
except potluck.Error as error:
    print(error)
"""
NO_DRIVER = {"VK_ICD_FILENAMES": os.devnull, "VK_DRIVER_FILES": os.devnull}


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=250)


@pytest.mark.slow
def test_without_a_loader_the_rest_works_and_vulkan_says_what_to_install():
    absent = "from potluck.devices.vulkan import api; api._LOADER = 'libvulkan-absent.so.1'"
    done = python("-c", absent + WITHOUT_VULKAN)
    assert done.returncode == 0, done.stderr
    assert "no Vulkan loader" in done.stdout and "libvulkan1" in done.stdout


def test_without_a_driver_the_rest_works_and_vulkan_says_what_to_install():
    done = python("-c", WITHOUT_VULKAN, **NO_DRIVER)
    assert done.returncode == 0, done.stderr
    assert "vulkan:0 was asked for" in done.stdout and "mesa-vulkan-drivers" in done.stdout


def test_a_device_is_listed_with_its_driver_memory_and_features(driver):
    device = next(device for device in potluck.list_devices() if device.id == "vulkan:0")
    assert device.name and device.driver and device.type in ("software", "discrete", "integrated", "virtual")
    assert 0 < device.memory_free <= device.memory_total
    assert device.features[0].startswith("subgroup-")
    with pytest.raises(potluck.Error, match="vulkan:99 was asked for, but this machine has vulkan:0"):
        potluck.schedule(torch.neg, devices="vulkan:99")


@pytest.mark.gpu
def test_cooperative_matrices_can_be_turned_off(driver):
    show = (
        "from potluck.backends.vulkan.backend import VulkanBackend, adapter\n"
        "print(adapter(0).features, adapter(0).compiler, VulkanBackend(0).name, sep='\\n')"
    )
    on, off = (python("-c", show, POTLUCK_VULKAN_COOPERATIVE=switch).stdout.splitlines() for switch in "10")
    if "cooperative-matrix" not in on[0]:
        pytest.skip("needs cooperative matrices")
    assert "fp16-arithmetic" in off[0] and "cooperative" not in off[0]
    assert on[1] != off[1] and on[2] != off[2], "what is stored for one would be taken for the other"


def test_a_switch_that_is_neither_on_nor_off_is_refused(monkeypatch):
    monkeypatch.setattr(adapters, "_instance", [])
    monkeypatch.setenv("POTLUCK_VULKAN_COOPERATIVE", "off")
    with pytest.raises(ValueError, match=r"POTLUCK_VULKAN_COOPERATIVE is 'off'\. Set it to 0 or 1"):
        potluck.list_devices()


def test_exhausted_memory_is_an_error_that_the_device_survives(vulkan):
    with pytest.raises(OutOfMemory, match="vulkan:0 is out of memory"):
        vulkan.allocate(1 << 50)
    vulkan.free(vulkan.allocate(256))


def fail(monkeypatch, command, error):
    """No driver can be made to fail at will, so its answer is replaced."""
    code = next(int(code) for code, name in api._REGISTRY["errors"].items() if name == error)
    failing = property(lambda call: lambda *_: api.check(code, command, call._subject))
    monkeypatch.setattr(api.Commands, command, failing, raising=False)


@pytest.mark.parametrize(
    "command", ["vkAllocateMemory", "vkCreateComputePipelines", "vkAllocateCommandBuffers"]
)
def test_a_program_works_again_once_there_is_memory(driver, monkeypatch, command):
    with potluck.schedule(torch.neg, devices="vulkan:0") as program:
        with monkeypatch.context() as patch:
            fail(patch, command, "VK_ERROR_OUT_OF_DEVICE_MEMORY")
            with pytest.raises(OutOfMemory, match=r"vulkan:0 is out of memory.*memory="):
                program(torch.ones(3))
        assert program(torch.ones(3)).tolist() == [-1] * 3


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("vkAllocateMemory", "VK_ERROR_OUT_OF_HOST_MEMORY"),
        ("vkAllocateMemory", "VK_ERROR_TOO_MANY_OBJECTS"),
        ("vkMapMemory", "VK_ERROR_MEMORY_MAP_FAILED"),
        ("vkQueueSubmit", "VK_ERROR_OUT_OF_DEVICE_MEMORY"),
    ],
)
def test_every_way_to_run_out_of_memory_has_one_type(driver, monkeypatch, command, error):
    with potluck.schedule(torch.neg, devices="vulkan:0") as program:
        fail(monkeypatch, command, error)
        for _ in range(2):
            with pytest.raises(OutOfMemory, match=error):
                program(torch.ones(3))


def test_a_lost_device_is_an_error_and_is_still_released(driver, monkeypatch):
    closed, close = [], VulkanDevice.close
    monkeypatch.setattr(VulkanDevice, "close", lambda device: closed.append(close(device)))
    with potluck.schedule(torch.neg, devices="vulkan:0") as program:
        program(torch.ones(3))
        closed.clear()
        fail(monkeypatch, "vkQueueSubmit", "VK_ERROR_DEVICE_LOST")
        for _ in range(2):
            with pytest.raises(potluck.Error, match="vulkan:0 was lost"):
                program(torch.ones(3))
    assert len(closed) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_not_a_hang(vulkan):
    def child():
        for use in (lambda: vulkan.allocate(1), lambda: VulkanBackend(0)):
            with pytest.raises(potluck.Error, match="spawn"):
                use()
        vulkan.close()

    block = vulkan.allocate(1)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    vulkan.free(block)


def test_a_closed_backend_says_so(driver):
    backend = VulkanBackend(0)
    backend.allocate(1)
    backend.close()
    backend.close()
    with pytest.raises(potluck.Error, match="has been closed"):
        backend.allocate(1)


def test_a_misuse_of_vulkan_is_noted_by_the_validation_layer(vulkan, driver):
    """Every test fails if it leaves such a note."""
    needs(validation_is_installed(), "the validation layers")
    device = vulkan._context.device
    info = vk.VkSemaphoreCreateInfo(flags=1)
    semaphore = api.create(device.call.vkCreateSemaphore, device.handle, ctypes.byref(info), None)
    device.call.vkDestroySemaphore(device.handle, semaphore, None)
    assert "flags" in driver.messages.pop()


@pytest.mark.slow
def test_ci_cannot_skip_vulkan():
    test = f"{HERE / 'test_elementwise.py'}::test_booleans"
    done = python("-m", "pytest", "-p", "no:cacheprovider", test, POTLUCK_REQUIRE_VULKAN="1", **NO_DRIVER)
    assert done.returncode == 1 and "needs a Vulkan driver" in done.stdout


@pytest.mark.parametrize("tool", ["vulkan_shaders.py", "vulkan_bindings.py"])
@pytest.mark.slow
def test_generated_files_match_their_sources(tool):
    done = python(HERE.parents[2] / "tools" / tool, "--check")
    needs("This needs" not in done.stderr and "No module named" not in done.stderr, done.stderr)
    assert done.returncode == 0, done.stderr
