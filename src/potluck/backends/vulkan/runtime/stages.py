"""Host memory through which one worker's results pass to another, by copies that are recorded once."""

from dataclasses import dataclass

from potluck.backends.interface import Region
from potluck.backends.vulkan.runtime.device import Buffer, VulkanDevice


@dataclass(eq=False)
class Stage:
    """Host memory for the copy of one region, shared by the replays that use that region."""

    buffer: Buffer
    users: int = 0
    last_read: int = 0  # The ticket of the last replay that copies from it.


class Stages:
    def __init__(self, device: VulkanDevice) -> None:
        self._device = device
        self._stages: dict[tuple[Buffer, int, int, bool], Stage] = {}

    def acquire(self, region: Region, nbytes: int, outgoing: bool) -> Stage:
        key = region.block, region.offset, nbytes, outgoing
        if key not in self._stages:
            self._stages[key] = Stage(self._device.allocate_mapped(nbytes))
        self._stages[key].users += 1
        return self._stages[key]

    def release(self, stage: Stage) -> None:
        stage.users -= 1
        if not stage.users:
            self._stages = {key: other for key, other in self._stages.items() if other is not stage}
            self._device.free(stage.buffer)
