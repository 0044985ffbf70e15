"""A lowering bound to memory: one command buffer, submitted once for each run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from potluck.backends.interface import Region, Replay, Value
from potluck.backends.vulkan import kernels
from potluck.backends.vulkan.adapters import Limits
from potluck.backends.vulkan.api import vk
from potluck.backends.vulkan.dispatch import Dispatch, Kernel
from potluck.backends.vulkan.program import Program
from potluck.backends.vulkan.session import Session
from potluck.backends.vulkan.stages import Stage
from potluck.backends.vulkan.terms import Term
from potluck.backends.vulkan.views import Storage, View
from potluck.errors import Error

Levels = Sequence[Sequence[Dispatch]]


class _Launch(NamedTuple):
    pipeline: int
    layout: int
    arguments: bytes
    grid: tuple[int, int]


class _Pull(NamedTuple):
    maker: "Recording"
    sent: Stage
    received: Stage  # The same, where both workers are on one card.


def _record(session: Session, levels: Sequence[Sequence[_Launch]]) -> int:
    device, call = session.device, session.device.call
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
        self, session: Session, levels: Levels, addresses: Mapping[Storage, int], limits: Limits
    ) -> None:
        self.session, self._limits, self._commands, self._ticket = session, limits, 0, 0
        self.pulls: list[_Pull] = []
        self._sends: list[Stage] = []
        self._readers: set[Session] = set()
        self._kernels: list[set[Kernel]] = []
        try:
            # The first level is for copies from other workers, and the last for copies to them.
            self.levels = [[], *self._bind(levels, addresses), []]
            self._record()
        except BaseException:
            self._release_pipelines()
            raise

    def _bind(self, levels: Levels, addresses: Mapping[Storage, int]) -> list[list[_Launch]]:
        pipelines = self.session.pipelines.acquire({each.kernel for level in levels for each in level})
        self._kernels.append(set(pipelines))
        layout, fault = self.session.pipelines.layout, self.session.transfers.fault_address
        return [
            [
                _Launch(
                    pipelines[each.kernel],
                    layout,
                    each.arguments(addresses, fault),
                    each.grid(self._limits.groups),
                )
                for each in level
            ]
            for level in levels
        ]

    def _record(self) -> None:
        old, self._commands = self._commands, _record(self.session, self.levels)
        if old:
            self.session.device.wait(self._ticket)
            self.session.device.discard(old)

    def _add_copy(self, level: int, source: int, target: int, value: Value) -> None:
        """A shader copies, since a transfer between two dispatches takes several times as long to start."""
        dtype = torch.int32 if value.nbytes % 4 == 0 else value.dtype
        old, new = Storage(value.nbytes), Storage(value.nbytes)
        views = [View.dense(storage, dtype, (value.nbytes // dtype.itemsize,)) for storage in (old, new)]
        copy = kernels.elementwise(Program(Term.load(views[0]), views[1], 0), self._limits)
        self.levels[level] += self._bind([[copy]], {old: source, new: target})[0]
        self._record()

    def pull(self, value: Value, region: Region, maker: Replay, origin: Region) -> None:
        assert isinstance(maker, Recording)
        self.session.transfers.watched.add(maker.session.transfers)
        if not value.nbytes:
            return
        sent = received = maker._send(value, origin, self.session)
        if maker.session.device.queue is not self.session.device.queue:
            received = self.session.stages.acquire(region, value.nbytes, outgoing=False)
        self.pulls.append(_Pull(maker, sent, received))
        self._add_copy(0, received.buffer.address, region.block.address + region.offset, value)

    def _send(self, value: Value, origin: Region, reader: Session) -> Stage:
        stage = self.session.stages.acquire(origin, value.nbytes, outgoing=True)
        self._readers.add(reader)
        self._sends.append(stage)
        if self._sends.count(stage) == 1:
            self._add_copy(-1, origin.block.address + origin.offset, stage.buffer.address, value)
        return stage

    def __call__(self) -> None:
        device = self.session.device
        if not (self._commands and self.session.is_open):
            raise Error(f"This replay on {device.name} has been closed. Bind it again.")
        for maker, sent, received in self.pulls:
            if sent is not received:  # Two cards have nothing in common to wait on, so the host relays.
                maker.session.device.wait(maker._ticket)
                device.wait(received.last_read)
                received.buffer.host[:] = sent.buffer.host
        self._ticket = device.submit(self._commands)
        for _, sent, received in self.pulls:
            if sent is not received:
                received.last_read = self._ticket

    def close(self) -> None:
        session, commands, self._commands = self.session, self._commands, 0
        if commands and session.is_open:
            for each in (session, *self._readers):
                each.drain()
            session.device.discard(commands)
            self._release_pipelines()
            for stage in (
                *self._sends,
                *(received for _, sent, received in self.pulls if received is not sent),
            ):
                session.stages.release(stage)

    def _release_pipelines(self) -> None:
        while self._kernels:
            self.session.pipelines.release(self._kernels.pop())


class Joined(Replay):
    """The recordings of several workers on one queue, as one command buffer in which they share barriers."""

    def __init__(self, session: Session, recordings: Sequence[Recording]) -> None:
        self._session, self._recordings = session, recordings
        self._others = {recording.session for recording in recordings} - {session}
        levels: list[list[_Launch]] = []
        ends: dict[Session | Recording, int] = {}
        for recording in recordings:
            end = max([ends.get(recording.session, 0), *(ends[pull.maker] for pull in recording.pulls)])
            for level in filter(None, recording.levels):
                if end == len(levels):
                    levels.append([])
                levels[end] += level
                end += 1
            ends[recording.session] = ends[recording] = end
        self._commands = _record(session, levels)

    def __call__(self) -> None:
        if not (self._commands and self._session.is_open and all(other.is_open for other in self._others)):
            raise Error(f"This replay on {self._session.device.name} has been closed. Bind it again.")
        for other in self._others:
            other.device.is_behind = False
            other.device.submit()  # Its uploads, if it has any.
            other.device.is_behind = True
        self._session.device.submit(self._commands)

    def close(self) -> None:
        commands, self._commands = self._commands, 0
        if commands and self._session.is_open:
            self._session.drain()
            self._session.device.discard(commands)
        for recording in self._recordings:
            recording.close()
