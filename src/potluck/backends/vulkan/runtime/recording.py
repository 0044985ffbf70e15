"""A lowering bound to memory: its dispatches are recorded once, and submitted for each run."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from potluck.backends.interface import Region, Replay
from potluck.backends.vulkan.compiler import kernels
from potluck.backends.vulkan.compiler.program import ShaderProgram
from potluck.backends.vulkan.compiler.routines import Call, routine
from potluck.backends.vulkan.compiler.terms import Term
from potluck.backends.vulkan.compiler.views import Storage, View
from potluck.backends.vulkan.runtime.context import Context
from potluck.backends.vulkan.runtime.pipelines import Pipeline
from potluck.backends.vulkan.runtime.stages import Stage
from potluck.backends.vulkan.runtime.submissions import BoundDispatch, Submissions, cautious_seconds
from potluck.backends.vulkan.runtime.tables import Slab
from potluck.devices.vulkan.adapters import Limits
from potluck.errors import Error
from potluck.ir.ops import Value


class _Pull(NamedTuple):
    maker: "Recording"
    sent: Stage
    received: Stage  # The same, where both workers are on one card.


class Recording(Replay):
    def __init__(
        self, context: Context, calls: Sequence[Call], addresses: Sequence[int], limits: Limits
    ) -> None:
        self.context, self._limits, self._ticket = context, limits, 0
        self._submissions: Submissions | None = None
        self.pulls: list[_Pull] = []
        self._sends: list[Stage] = []
        self._readers: set[Context] = set()
        self._pipelines: list[Pipeline] = []
        self._slabs: list[Slab | None] = []
        try:
            # The first level is for copies from other workers, and the last for copies to them.
            self.levels = [[], *self._bind(calls, addresses), []]
            self._record()
        except BaseException:
            self._release()
            raise

    def _bind(self, calls: Sequence[Call], addresses: Sequence[int]) -> list[list[BoundDispatch]]:
        """All but the addresses is found once for a routine, however often it is called."""
        context = self.context
        routines = dict.fromkeys(call.routine for call in calls)
        traffic = {each: nbytes for routine in routines for each, nbytes in routine.traffic.items()}
        pipelines = context.pipelines.acquire({each.kernel for each in traffic})
        self._pipelines += pipelines.values()
        tables, slab = context.tables.acquire(each.table for each in traffic)
        self._slabs.append(slab)
        fixed = {
            each: (
                pipelines[each.kernel].handle,
                tables[each.table],
                each.grid(self._limits.groups),
                cautious_seconds(context.device.adapter, each, nbytes),
            )
            for each, nbytes in traffic.items()
        }
        layout, fault = context.pipelines.layout, context.transfers.fault_address
        levels: list[list[BoundDispatch]] = [[] for _ in range(max((call.end for call in calls), default=0))]
        for call in calls:
            own = {s: addresses[call.regions[slot]] + at for s, (slot, at) in call.routine.places.items()}
            for index, level in enumerate(call.routine.levels, call.start):
                for each in level:
                    pipeline, table, grid, seconds = fixed[each]
                    arguments = each.arguments(own, fault, table)
                    levels[index].append(BoundDispatch(pipeline, layout, arguments, grid, seconds))
        return levels

    def _record(self) -> None:
        old, self._submissions = self._submissions, Submissions(self.context.device, self.levels)
        if old:
            self.context.device.wait(self._ticket)
            old.close()

    def _add_copy(self, level: int, source: int, target: int, value: Value) -> None:
        """Copy with a shader: between two dispatches, a copy command takes far longer to start."""
        dtype = torch.int32 if value.nbytes % 4 == 0 else value.dtype
        old, new = Storage(value.nbytes), Storage(value.nbytes)
        views = [View.dense(storage, dtype, (value.nbytes // dtype.itemsize,)) for storage in (old, new)]
        copy = kernels.elementwise(ShaderProgram(Term.load(views[0]), views[1], 0), self._limits)
        call = Call(routine([[copy]], [old, new]), 0, (0, 1))
        self.levels[level] += self._bind([call], [source, target])[0]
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
        if not (self._submissions and self.context.is_open):
            raise Error(f"This replay on {device.name} has been closed. Bind it again.")
        for maker, sent, received in self.pulls:
            if sent is not received:  # One card cannot wait for another, so the host waits and copies.
                maker.context.device.wait(maker._ticket)
                device.wait(received.last_read)
                received.buffer.host[:] = sent.buffer.host
        self._ticket = self._submissions.submit()
        for _, sent, received in self.pulls:
            if sent is not received:
                received.last_read = self._ticket

    def close(self) -> None:
        context, submissions, self._submissions = self.context, self._submissions, None
        if submissions and context.is_open:
            for each in (context, *self._readers):
                each.drain()
            submissions.close()
            self._release()
            for stage in (
                *self._sends,
                *(received for _, sent, received in self.pulls if received is not sent),
            ):
                context.stages.release(stage)

    def _release(self) -> None:
        self.context.pipelines.release(self._pipelines)
        while self._slabs:
            self.context.tables.release(self._slabs.pop())


class Joined(Replay):
    """The recordings of several workers on one queue, recorded together so that they share barriers."""

    def __init__(self, context: Context, recordings: Sequence[Recording]) -> None:
        self._context, self._recordings = context, recordings
        self._others = {recording.context for recording in recordings} - {context}
        levels: list[list[BoundDispatch]] = []
        ends: dict[Context | Recording, int] = {}
        for recording in recordings:
            end = max([ends.get(recording.context, 0), *(ends[pull.maker] for pull in recording.pulls)])
            for level in filter(None, recording.levels):
                if end == len(levels):
                    levels.append([])
                levels[end] += level
                end += 1
            ends[recording.context] = ends[recording] = end
        self._submissions: Submissions | None = Submissions(context.device, levels)

    def __call__(self) -> None:
        if not (self._submissions and self._context.is_open and all(other.is_open for other in self._others)):
            raise Error(f"This replay on {self._context.device.name} has been closed. Bind it again.")
        for other in self._others:
            other.device.is_behind = False
            other.device.submit()  # Its uploads, if it has any.
            other.device.is_behind = True
        self._submissions.submit()

    def close(self) -> None:
        submissions, self._submissions = self._submissions, None
        if submissions and self._context.is_open:
            self._context.drain()
            submissions.close()
        for recording in self._recordings:
            recording.close()
