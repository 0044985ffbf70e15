"""Copies between pinned host memory and the device, on the queues that a card has for them.

Each direction has a lane, which submits as a worker does. Timeline semaphores order the lanes with the
worker's own queue, so the host never has to. A card with one such queue has one lane for both directions, and
on a card with none, the worker makes the copies itself, after its run.
"""

from collections.abc import Callable, Iterable, Sequence

from potluck.backends.interface import Copy, Replay
from potluck.backends.vulkan.runtime.device import VulkanDevice


class Link:
    def __init__(self, device: VulkanDevice) -> None:
        self._device = device
        self.lanes: list[VulkanDevice] = []  # Opened on first use.

    def alongside(self, replay: Replay, loads: Iterable[Copy], stores: Sequence[Copy]) -> Callable[[], None]:
        """As `Backend.alongside`."""
        device = self._device
        while len(self.lanes) < len(device.queue.lanes):
            self.lanes.append(VulkanDevice(device.adapter, device.name, (device.queue, len(self.lanes))))
        earlier = device.submit()  # This follows the last run's copies too.
        replay()
        tickets = [(device, earlier)]

        def send(lane: VulkanDevice, copies: Sequence[Copy]) -> None:
            if copies:
                lane.follow(device, earlier)
                for source, target in copies:
                    lane.copy(source.block, source.offset, target.block, target.offset, source.nbytes)
                tickets.append((lane, ticket := lane.submit()))
                device.follow(lane, ticket)

        lanes = self.lanes or [device]
        send(lanes[-1], stores)
        send(lanes[0], list(loads))

        def wait() -> None:
            for each, ticket in tickets:
                each.wait(ticket)

        return wait
