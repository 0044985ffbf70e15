"""What binding a lowering puts on the device, and how a replay is submitted."""

import torch

from potluck.backends.interface import Region
from potluck.backends.vulkan.backend import VulkanBackend
from potluck.backends.vulkan.runtime import tables
from potluck.ir.ops import Value


def test_tables_are_aligned_shared_and_take_no_allocation_of_their_own(driver):
    backend = VulkanBackend(0)
    pool, wanted = backend._context.tables, [b"abcd" * 5, b"", b"efgh", b"abcd" * 5]
    held = [pool.acquire(wanted) for _ in range(3)]
    (slab,) = {slab for _, slab in held}
    whole = Region(slab.buffer, 0, slab.taken)
    memory = backend.download(whole, Value("all", (slab.taken,), torch.uint8))().numpy().tobytes()
    assert len(memory) == 3 * (32 + 16)
    for addresses, _ in held:
        for table in filter(None, wanted):
            assert addresses[table] % 16 == 0
            assert memory[addresses[table] - slab.buffer.address :].startswith(table)
        pool.release(slab)
    assert pool.acquire([bytes(tables.SLAB_BYTES)])[1] is slab
    assert pool.acquire([bytes(tables.SLAB_BYTES + 4)])[1] is not slab
    backend.close()
