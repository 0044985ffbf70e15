"""The backend interface, on one Vulkan device."""

import contextlib
import os
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from potluck.backends.interface import Backend, Lowering, Op, Region, Replay, Split, Value
from potluck.backends.vulkan import lowering as lowerings
from potluck.backends.vulkan.adapters import adapter
from potluck.backends.vulkan.api import vk
from potluck.backends.vulkan.device import Buffer, Device
from potluck.backends.vulkan.dispatch import Kernel
from potluck.backends.vulkan.pipelines import Pipelines
from potluck.backends.vulkan.transfers import Transfers
from potluck.errors import Error


class _Session:
    """Everything that an open device holds, released together."""

    def __init__(self, device: Device) -> None:
        self.device, self._process = device, os.getpid()
        try:
            self.transfers = Transfers(device)
            self.pipelines = Pipelines(device)
        except BaseException:
            device.close()
            raise

    def drain(self) -> None:
        with contextlib.suppress(Error):  # A lost device is idle, and must still be released.
            self.transfers.drain()

    def close(self) -> None:
        if os.getpid() == self._process:  # A forked child has none of the driver's threads.
            self.drain()
            self.transfers.close()
            self.pipelines.close()
            self.device.close()


class VulkanBackend(Backend):
    """The device `vulkan:index`. It is opened on first use, so that planning takes nothing from it."""

    def __init__(self, index: int) -> None:
        self._adapter = adapter(index)
        self.id, self.name = f"vulkan:{index}", f"{self._adapter.name}, {self._adapter.driver}"
        self.limits = self._adapter.limits
        self.largest_block = min(self.limits.allocation_bytes, 1 << 62)
        self._opened: _Session | None = None
        self._closed = False

    @property
    def _session(self) -> _Session:
        if self._closed or (self._opened and not self._is_open):
            raise Error(f"{self.id} has been closed. Make a new program to use it again.")
        if self._opened is None:
            self._opened = _Session(Device(self._adapter, self.id))
            self._release = weakref.finalize(self, self._opened.close)  # Runs at exit too.
        return self._opened

    @property
    def _is_open(self) -> bool:
        return self._opened is not None and self._release.alive

    def supports(self, op: Op) -> bool:
        return lowerings.supports(op, self.limits)

    def lower(self, split: Split) -> Lowering:
        return lowerings.lower(split, self.limits)

    def allocate(self, nbytes: int) -> Buffer:
        _ = self._session.transfers.arena  # Pinned now, so that no later call allocates.
        return self._session.device.allocate(nbytes)

    def free(self, block: Buffer) -> None:
        if self._is_open:
            self._session.drain()
            self._session.device.free(block)

    def bind(self, lowering: Lowering, regions: Mapping[Value, Region], scratch: Sequence[Region]) -> Replay:
        session, code = self._session, lowering.code
        device, call, layout = session.device, session.device.call, session.pipelines.layout
        places = {storage: regions[value] for storage, value in code.boundary.items()}
        places |= dict(zip(code.temporaries, scratch, strict=True))
        addresses = {s: region.block.address + region.offset if region.nbytes else 0 for s, region in places.items()}
        pipelines = session.pipelines.acquire({dispatch.kernel for level in code.levels for dispatch in level})

        commands = device.begin()
        device.fence(commands)
        for index, level in enumerate(code.levels):
            if index:
                device.barrier(commands)
            for dispatch in level:
                arguments = dispatch.arguments(addresses, session.transfers.fault_address)
                call.vkCmdBindPipeline(commands, vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipelines[dispatch.kernel])
                call.vkCmdPushConstants(commands, layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(arguments), arguments)
                call.vkCmdDispatch(commands, *dispatch.grid(self.limits.groups), 1)
        device.fence(commands)  # The host may read the fault word next.
        call.vkEndCommandBuffer(commands)
        return _Recording(self, commands, pipelines)

    def upload(self, region: Region, tensor: torch.Tensor) -> None:
        if tensor.nbytes > region.nbytes:
            raise ValueError(f"A tensor of {tensor.nbytes} bytes does not fit a region of {region.nbytes}.")
        self._session.transfers.upload(region.block, region.offset, tensor)

    def download(self, region: Region, value: Value) -> Callable[[], torch.Tensor]:
        if not value.nbytes:
            return lambda: torch.empty(value.shape, dtype=value.dtype, device="cpu")
        arrive = self._session.transfers.download(region.block, region.offset, value.nbytes)
        return lambda: arrive().view(value.dtype).view(value.shape)

    def pinned(self, value: Value) -> torch.Tensor | None:
        """An uninitialised tensor that `upload` copies without staging, if there is room for one."""
        memory = self._session.transfers.pinned(value.nbytes) if value.nbytes else None
        return None if memory is None else memory.view(value.dtype).view(value.shape)

    def synchronize(self) -> None:
        if self._is_open:
            self._session.transfers.drain()
            self._session.transfers.check()

    def close(self) -> None:
        self._closed = True
        if self._opened:
            self._release()


class _Recording(Replay):
    def __init__(self, backend: VulkanBackend, commands: int, kernels: Collection[Kernel]) -> None:
        self._backend, self._kernels = backend, kernels
        self._commands: int | None = commands

    def __call__(self) -> None:
        if self._commands is None:
            raise Error(f"This replay on {self._backend.id} has been closed. Bind it again.")
        self._backend._session.device.submit(self._commands)

    def close(self) -> None:
        commands, self._commands = self._commands, None
        if commands is not None and self._backend._is_open:
            session = self._backend._session
            session.drain()
            session.device.discard(commands)
            session.pipelines.release(self._kernels)
