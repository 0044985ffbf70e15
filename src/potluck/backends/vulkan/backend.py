"""The backend interface, on one Vulkan device."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from potluck.backends.interface import Backend, Copy, Lowering, Region, Replay, Split
from potluck.backends.rates import seconds_of
from potluck.backends.vulkan import tuning
from potluck.backends.vulkan.compiler import lowering as lowerings
from potluck.backends.vulkan.compiler.routines import Code
from potluck.backends.vulkan.fast_paths import limits_without, operations_of
from potluck.backends.vulkan.runtime.context import Context
from potluck.backends.vulkan.runtime.device import Buffer, VulkanDevice
from potluck.backends.vulkan.runtime.recording import Joined, Recording
from potluck.devices.verdicts import verdict_of
from potluck.devices.vulkan.adapters import Limits, adapter, instance
from potluck.errors import Error, OutOfMemory
from potluck.ir.ops import Op, Value
from potluck.waiting import waiting_for


class VulkanBackend(Backend):
    """The device `vulkan:index`. It is opened on first use, so that planning takes nothing from it."""

    joins_copies = True

    def __init__(self, index: int) -> None:
        self._adapter, self._index = adapter(index), index
        self.id, self.name = f"vulkan:{index}", f"{self._adapter.name}, {self._adapter.driver}"
        tuned = tuning.stored(self._adapter)
        self._off = verdict_of(self.id).off
        self._refused = operations_of(self._off)
        self.limits, self._is_tuned = limits_without(tuned or self._adapter.limits, self._off), bool(tuned)
        if "VK_KHR_cooperative_matrix" in self._adapter.extensions and not self._adapter.limits.cooperative:
            self.name += ", without cooperative matrices"  # Speeds and graphs are stored under this name.
        self.name += "".join(f", without {path}" for path in self._off)
        self.largest_block = min(self.limits.allocation_bytes, 1 << 62)
        self.reads_host = self._adapter.type != "integrated"
        self.lowers_clock = not self.limits.software
        self.copies_alongside = bool(self._adapter.copy_queues)
        self._opened: Context | None = None
        self._closed = False

    @cached_property
    def multiplies_bf16(self) -> bool:  # type: ignore[override]
        return bool(self.limits.cooperative and self.limits.cooperative_bf16)

    @property
    def _context(self) -> Context:
        if self._closed or (self._opened and not self._opened.is_open):
            instance()  # Raises in a forked child.
            raise Error(f"{self.id} has been closed. Make a new program to use it again.")
        if self._opened is None:
            if not self._is_tuned:
                self._tune()
            self._opened = Context(VulkanDevice(self._adapter, self.id))
            self._release = weakref.finalize(self, self._opened.close)  # Runs at exit too.
        return self._opened

    def _tune(self) -> None:
        """On a worker of its own. With no memory to spare, the guesses stand until the next time."""

        def seconds(work: Split, limits: Limits) -> float:
            trying.limits = limits_without(limits, self._off)
            return seconds_of(trying, work)

        with (
            waiting_for(f"timing kernels on {self.id}"),
            contextlib.suppress(OutOfMemory),
            contextlib.closing(VulkanBackend(self._index)) as trying,
        ):
            trying._is_tuned = True
            tuned = tuning.stored(self._adapter) or tuning.tune(self._adapter, seconds)
            self.limits = limits_without(tuned, self._off)

    @property
    def _is_open(self) -> bool:
        return self._opened is not None and self._opened.is_open

    @property
    def pipelines_built(self) -> int:
        """How many pipelines this worker has asked the driver for, those found on disk included."""
        return self._opened.pipelines.built if self._opened else 0

    def supports(self, op: Op) -> bool:
        return op.target not in self._refused and lowerings.supports(op, self.limits)

    def lower(self, split: Split) -> Lowering:
        return lowerings.lower(split, self.limits)

    def allocate(self, nbytes: int) -> Buffer:
        _ = self._context.transfers.arena  # Pinned now, so that no later call allocates.
        return self._context.device.allocate(nbytes)

    def allocate_mapped(self, nbytes: int) -> Buffer:
        """A block of host memory that shaders can use. The host sees it as `block.host`."""
        return self._context.device.allocate_mapped(nbytes)

    def pin(self, pages: Any) -> Buffer | None:
        return self._context.device.adopt(pages)

    def free(self, block: Buffer) -> None:
        if self._is_open:
            self._context.drain()
            self._context.device.free(block)

    def bind(self, lowering: Lowering, regions: Mapping[Value, Region], scratch: Sequence[Region]) -> Replay:
        code: Code = lowering.code
        places = [*(regions[value] for value in code.boundary), *scratch]
        addresses = [region.block.address + int(region.offset) if region.nbytes else 0 for region in places]
        recording = Recording(self._context, code.calls, addresses, self.limits)
        dispatches = (each for routine in {call.routine for call in code.calls} for each in routine.traffic)
        self._context.pipelines.anticipate({k for each in dispatches for k in each.alternatives}, self)
        return recording

    def reaches(self, other: Backend) -> bool:
        return isinstance(other, VulkanBackend)

    def follow(self, other: Backend) -> None:
        """On one card the queue keeps the order, and across cards the host has already made the copies."""

    def join(self, replays: Sequence[Replay]) -> Replay:
        queue = self._context.device.queue
        here = [
            each for each in replays if isinstance(each, Recording) and each.context.device.queue is queue
        ]
        return Joined(self._context, here) if len(here) == len(replays) else super().join(replays)

    def upload(self, region: Region, tensor: torch.Tensor) -> None:
        if tensor.nbytes > region.nbytes:
            raise ValueError(f"A tensor of {tensor.nbytes} bytes does not fit a region of {region.nbytes}.")
        self._context.transfers.upload(region.block, region.offset, tensor)

    def download(self, region: Region, value: Value) -> Callable[[], torch.Tensor]:
        if not value.nbytes:
            return lambda: torch.empty(value.shape, dtype=value.dtype, device="cpu")
        arrive = self._context.transfers.download(region.block, region.offset, value.nbytes)
        return lambda: arrive().view(value.dtype).view(value.shape)

    def alongside(self, replay: Replay, loads: Iterable[Copy], stores: Sequence[Copy]) -> Callable[[], None]:
        context = self._context
        copied = context.link.alongside(replay, loads, stores)

        def wait() -> None:
            copied()
            context.transfers.check()

        return wait

    def pinned(self, value: Value) -> torch.Tensor | None:
        memory = self._context.transfers.pinned(value.nbytes) if value.nbytes else None
        return None if memory is None else memory.view(value.dtype).view(value.shape)

    def synchronize(self) -> None:
        if self._is_open:
            self._context.transfers.drain()
            self._context.transfers.check()

    def close(self) -> None:
        self._closed = True
        if self._opened:
            self._release()
