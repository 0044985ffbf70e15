import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backends.vulkan.harness import rand

from potluck.backends.interface import Region
from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.runtime import transfers
from potluck.ir.ops import Value


@pytest.fixture(params=["pinned", "staged"])
def backend(request, driver, monkeypatch):
    """With a small ring, so that it wraps and fills."""
    sizes = {"RING_BYTES": 1 << 16, "CHUNK_BYTES": 1 << 14, "LARGE_BYTES": 1 << 12, "PINNED_BYTES": 1 << 17}
    for name, size in sizes.items():
        monkeypatch.setattr(transfers, name, size)
    if request.param == "staged":  # As on a driver that cannot import host memory.
        monkeypatch.setattr(transfers.Transfers, "arena", None)
    backend = VulkanBackend(0)
    yield backend
    backend.close()


def like(tensor):
    return Value("v", tuple(tensor.shape), tensor.dtype)


def test_copies_keep_their_order_however_late_their_results_are_collected(backend):
    rng, block = random.Random(0), backend.allocate(1 << 20)
    sent, arrivals = [], []
    for seed in range(150):
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.int64, torch.bool])
        x = rand(rng.choice([0, 1, 3, 50]), rng.choice([1, 7, 333]), dtype=dtype, seed=seed)
        x = rng.choice([x, x.T, x[:, ::2], x[:1].expand(len(x), -1)])
        region = Region(block, 256 * rng.randrange(4), x.nbytes)
        backend.upload(region, x)
        sent.append(x)
        arrivals.append(backend.download(region, like(x)))
    with ThreadPoolExecutor(3) as threads:
        received = list(threads.map(lambda arrive: arrive(), arrivals[::-1]))[::-1]
    assert all(map(torch.equal, received, sent))


@pytest.mark.parametrize("shape", [(1, 30000), (2, 3, 9000), (30000, 1, 1)])
def test_a_strided_tensor_larger_than_the_ring(backend, shape):
    x = rand(*shape, 2)[..., 0]
    region = Region(backend.allocate(x.nbytes), 0, x.nbytes)
    backend.upload(region, x)
    assert torch.equal(backend.download(region, like(x))(), x)


def test_results_can_go_back_up_and_outlive_the_device(backend):
    x, y = rand(5000), rand(5000, seed=1)
    first, second = (Region(backend.allocate(x.nbytes), 0, x.nbytes) for _ in range(2))
    backend.upload(first, x)
    kept = backend.download(first, like(x))()
    backend.upload(second, kept)
    backend.upload(first, y)
    results = [backend.download(region, like(x))() for region in (first, second) * 8]
    backend.close()
    assert all(map(torch.equal, [kept, *results], [x, *(y, x) * 8]))


def test_a_tensor_that_does_not_fit_its_region_is_refused(backend):
    with pytest.raises(ValueError, match="does not fit"):
        backend.upload(Region(backend.allocate(256), 0, 8), torch.zeros(3))
