"""Recorded dispatches, sent to the device in submissions of about a tenth of a second.

A driver resets a device that spends too long on one submission: two seconds, on Windows. So dispatches are
recorded in pieces that even a slow device of this type finishes in time, and a first run submits each alone.
Once a run has been seen to finish, its time says how many pieces may go together. No dispatch is divided.
"""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from potluck.backends.vulkan.runtime.device import VulkanDevice
from potluck.devices.vulkan.adapters import Adapter
from potluck.devices.vulkan.api import vk

SUBMISSION_SECONDS = 0.1
_DISPATCH_SECONDS = 1e-5  # To start one, and for the barrier after it.
# Operations and bytes a second, which few devices of the type fall far short of.
_SLOW_CARD, _SLOW_INTEGRATED = (5e11, 4e10), (5e10, 1e10)


class BoundDispatch(NamedTuple):
    """All that the commands for one dispatch need."""

    pipeline: int
    layout: int
    arguments: bytes
    grid: tuple[int, int]
    seconds: float  # By `cautious_seconds`.


def cautious_seconds(adapter: Adapter, flops: int, nbytes: int) -> float:
    computing, moving = _SLOW_CARD if adapter.type == "discrete" else _SLOW_INTEGRATED
    return _DISPATCH_SECONDS + flops / computing + nbytes / moving


class Submissions:
    """Each level starts when the one before it has finished."""

    def __init__(self, device: VulkanDevice, levels: Sequence[Sequence[BoundDispatch]]) -> None:
        self._device = device
        self._pieces: list[int] = []  # Command buffers.
        self._timing: tuple[int, float] | None = None  # A run's last place in the queue, and when it began.
        launches = [(each, i == 0) for level in levels for i, each in enumerate(level)]
        seconds = [each.seconds for each, _ in launches]
        parts = list(_divide(seconds, SUBMISSION_SECONDS))
        self._seconds = [sum(seconds[part]) for part in parts]
        try:
            for part in parts:
                self._record(launches[part], is_first=part is parts[0], is_last=part is parts[-1])
        except BaseException:
            self.close()
            raise
        self._batches = [[piece] for piece in self._pieces]

    def _record(self, launches: Sequence[tuple[BoundDispatch, bool]], is_first: bool, is_last: bool) -> None:
        """A barrier also waits for what earlier command buffers and submissions have started."""
        device, call = self._device, self._device.call
        self._pieces.append(commands := device.begin())
        if is_first:
            device.fence(commands)
        for index, ((pipeline, layout, arguments, grid, _), opens_level) in enumerate(launches):
            if opens_level and (index or not is_first):
                device.barrier(commands)
            call.vkCmdBindPipeline(commands, vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline)
            call.vkCmdPushConstants(
                commands, layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(arguments), arguments
            )
            call.vkCmdDispatch(commands, *grid, 1)
        if is_last:
            device.fence(commands)  # The host may read the fault word next.
        call.vkEndCommandBuffer(commands)

    def submit(self) -> int:
        """Queue one run, and return its ticket."""
        device = self._device
        if len(self._pieces) == 1:
            return device.submit(self._pieces)
        finished, seen = device.queue.last_wait
        if self._timing and self._timing[0] <= finished:
            # The host may have looked late, or other work come first, so this never overrates the device.
            speedup, self._timing = sum(self._seconds) / (seen - self._timing[1]), None
            parts = _divide(self._seconds, SUBMISSION_SECONDS * speedup)
            self._batches = [self._pieces[part] for part in parts]
        start = time.perf_counter()
        for batch in self._batches:
            ticket = device.submit(batch)
        self._timing = self._timing or (device.queue.submissions, start)
        return ticket

    def close(self) -> None:
        """The caller has waited for its runs."""
        while self._pieces:
            self._device.discard(self._pieces.pop())


def _divide(seconds: Sequence[float], most: float) -> Iterator[slice]:
    """Consecutive parts, at least one, that take no more than `most` unless they have a single item.

    >>> [(part.start, part.stop) for part in _divide([1, 1, 1, 5, 2], 2)]
    [(0, 2), (2, 3), (3, 4), (4, 5)]
    """
    start, total = 0, 0.0
    for index, each in enumerate(seconds):
        if index > start and total + each > most:
            yield slice(start, index)
            start, total = index, 0.0
        total += each
    yield slice(start, len(seconds))
