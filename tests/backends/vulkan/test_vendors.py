"""AMD's and Intel's GPUs, as far as they can be tested without one: see tools/drivers."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from backends.vulkan.harness import compare, needs_drivers, rand

import potluck
from potluck.backends.vulkan import backend, tuning
from potluck.backends.vulkan.runtime.device import VulkanDevice
from potluck.devices.vulkan import api, heaps, quirks
from potluck.devices.vulkan.quirks import AMD, INTEL, NVIDIA, Quirks, Traits, quirks_of
from potluck.errors import OutOfMemory

TOOLS = Path(__file__).parents[3] / "tools/drivers"


def check(*arguments, **environment):
    needs_drivers()
    command = [sys.executable, TOOLS / "check.py", *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_llamas_kernels_compile_quickly_and_spill_nothing_on_five_real_drivers():
    done = check()
    assert done.returncode == 0, done.stdout + done.stderr
    lines = dict(line.split(": ", 1) for line in done.stdout.splitlines())
    assert len(lines) == 5 and all("quantized_matvec" in line for line in lines.values())
    assert [target for target, line in lines.items() if "cooperative" in line] == ["rdna3"]


@pytest.mark.slow
@pytest.mark.sweep
def test_the_check_sees_the_spills_of_an_h100s_subgroups_and_tiles():
    done = check("--only", "rdna3", POTLUCK_VULKAN_QUIRKS="attention_tile=64,subgroup=32")
    assert done.returncode == 1 and re.search(r"spills \d+ .* attention_cooperative", done.stdout)


@pytest.mark.parametrize(
    ("gpu", "cooperative", "slower_than_cpu"),
    [
        (Traits(AMD, "RX 6600", "AMD proprietary driver", compute_units=28), False, False),
        (Traits(AMD, "RX 7600", "AMD proprietary driver", mixed_dot_products=True), True, False),
        (Traits(AMD, "Radeon Graphics", "radv", True, compute_units=2), True, True),
        (Traits(AMD, "Radeon 780M", "radv", True, compute_units=12), True, False),
        (Traits(INTEL, "Intel(R) Iris(R) Xe Graphics (TGL GT2)", "", True, 8), False, False),
        (Traits(INTEL, "Intel(R) UHD Graphics 770", "", True, 8), False, True),
        (Traits(INTEL, "Intel(R) Arc(TM) B580 Graphics", "", False, 16), True, False),
    ],
)
def test_matrices_are_used_where_they_are_real_and_small_gpus_are_known(gpu, cooperative, slower_than_cpu):
    found = quirks_of(gpu, {})
    assert (found.cooperative, found.slower_than_cpu) == (cooperative, slower_than_cpu)


def test_nvidia_keeps_the_kernels_that_were_tuned_on_it():
    assert quirks_of(Traits(NVIDIA, "H100", "NVIDIA", False, 32), {}) == Quirks(stops_at_reset=True)


def test_the_environment_overrides_the_table(monkeypatch):
    monkeypatch.setenv("POTLUCK_VULKAN_QUIRKS", " Cooperative=1, subgroup = 16,")
    found = quirks_of(Traits(INTEL, least_subgroup=8), quirks.overrides())
    assert (found.cooperative, found.subgroup, found.few_registers) == (True, 16, True)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("matrices=0", "any of cooperative, "),
        ("subgroup=12", "one of 0, 4, 8"),
        ("timed", "one of 0, 1"),
        ("cores=0", "1 to 1024"),
    ],
)
def test_a_wrong_override_is_refused(monkeypatch, text, remedy):
    monkeypatch.setenv("POTLUCK_VULKAN_QUIRKS", text)
    with pytest.raises(ValueError, match=f"POTLUCK_VULKAN_QUIRKS has '{text}'.*{remedy}"):
        quirks.overrides()


def test_only_an_integrated_gpu_goes_on_to_the_hosts_heap():
    """As on an AMD integrated GPU under Windows: a small heap of its own, the host's, and a window."""
    sizes, owners = [(512, 1), (8192, 0), (256, 1)], [0, 1, 2, 1]
    memory = SimpleNamespace(
        memoryHeaps=[SimpleNamespace(size=size, flags=local) for size, local in sizes],
        memoryTypes=[SimpleNamespace(heapIndex=heap) for heap in owners],
        memoryHeapCount=3,
        memoryTypeCount=4,
    )
    assert heaps.tensor_types(memory, False, 0b1111) == [0]
    assert heaps.tensor_types(memory, True, 0b1111) == [0, 2, 1]
    assert heaps.tensor_types(memory, True, 0b1001) == [0, 3]


def test_a_full_heap_is_an_error_only_if_it_is_the_last(driver, monkeypatch):
    device, full = VulkanDevice(driver.adapters[0], "vulkan:0"), []
    real = device.call.vkAllocateMemory
    code = next(int(c) for c, name in api._REGISTRY["errors"].items() if "OUT_OF_DEVICE_MEMORY" in name)
    device.call.vkAllocateMemory = lambda *args: api.check(full.pop(), "", "") if full else real(*args)
    device._memory.memoryTypes[1] = device._memory.memoryTypes[0]
    monkeypatch.setattr(heaps, "tensor_types", lambda *_: [1, 0])
    full[:] = [code]
    assert device.allocate(256).address
    full[:] = [code, code]
    with pytest.raises(OutOfMemory):
        device.allocate(256)
    device.close()


def timed(adapter, **limits):
    limits = dataclasses.replace(adapter.limits, **limits)
    return dataclasses.replace(adapter, quirks=Quirks(timed=True), limits=limits)


def test_a_rival_is_chosen_only_if_it_is_clearly_faster_and_the_choice_is_kept(driver):
    adapter = timed(driver.adapters[0], subgroup=64, least_subgroup=32)
    assert tuning.stored(adapter) is None
    limits = tuning.tune(
        adapter, lambda _, x: 0.5 if x.matvec_subgroup else 0.99 if x.largest_tile == 64 else 1
    )
    assert (limits.matvec_subgroup, limits.largest_tile) == (32, 128) and tuning.stored(adapter) == limits


@pytest.mark.slow
def test_a_device_is_timed_when_it_is_first_opened_and_never_again(driver, monkeypatch):
    real, times = driver.adapters[0], []
    monkeypatch.setattr(driver, "adapters", [timed(real, least_subgroup=real.limits.subgroup // 2)])
    monkeypatch.setattr(tuning, "_WEIGHT_SIDE", 256)
    monkeypatch.setattr(tuning, "_PRODUCT_SIDE", 32)
    monkeypatch.setattr(tuning, "_MARGIN", 0)  # Lavapipe cannot really change its subgroups.
    seconds_of = backend.seconds_of
    monkeypatch.setattr(backend, "seconds_of", lambda *args: times.append(seconds_of(*args)) or times[-1])
    for before in (0, 4):
        with potluck.schedule(torch.neg, "vulkan:0") as program:
            program.plan(torch.ones(3))
            assert len(times) == before
            assert program(torch.ones(3)).tolist() == [-1] * 3 and len(times) == 4


@pytest.mark.slow
def test_intels_tiles_give_torchs_numbers(vulkan):
    def function(x, weight):
        heads = x.view(1, -1, 2, 32).transpose(1, 2)
        return x @ weight.T, torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)

    intel = {"few_registers": True, "software": False, "attention_tile": 16, "cores": 1}
    lowered = compare(vulkan, function, rand(150, 64), rand(70, 64), **intel)
    assert {each.kernel.threads for level in lowered.code.levels for each in level} == {256}
