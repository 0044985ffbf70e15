"""What binding a lowering puts on the device, and how a replay is submitted."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
from backends.vulkan.harness import rand
from torch import nn

import potluck
from potluck.backends.interface import Region
from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.runtime import submissions, tables
from potluck.backends.vulkan.runtime.device import VulkanDevice
from potluck.ir.ops import Value
from potluck.optim.kernels import vulkan_plan
from potluck.optim.kernels.vulkan_twin import VulkanTwin


def test_tables_are_aligned_shared_and_take_no_allocation_of_their_own(driver):
    backend = VulkanBackend(0)
    pool, wanted = backend._context.tables, [b"abcd" * 5, b"", b"efgh", b"abcd" * 5]
    held = [pool.acquire(each) for each in (wanted, wanted[::-1], [*wanted, b"ijkl"])]
    (slab,) = {slab for _, slab in held}
    whole = Region(slab.buffer, 0, slab.taken)
    memory = backend.download(whole, Value("all", (slab.taken,), torch.uint8))().numpy().tobytes()
    assert len(memory) == 2 * (32 + 16) + 16  # The first two recordings have the same tables.
    for addresses, _ in held:
        for table in filter(None, wanted):
            assert addresses[table] % 16 == 0
            assert memory[addresses[table] - slab.buffer.address :].startswith(table)
        pool.release(slab)
    assert pool.acquire([bytes(tables.SLAB_BYTES)])[1] is slab
    assert pool.acquire([bytes(tables.SLAB_BYTES + 4)])[1] is not slab
    backend.close()


@pytest.fixture
def submitted(monkeypatch):
    """The number of recorded command buffers in each submission that has any."""
    counts, submit = [], VulkanDevice.submit

    def counting(device, commands=()):
        counts.extend([len(commands)] * bool(commands))
        return submit(device, commands)

    monkeypatch.setattr(VulkanDevice, "submit", counting)
    return counts


def assume_speed(monkeypatch, flops, bandwidth):
    """Also that one workgroup fills the device, so that a small dispatch is divided on a real card too."""
    in_parts = submissions._in_parts
    monkeypatch.setattr(submissions, "_in_parts", lambda whole, most, limit, _: in_parts(whole, most, limit))
    for name in ("_SLOW_CARD", "_SLOW_INTEGRATED"):
        monkeypatch.setattr(submissions, name, (flops, bandwidth))


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.Tanh())))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("speed", [(1e3, 1e12), (1e12, 1e3)], ids=["arithmetic", "memory"])
def test_work_is_divided_until_the_device_has_shown_itself_fast(
    driver, monkeypatch, submitted, speed, workers
):
    model, x = layers(), rand(32, 64)

    def calls(count):
        placement = {str(2 * i): i * workers // 6 for i in range(6)}
        with potluck.schedule(model, ["vulkan:0"] * workers, placement=placement) as program:
            program.reserve(x)
            for _ in range(count):
                submitted.clear()
                yield program(x), list(submitted)

    ((whole, counts),) = calls(1)
    assert counts == [1]
    assume_speed(monkeypatch, *speed)
    results, counts = zip(*calls(20), strict=True)
    assert all(torch.equal(result, whole) for result in results)
    assert len(counts[0]) >= 6 and set(counts[0]) == {1}
    assert 1 in map(len, counts)


def test_work_stays_divided_on_a_device_that_is_as_slow_as_assumed(driver, monkeypatch, submitted):
    monkeypatch.setattr(submissions, "SUBMISSION_SECONDS", 1e-9)
    with potluck.schedule(layers(), "vulkan:0") as program:
        for _ in range(3):
            submitted.clear()
            program(rand(32, 64))
            assert submitted == [1] * 6


def test_the_optimizer_s_step_is_divided_and_gives_the_same_result(vulkan, monkeypatch, submitted):
    def step():
        params = [rand(5000 + i) for i in range(6)]
        for param in params:
            param.grad = rand(len(param), seed=1)
        with contextlib.closing(VulkanTwin(potluck.AdamW4bit(params, lr=0.1), vulkan)) as twin:
            twin.upload()
            submitted.clear()
            twin.step(max_norm=1.0)
            twin.download()
        return params, len(submitted)

    whole, count = step()
    assert count == 1
    monkeypatch.setattr(vulkan_plan, "_DISPATCH_ELEMENTS", 11000)
    assume_speed(monkeypatch, 1e3, 1e3)
    divided, count = step()
    tile = 64 * 128 // min(16, vulkan.limits.subgroup)  # The elements that a workgroup updates.
    assert count == 6 + 1 + 6 * -(-5000 // tile)  # A workgroup each: sums of squares, their total, updates.
    assert all(map(torch.equal, divided, whole))


@pytest.mark.slow
def test_a_kernel_is_built_once_and_then_found_on_disk_even_after_a_sudden_exit(driver, tmp_path):
    script = """
import os
from backends.vulkan.harness import compare, rand
from potluck.backends.vulkan.backend import VulkanBackend
backend = VulkanBackend(0)
for _ in range(2):
    compare(backend, lambda x: (x @ x).softmax(1), rand(8, 8))
print(backend.pipelines_built, backend._context.pipelines.found_on_disk, flush=True)
os._exit(0)
"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}

    def run():
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()

    assert run() == ["2", "0"]
    damaged, _ = (tmp_path / "potluck/compiled").iterdir()
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:-1])
    assert run() == ["2", "1"]
    assert len(damaged.read_bytes()) == len(whole)
