"""Everything that one backend holds on its card: opened together, and released together."""

import contextlib
import os

from potluck.backends.vulkan.runtime.device import VulkanDevice
from potluck.backends.vulkan.runtime.link import Link
from potluck.backends.vulkan.runtime.pipelines import Pipelines
from potluck.backends.vulkan.runtime.stages import Stages
from potluck.backends.vulkan.runtime.tables import Tables
from potluck.backends.vulkan.runtime.transfers import Transfers
from potluck.errors import Error


class Context:
    def __init__(self, device: VulkanDevice) -> None:
        self.device, self.process = device, os.getpid()
        self.stages, self.link, self._closed = Stages(device), Link(device), False
        try:
            self.transfers = Transfers(device)
            self.tables = Tables(device, self.transfers)
            self.pipelines = Pipelines(device)
        except BaseException:
            device.close()
            raise

    @property
    def is_open(self) -> bool:
        """Never in a forked child, which must leave the driver alone."""
        return not self._closed and self.process == os.getpid()

    def drain(self) -> None:
        if self.is_open:
            with contextlib.suppress(Error):  # A lost device is idle, and must still be released.
                self.transfers.drain()
            for lane in self.link.lanes:  # They may go on after the worker's own queue has failed.
                with contextlib.suppress(Error):
                    lane.wait(lane.submit())

    def close(self) -> None:
        if self.is_open:
            self.drain()
            self._closed = True
            self.transfers.close()
            self.pipelines.close()
            for lane in self.link.lanes:
                lane.close()
            self.device.close()
