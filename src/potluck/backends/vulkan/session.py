"""Everything that an open worker holds, released together."""

import contextlib
import os

from potluck.backends.vulkan.device import Device
from potluck.backends.vulkan.pipelines import Pipelines
from potluck.backends.vulkan.stages import Stages
from potluck.backends.vulkan.transfers import Transfers
from potluck.errors import Error


class Session:
    def __init__(self, device: Device) -> None:
        self.device, self._process = device, os.getpid()
        self.stages, self.is_open = Stages(device), True
        try:
            self.transfers = Transfers(device)
            self.pipelines = Pipelines(device)
        except BaseException:
            device.close()
            raise

    def drain(self) -> None:
        if self.is_open:
            with contextlib.suppress(Error):  # A lost device is idle, and must still be released.
                self.transfers.drain()

    def close(self) -> None:
        if os.getpid() == self._process:  # A forked child has none of the driver's threads.
            self.drain()
            self.transfers.close()
            self.pipelines.close()
            self.device.close()
        self.is_open = False
