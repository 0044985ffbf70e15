"""A lowering bound to memory: one command buffer, submitted once for each run."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from potluck.backends.interface import Region, Replay
from potluck.backends.vulkan.compiler import kernels
from potluck.backends.vulkan.compiler.dispatch import Kernel
from potluck.backends.vulkan.compiler.program import Program
from potluck.backends.vulkan.compiler.routines import Call, routine
from potluck.backends.vulkan.compiler.terms import Term
from potluck.backends.vulkan.compiler.views import Storage, View
from potluck.backends.vulkan.runtime.context import Context
from potluck.backends.vulkan.runtime.stages import Stage
from potluck.backends.vulkan.runtime.tables import Slab
from potluck.devices.vulkan.adapters import Limits
from potluck.devices.vulkan.api import vk
from potluck.errors import Error
from potluck.ir.ops import Value


class _Launch(NamedTuple):
    pipeline: int
    layout: int
    arguments: bytes
    grid: tuple[int, int]


class _Pull(NamedTuple):
    maker: "Recording"
    sent: Stage
    received: Stage  # The same, where both workers are on one card.


def _record(context: Context, levels: Sequence[Sequence[_Launch]]) -> int:
    device, call = context.device, context.device.call
    commands = device.begin()
    device.fence(commands)
    for index, level in enumerate(filter(None, levels)):
        if index:
            device.barrier(commands)
        for pipeline, layout, arguments, grid in level:
            call.vkCmdBindPipeline(commands, vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline)
            call.vkCmdPushConstants(
                commands, layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(arguments), arguments
            )
            call.vkCmdDispatch(commands, *grid, 1)
    device.fence(commands)  # The host may read the fault word next.
    call.vkEndCommandBuffer(commands)
    return commands


class Recording(Replay):
    def __init__(
        self, context: Context, calls: Sequence[Call], addresses: Sequence[int], limits: Limits
    ) -> None:
        self.context, self._limits, self._commands, self._ticket = context, limits, 0, 0
        self.pulls: list[_Pull] = []
        self._sends: list[Stage] = []
        self._readers: set[Context] = set()
        self._kernels: list[set[Kernel]] = []
        self._slabs: list[Slab | None] = []
        try:
            # The first level is for copies from other workers, and the last for copies to them.
            self.levels = [[], *self._bind(calls, addresses), []]
            self._record()
        except BaseException:
            self._release()
            raise

    def _bind(self, calls: Sequence[Call], addresses: Sequence[int]) -> list[list[_Launch]]:
        """All but the addresses is found once for a routine, however often it is called."""
        context = self.context
        routines = dict.fromkeys(call.routine for call in calls)
        dispatches = [each for routine in routines for level in routine.levels for each in level]
        pipelines = context.pipelines.acquire({each.kernel for each in dispatches})
        self._kernels.append(set(pipelines))
        tables, slab = context.tables.acquire(each.table for each in dispatches)
        self._slabs.append(slab)
        fixed = {
            each: (pipelines[each.kernel], tables[each.table], each.grid(self._limits.groups))
            for each in dispatches
        }
        layout, fault = context.pipelines.layout, context.transfers.fault_address
        levels: list[list[_Launch]] = [[] for _ in range(max((call.end for call in calls), default=0))]
        for call in calls:
            own = {s: addresses[call.regions[slot]] + at for s, (slot, at) in call.routine.places.items()}
            for index, level in enumerate(call.routine.levels, call.start):
                for each in level:
                    pipeline, table, grid = fixed[each]
                    levels[index].append(_Launch(pipeline, layout, each.arguments(own, fault, table), grid))
        return levels

    def _record(self) -> None:
        old, self._commands = self._commands, _record(self.context, self.levels)
        if old:
            self.context.device.wait(self._ticket)
            self.context.device.discard(old)

    def _add_copy(self, level: int, source: int, target: int, value: Value) -> None:
        """A shader copies, since a transfer between two dispatches takes several times as long to start."""
        dtype = torch.int32 if value.nbytes % 4 == 0 else value.dtype
        old, new = Storage(value.nbytes), Storage(value.nbytes)
        views = [View.dense(storage, dtype, (value.nbytes // dtype.itemsize,)) for storage in (old, new)]
        copy = kernels.elementwise(Program(Term.load(views[0]), views[1], 0), self._limits)
        self.levels[level] += self._bind([Call(routine([[copy]], [old, new]), 0, (0, 1))], [source, target])[
            0
        ]
        self._record()

    def pull(self, value: Value, region: Region, maker: Replay, origin: Region) -> None:
        assert isinstance(maker, Recording)
        self.context.transfers.watched.add(maker.context.transfers)
        if not value.nbytes:
            return
        sent = received = maker._send(value, origin, self.context)
        if maker.context.device.queue is not self.context.device.queue:
            received = self.context.stages.acquire(region, value.nbytes, outgoing=False)
        self.pulls.append(_Pull(maker, sent, received))
        self._add_copy(0, received.buffer.address, region.block.address + region.offset, value)

    def _send(self, value: Value, origin: Region, reader: Context) -> Stage:
        stage = self.context.stages.acquire(origin, value.nbytes, outgoing=True)
        self._readers.add(reader)
        self._sends.append(stage)
        if self._sends.count(stage) == 1:
            self._add_copy(-1, origin.block.address + origin.offset, stage.buffer.address, value)
        return stage

    def __call__(self) -> None:
        device = self.context.device
        if not (self._commands and self.context.is_open):
            raise Error(f"This replay on {device.name} has been closed. Bind it again.")
        for maker, sent, received in self.pulls:
            if sent is not received:  # Two cards have nothing in common to wait on, so the host relays.
                maker.context.device.wait(maker._ticket)
                device.wait(received.last_read)
                received.buffer.host[:] = sent.buffer.host
        self._ticket = device.submit(self._commands)
        for _, sent, received in self.pulls:
            if sent is not received:
                received.last_read = self._ticket

    def close(self) -> None:
        context, commands, self._commands = self.context, self._commands, 0
        if commands and context.is_open:
            for each in (context, *self._readers):
                each.drain()
            context.device.discard(commands)
            self._release()
            for stage in (
                *self._sends,
                *(received for _, sent, received in self.pulls if received is not sent),
            ):
                context.stages.release(stage)

    def _release(self) -> None:
        while self._kernels:
            self.context.pipelines.release(self._kernels.pop())
        while self._slabs:
            self.context.tables.release(self._slabs.pop())


class Joined(Replay):
    """The recordings of several workers on one queue, as one command buffer in which they share barriers."""

    def __init__(self, context: Context, recordings: Sequence[Recording]) -> None:
        self._context, self._recordings = context, recordings
        self._others = {recording.context for recording in recordings} - {context}
        levels: list[list[_Launch]] = []
        ends: dict[Context | Recording, int] = {}
        for recording in recordings:
            end = max([ends.get(recording.context, 0), *(ends[pull.maker] for pull in recording.pulls)])
            for level in filter(None, recording.levels):
                if end == len(levels):
                    levels.append([])
                levels[end] += level
                end += 1
            ends[recording.context] = ends[recording] = end
        self._commands = _record(context, levels)

    def __call__(self) -> None:
        if not (self._commands and self._context.is_open and all(other.is_open for other in self._others)):
            raise Error(f"This replay on {self._context.device.name} has been closed. Bind it again.")
        for other in self._others:
            other.device.is_behind = False
            other.device.submit()  # Its uploads, if it has any.
            other.device.is_behind = True
        self._context.device.submit(self._commands)

    def close(self) -> None:
        commands, self._commands = self._commands, 0
        if commands and self._context.is_open:
            self._context.drain()
            self._context.device.discard(commands)
        for recording in self._recordings:
            recording.close()
