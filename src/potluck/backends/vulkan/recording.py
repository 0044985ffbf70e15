"""A lowering bound to memory: one command buffer, submitted once for each run."""

from collections.abc import Mapping
from typing import NamedTuple

from potluck.backends.interface import Region, Replay, Value
from potluck.backends.vulkan.api import vk
from potluck.backends.vulkan.lowering import Code
from potluck.backends.vulkan.session import Session
from potluck.backends.vulkan.stages import Stage
from potluck.backends.vulkan.views import Storage
from potluck.errors import Error


class _Pull(NamedTuple):
    maker: "Recording"
    sent: Stage
    received: Stage  # The same, where both workers are on one card.
    region: Region


class Recording(Replay):
    def __init__(
        self, session: Session, code: Code, addresses: Mapping[Storage, int], most_groups: int
    ) -> None:
        self._session, self._commands, self._ticket = session, 0, 0
        self._pulls: list[_Pull] = []
        self._sends: list[Stage] = []
        self._readers: set[Session] = set()
        self._pipelines = session.pipelines.acquire({each.kernel for level in code.levels for each in level})
        fault = session.transfers.fault_address
        self._levels = [
            [
                (self._pipelines[each.kernel], each.arguments(addresses, fault), each.grid(most_groups))
                for each in level
            ]
            for level in code.levels
        ]
        try:
            self._record()
        except BaseException:
            session.pipelines.release(self._pipelines)
            raise

    def _record(self) -> None:
        device, layout = self._session.device, self._session.pipelines.layout
        call, commands = device.call, device.begin()
        device.fence(commands)
        for _, _, stage, region in self._pulls:
            device.record_copy(commands, stage.buffer, 0, region.block, region.offset, stage.region.nbytes)
        if self._pulls:
            device.fence(commands)
        for index, level in enumerate(self._levels):
            if index:
                device.barrier(commands)
            for pipeline, arguments, grid in level:
                call.vkCmdBindPipeline(commands, vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline)
                call.vkCmdPushConstants(
                    commands, layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(arguments), arguments
                )
                call.vkCmdDispatch(commands, *grid, 1)
        if self._sends:
            device.fence(commands)
        for stage in self._sends:
            device.record_copy(
                commands, stage.region.block, stage.region.offset, stage.buffer, 0, stage.region.nbytes
            )
        device.fence(commands)  # The host may read the fault word next.
        call.vkEndCommandBuffer(commands)
        if self._commands:
            device.wait(self._ticket)
            device.discard(self._commands)
        self._commands = commands

    def pull(self, value: Value, region: Region, maker: Replay, origin: Region) -> None:
        assert isinstance(maker, Recording)
        self._session.transfers.watched.add(maker._session.transfers)
        if not value.nbytes:
            return
        sent = received = maker._send(Region(origin.block, origin.offset, value.nbytes), self._session)
        if maker._session.device.queue is not self._session.device.queue:
            received = self._session.stages.acquire(
                Region(region.block, region.offset, value.nbytes), outgoing=False
            )
        self._pulls.append(_Pull(maker, sent, received, region))
        self._record()

    def _send(self, origin: Region, reader: Session) -> Stage:
        stage = self._session.stages.acquire(origin, outgoing=True)
        self._readers.add(reader)
        if stage in self._sends:
            self._session.stages.release(stage)
        else:
            self._sends.append(stage)
            self._record()
        return stage

    def __call__(self) -> None:
        device = self._session.device
        if not (self._commands and self._session.is_open):
            raise Error(f"This replay on {device.name} has been closed. Bind it again.")
        for maker, sent, received, _ in self._pulls:
            if sent is not received:  # Two cards have nothing in common to wait on, so the host relays.
                maker._session.device.wait(maker._ticket)
                device.wait(received.last_read)
                received.buffer.host[:] = sent.buffer.host
        self._ticket = device.submit(self._commands)
        for _, sent, received, _ in self._pulls:
            if sent is not received:
                received.last_read = self._ticket

    def close(self) -> None:
        session, commands, self._commands = self._session, self._commands, 0
        if commands and session.is_open:
            for each in (session, *self._readers):
                if each.is_open:
                    each.drain()
            session.device.discard(commands)
            session.pipelines.release(self._pipelines)
            for stage in (
                *self._sends,
                *(pull.received for pull in self._pulls if pull.received is not pull.sent),
            ):
                session.stages.release(stage)
