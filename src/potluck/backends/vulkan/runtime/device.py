"""One worker's share of a card: its memory, and its submissions.

A worker is one backend: a card that is named twice has two. Each submission gets the next number, its ticket,
and waiting for a ticket waits for that submission and all before it. A wait also checks their seals.
"""

import contextlib
import ctypes
import time
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import byref
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from potluck.backends.vulkan.runtime import queues
from potluck.backends.vulkan.runtime.seals import SEAL_BYTES, Seals
from potluck.devices.vulkan import heaps
from potluck.devices.vulkan.adapters import Adapter, instance
from potluck.devices.vulkan.api import Commands, chain, create, lost, vk
from potluck.errors import Error, OutOfMemory

_PAGE = 1 << 16  # No driver asks more alignment of memory that it imports.
_RECENT_TICKETS = 4096
_ONE_TIME_BUFFERS = 128  # In flight, at most.
_FOLLOWED = 2  # A worker has no more lanes.


@dataclass(frozen=True, eq=False)
class Buffer:
    handle: int
    memory: int
    address: int  # As shaders see it.
    nbytes: int
    host: Any = None  # As the host sees it: an array of bytes.


class VulkanDevice:
    def __init__(self, adapter: Adapter, name: str, lane: tuple[queues.Queue, int] | None = None) -> None:
        """With a `lane`, it submits to that one of a card's queues for copies, and can only copy."""
        self.adapter, self.name = adapter, name
        self.call = call = Commands(instance().handle, name)
        self.queue = queue = queues.join(adapter, call, lane[0] if lane else None)
        self.handle, self._computes = queue.device, lane is None
        family, self._submits_to = queue.lanes[lane[1]] if lane else (queue.family, queue.handle)
        pool = vk.VkCommandPoolCreateInfo(
            flags=vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, queueFamilyIndex=family
        )
        self._pool = create(call.vkCreateCommandPool, self.handle, pool, None)
        timeline = vk.VkSemaphoreTypeCreateInfo(semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE)
        self._semaphore = ctypes.c_uint64(
            create(call.vkCreateSemaphore, self.handle, vk.VkSemaphoreCreateInfo(pNext=timeline), None)
        )
        self._memory = vk.VkPhysicalDeviceMemoryProperties()
        call.vkGetPhysicalDeviceMemoryProperties(adapter.handle, byref(self._memory))
        self._buffers: set[Buffer] = set()

        self.submitted = 0  # The last ticket given out.
        self._finished = 0  # A ticket known to be done.
        self._positions: dict[int, int] = {}  # Of recent tickets, among the submissions of the whole queue.
        self.is_behind = False  # Another worker has submitted work on this one's memory since that ticket.
        self._followed: dict[VulkanDevice, int] = {}  # The tickets that the next submission waits for.
        # Makes the error of a submission that failed. Its copies are gone, so all later ones fail too.
        self._failure: Callable[[], Error] | None = None
        self.spin_seconds = 0 if adapter.limits.software else 2e-3
        self._open: int | None = None  # The one-time commands that the next submission starts with.
        self._used: deque[tuple[int, int]] = deque()  # One-time command buffers, with their tickets.
        # Submissions are frequent, so one set of structures serves them all.
        self._ticket, self._batch = ctypes.c_uint64(), (ctypes.c_void_p * 2)()
        self._awaited, self._awaited_tickets = (
            (ctypes.c_uint64 * _FOLLOWED)(),
            (ctypes.c_uint64 * _FOLLOWED)(),
        )
        self._timeline = vk.VkTimelineSemaphoreSubmitInfo(
            pWaitSemaphoreValues=self._awaited_tickets,
            signalSemaphoreValueCount=1,
            pSignalSemaphoreValues=self._ticket,
        )
        self._submission = vk.VkSubmitInfo(
            pNext=self._timeline,
            pWaitSemaphores=self._awaited,
            pWaitDstStageMask=_ALL_STAGES,
            pCommandBuffers=self._batch,
            signalSemaphoreCount=1,
            pSignalSemaphores=self._semaphore,
        )
        try:
            self._seals = Seals(call, self.allocate_mapped(SEAL_BYTES))
        except BaseException:
            self.close()
            raise

    def allocate(self, nbytes: int) -> Buffer:
        """Memory on the device."""
        return self._allocate(nbytes, [])

    def allocate_mapped(self, nbytes: int) -> Buffer:
        """Host memory that the device can reach. It is gone once freed."""
        visible = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
        return self._allocate(nbytes, [visible | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, visible], mapped=True)

    def pin(self, nbytes: int) -> Buffer | None:
        """Ordinary host memory that the device can copy to, and that outlives it. Not every driver can."""
        try:
            pages = np.empty(nbytes + _PAGE, np.uint8)
        except MemoryError:
            return None
        return self.adopt(pages[-pages.ctypes.data % _PAGE :][:nbytes])

    def adopt(self, host: Any) -> Buffer | None:
        """The same over an array of bytes, which begins and ends with a page."""
        if queues.HOST_MEMORY not in self.adapter.extensions:
            return None
        try:
            return self._allocate(len(host), [vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT], host=host)
        except (Error, MemoryError):
            return None

    def _allocate(self, nbytes: int, wishes: list[int], mapped: bool = False, host: Any = None) -> Buffer:
        """`wishes` are for host memory: properties that would serve, the best first."""
        call, handle_type = self.call, vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT
        if nbytes > self.adapter.limits.allocation_bytes:
            raise OutOfMemory(
                f"{self.name} is out of memory: it gives at most {self.adapter.limits.allocation_bytes:,} "
                f"bytes in one piece, and {nbytes:,} were asked for. Use a smaller batch, or more devices."
            )
        info = vk.VkBufferCreateInfo(
            size=nbytes, usage=vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        )
        if len(families := self.queue.families) > 1:
            info.sharingMode, info.queueFamilyIndexCount = vk.VK_SHARING_MODE_CONCURRENT, len(families)
            info.pQueueFamilyIndices = ctypes.addressof(families)
        if host is None:
            info.usage |= vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
            extra = vk.VkMemoryAllocateFlagsInfo(flags=vk.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        else:
            chain(info, vk.VkExternalMemoryBufferCreateInfo(handleTypes=handle_type))
            extra = vk.VkImportMemoryHostPointerInfoEXT(handleType=handle_type, pHostPointer=host.ctypes.data)
        handle, memory, address = create(call.vkCreateBuffer, self.handle, info, None), 0, 0
        try:
            needs = vk.VkMemoryRequirements()
            call.vkGetBufferMemoryRequirements(self.handle, handle, byref(needs))
            if host is not None:
                importable = vk.VkMemoryHostPointerPropertiesEXT()
                call.vkGetMemoryHostPointerPropertiesEXT(
                    self.handle, handle_type, host.ctypes.data, byref(importable)
                )
                needs.memoryTypeBits &= importable.memoryTypeBits
            memory = self._memory_for(needs, wishes, extra)
            call.vkBindBufferMemory(self.handle, handle, memory, 0)
            if host is None:
                address = call.vkGetBufferDeviceAddress(
                    self.handle, byref(vk.VkBufferDeviceAddressInfo(buffer=handle))
                )
            if mapped:
                pointer = create(call.vkMapMemory, self.handle, memory, 0, nbytes, 0)
                host = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(pointer))
        except BaseException:
            call.vkDestroyBuffer(self.handle, handle, None)
            call.vkFreeMemory(self.handle, memory, None)
            raise
        buffer = Buffer(handle, memory, address, nbytes, host)
        self._buffers.add(buffer)
        return buffer

    def _memory_for(self, needs: Any, wishes: list[int], extra: Any) -> int:
        memory, allowed = self._memory, needs.memoryTypeBits
        integrated = self.adapter.type == "integrated"
        kinds = (
            heaps.host_types(memory, wishes, allowed)
            if wishes
            else heaps.tensor_types(memory, integrated, allowed)
        )
        if not kinds:
            raise Error(f"{self.name} has no memory of the kind that potluck needs. Try a newer driver.")
        sizes = {kind: memory.memoryHeaps[memory.memoryTypes[kind].heapIndex].size for kind in kinds}
        if needs.size > max(sizes.values()):
            raise OutOfMemory(
                f"{self.name} is out of memory: it has {max(sizes.values()):,} bytes, and {needs.size:,} "
                "were asked for. Use a smaller batch, or more devices."
            )

        def take(kind: int) -> int:
            request = vk.VkMemoryAllocateInfo(pNext=extra, allocationSize=needs.size, memoryTypeIndex=kind)
            return create(self.call.vkAllocateMemory, self.handle, request, None)

        *better, last = (kind for kind in kinds if needs.size <= sizes[kind])
        for kind in better:
            with contextlib.suppress(OutOfMemory):
                return take(kind)
        return take(last)

    def free(self, buffer: Buffer) -> None:
        if buffer in self._buffers:
            self._buffers.remove(buffer)
            self.call.vkDestroyBuffer(self.handle, buffer.handle, None)
            self.call.vkFreeMemory(self.handle, buffer.memory, None)

    def begin(self) -> int:
        """A new command buffer, which may be submitted many times."""
        commands = self._new_commands()
        flags = vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT
        self.call.vkBeginCommandBuffer(commands, byref(vk.VkCommandBufferBeginInfo(flags=flags)))
        return commands

    def discard(self, commands: int) -> None:
        self.call.vkFreeCommandBuffers(self.handle, self._pool, 1, byref(ctypes.c_void_p(commands)))

    def _new_commands(self) -> int:
        info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        return create(self.call.vkAllocateCommandBuffers, self.handle, info)

    def _begin_once(self) -> int:
        if len(self._used) > _ONE_TIME_BUFFERS:
            self.wait(self._used[0][1])
        reusable = self._used and self._used[0][1] <= self._finished
        commands = self._used.popleft()[0] if reusable else self._new_commands()
        self.call.vkBeginCommandBuffer(commands, byref(_ONE_TIME))
        return commands

    def copy(self, source: Buffer, start: int, target: Buffer, offset: int, nbytes: int) -> int:
        """Copy after all earlier work. Returns the ticket that the next submission will have."""
        self._open = self._open or self._begin_once()
        self.fence(self._open)
        span = (ctypes.c_uint64 * 3)(start, offset, nbytes)
        self.call.vkCmdCopyBuffer(self._open, source.handle, target.handle, 1, span)
        return self.submitted + 1

    def fence(self, commands: int) -> None:
        """Order copies and dispatches, and the host's reads, after all before."""
        work, access = (_WORK, _ALL_ACCESS) if self._computes else (_COPIES, _COPY_ACCESS)
        self.call.vkCmdPipelineBarrier(
            commands, work, work | vk.VK_PIPELINE_STAGE_HOST_BIT, 0, 1, byref(access), 0, None, 0, None
        )

    def follow(self, other: "VulkanDevice", ticket: int) -> None:
        """Make all that is submitted from now on wait for a ticket of a lane, or of a lane's worker."""
        if other is not self:
            self._followed[other] = ticket

    def barrier(self, commands: int) -> None:
        """Order dispatches after earlier dispatches."""
        stage = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
        self.call.vkCmdPipelineBarrier(commands, stage, stage, 0, 1, byref(_SHADER_ACCESS), 0, None, 0, None)

    def submit(self, commands: Sequence[int] = ()) -> int:
        """Start the waiting copies, then `commands`. Returns a ticket for all work so far."""
        if not (commands or self._open or self.is_behind or self._followed):
            return self.submitted
        if self._failure:
            self._open, self.is_behind, self._followed = None, False, {}
            raise self._failure()
        batch, sealed = (
            [*filter(None, [self._open]), *commands],
            not (commands and self.adapter.quirks.stops_at_reset),
        )
        if sealed and (commands or not batch):
            batch.append(self._begin_once())
        once = [each for each in batch if each not in commands]
        self._open, self.is_behind = None, False
        if len(batch) > len(self._batch):
            self._batch = (ctypes.c_void_p * len(batch))()
            self._submission.pCommandBuffers = ctypes.addressof(self._batch)
        self._batch[: len(batch)] = list(batch)
        self._submission.commandBufferCount, self._ticket.value = len(batch), self.submitted + 1
        if self._followed or self._submission.waitSemaphoreCount:
            for index, (other, ticket) in enumerate(self._followed.items()):
                self._awaited[index], self._awaited_tickets[index] = other._semaphore.value, ticket
            self._submission.waitSemaphoreCount = self._timeline.waitSemaphoreValueCount = len(self._followed)
            self._followed = {}
        try:
            if sealed:
                self.fence(batch[-1])
                self._seals.write(batch[-1], self.submitted + 1)
                self.fence(batch[-1])
            for each in once:
                self.call.vkEndCommandBuffer(each)
            with self.queue.lock:
                self.call.vkQueueSubmit(self._submits_to, 1, byref(self._submission), 0)
                if self._computes:
                    self.queue.submissions += 1
                    self._positions[self.submitted + 1] = self.queue.submissions
        except Error as error:
            self._failure, self.queue.finished = partial(type(error), str(error)), True
            raise
        self.submitted += 1
        self._positions.pop(self.submitted - _RECENT_TICKETS, None)
        self._used.extend((each, self.submitted) for each in once)
        return self.submitted

    def wait(self, ticket: int) -> None:
        """Wait for a submitted ticket. Safe from any thread."""
        if self._failure and ticket > self.submitted:
            raise self._failure()
        if ticket <= self._finished:
            return
        try:
            self._wait(ticket)
        except Error as error:
            self._failure, self.queue.finished = self._failure or partial(type(error), str(error)), True
            raise
        if position := self._positions.get(ticket):
            self.queue.note_finished(position)

    def _wait(self, ticket: int) -> None:
        # A sleeping thread takes longer to wake than a small replay takes to run.
        reached, patience = ctypes.c_uint64(), time.perf_counter() + self.spin_seconds
        while reached.value < ticket and time.perf_counter() < patience:
            self.call.vkGetSemaphoreCounterValue(self.handle, self._semaphore, byref(reached))
        if reached.value < ticket:
            info = vk.VkSemaphoreWaitInfo(
                semaphoreCount=1, pSemaphores=self._semaphore, pValues=ctypes.c_uint64(ticket)
            )
            while self.call.vkWaitSemaphores(self.handle, byref(info), 200_000_000) == vk.VK_TIMEOUT:
                pass  # Back in Python now and then, so that Ctrl-C is heard.
        finished = max(ticket, min(reached.value, self.submitted))
        if reached.value > self.submitted + 1 or not self._seals.are_whole(finished):
            raise lost(self.name, "(It skipped work that it reported as done.)")
        self._finished = max(self._finished, finished)

    def close(self) -> None:
        """The caller has waited for the queue, or has seen the device lost."""
        for buffer in list(self._buffers):
            self.free(buffer)
        self.call.vkDestroyCommandPool(self.handle, self._pool, None)
        self.call.vkDestroySemaphore(self.handle, self._semaphore, None)
        queues.leave(self.queue, self.call)


_ONE_TIME = vk.VkCommandBufferBeginInfo(flags=vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
_ALL_STAGES = (ctypes.c_uint32 * _FOLLOWED)(*[vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT] * _FOLLOWED)
# A queue for copies knows no other stage, and no shader's access.
_COPIES = vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WORK = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | _COPIES
_COPY_ACCESS = vk.VkMemoryBarrier(
    srcAccessMask=vk.VK_ACCESS_TRANSFER_WRITE_BIT,
    dstAccessMask=vk.VK_ACCESS_TRANSFER_READ_BIT
    | vk.VK_ACCESS_TRANSFER_WRITE_BIT
    | vk.VK_ACCESS_HOST_READ_BIT,
)
_SHADER_ACCESS = vk.VkMemoryBarrier(
    srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT,
    dstAccessMask=vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT,
)
_ALL_ACCESS = vk.VkMemoryBarrier(
    srcAccessMask=_SHADER_ACCESS.srcAccessMask | _COPY_ACCESS.srcAccessMask,
    dstAccessMask=_SHADER_ACCESS.dstAccessMask | _COPY_ACCESS.dstAccessMask,
)
