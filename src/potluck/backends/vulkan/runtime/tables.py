"""Device memory for the tables of sizes that dispatches read.

Tables are small and recordings many, while an allocation is slow and a driver allows only a few thousand.
So recordings take consecutive pieces of a slab, which starts afresh once all of them have been closed.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from potluck.backends.allocate import aligned
from potluck.backends.vulkan.runtime.device import Buffer, VulkanDevice
from potluck.backends.vulkan.runtime.transfers import Transfers

SLAB_BYTES = 256 << 10
_ALIGNMENT = 16


@dataclass(eq=False)
class Slab:
    buffer: Buffer
    taken: int = 0  # Bytes.
    users: int = 0
    starts: dict[bytes, int] = field(default_factory=dict)  # Recordings of one layer share their tables.


class Tables:
    def __init__(self, device: VulkanDevice, transfers: Transfers) -> None:
        self._device, self._transfers = device, transfers
        self._slabs: list[Slab] = []

    def acquire(self, tables: Iterable[bytes]) -> tuple[dict[bytes, int], Slab | None]:
        """Queue the tables' upload. Returns the address of each, and the slab to `release`."""
        offsets, packed = {}, bytearray()
        for table in dict.fromkeys(filter(None, tables)):
            offsets[table] = len(packed)
            packed += table.ljust(aligned(len(table), _ALIGNMENT), b"\0")
        if not packed:
            return {b"": 0}, None
        content = bytes(packed)
        holding = [slab for slab in self._slabs if content in slab.starts]
        roomy = (slab for slab in self._slabs if slab.taken + len(packed) <= slab.buffer.nbytes)
        if (slab := next(iter(holding or roomy), None)) is None:
            slab = Slab(self._device.allocate(max(SLAB_BYTES, len(packed))))
            self._slabs.append(slab)
        if not holding:
            self._transfers.upload(slab.buffer, slab.taken, torch.frombuffer(packed, dtype=torch.uint8))
            slab.starts[content], slab.taken = slab.taken, slab.taken + len(packed)
        start, slab.users = slab.buffer.address + slab.starts[content], slab.users + 1
        return {b"": 0} | {table: start + offset for table, offset in offsets.items()}, slab

    def release(self, slab: Slab | None) -> None:
        """A later upload waits for all that is queued, so the memory may be taken again at once."""
        if slab:
            slab.users -= 1
            if not slab.users:
                slab.taken, slab.starts = 0, {}
