"""Recorded dispatches, sent to the device in submissions of about a tenth of a second.

A driver resets a device that spends too long on one submission: two seconds, on Windows. So dispatches are
recorded in pieces that even a slow device of this type finishes in time, and a first run submits each alone.
A dispatch that is too long for one piece is divided among several, by its workgroups. Once a run has been
seen to finish, its time says how many pieces may go together, and which dispatches may be whole again.
"""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from potluck.backends.vulkan.compiler.dispatch import OUTPUT, Dispatch, ceil_div
from potluck.backends.vulkan.runtime.device import VulkanDevice
from potluck.devices.vulkan.adapters import Adapter
from potluck.devices.vulkan.api import vk

SUBMISSION_SECONDS = 0.1
_DISPATCH_SECONDS = 1e-5  # To start one, and for the barrier after it.
_WAVES = 2  # The fewest workgroups for each core of a card, in a part of a dispatch.
# Operations and bytes a second, which few devices of the type fall far short of.
_SLOW_CARD, _SLOW_INTEGRATED = (5e11, 4e10), (5e10, 1e10)


class BoundDispatch(NamedTuple):
    """All that the commands for one dispatch need."""

    pipeline: int
    layout: int
    arguments: bytes
    grid: tuple[int, int]
    seconds: float  # By `cautious_seconds`.
    first_row: int = 0  # Of the whole grid, where this is a part of a dispatch.


def cautious_seconds(adapter: Adapter, dispatch: Dispatch, nbytes: int) -> float:
    flops = int(dispatch.flops)
    if not flops and (listing := dispatch.kernel.listing):  # A sum over a broadcast moves few bytes.
        flops = math.prod(map(int, dispatch.operands[OUTPUT].shape)) * len(listing.steps)
    computing, moving = _SLOW_CARD if adapter.type == "discrete" else _SLOW_INTEGRATED
    return _DISPATCH_SECONDS + flops / computing + nbytes / moving


class Submissions:
    """Each level starts when the one before it has finished."""

    def __init__(self, device: VulkanDevice, levels: Sequence[Sequence[BoundDispatch]]) -> None:
        self._device = device
        self._pieces: list[int] = []  # Command buffers.
        self._timing: tuple[int, float] | None = None  # A run's last place in the queue, and when it began.
        self._retired: list[int] = []  # Those of an earlier division, which a run may still be using.
        self._levels = levels
        self._longest = max((each.seconds for level in levels for each in level), default=0.0)
        try:
            self._record_all(SUBMISSION_SECONDS)
        except BaseException:
            self.close()
            raise

    def _record_all(self, most: float) -> None:
        """No dispatch stays longer than `most`, in cautious seconds, unless cores would be idle."""
        adapter = self._device.adapter
        limit = adapter.limits.groups
        fewest = _WAVES * adapter.limits.cores if adapter.type == "discrete" else 1
        launches = [
            (part, i == 0 and not part.first_row)
            for level in self._levels
            for i, each in enumerate(level)
            for part in ((each,) if each.seconds <= most else _in_parts(each, most, limit, fewest))
        ]
        seconds = [each.seconds for each, _ in launches]
        parts, before = list(_divide(seconds, SUBMISSION_SECONDS)), len(self._retired)
        for part in parts:
            self._retired.append(
                self._device.begin()
            )  # Until all are recorded, so that a failure loses none.
            self._record(self._retired[-1], launches[part], part is parts[0], part is parts[-1])
        self._pieces, self._retired[before:] = self._retired[before:], self._pieces
        self._most, self._seconds = most, [sum(seconds[part]) for part in parts]
        self._batches = [[piece] for piece in self._pieces]

    def _record(
        self, commands: int, launches: Sequence[tuple[BoundDispatch, bool]], is_first: bool, is_last: bool
    ) -> None:
        """A barrier also waits for what earlier command buffers and submissions have started."""
        device, call = self._device, self._device.call
        if is_first:
            device.fence(commands)
        for index, ((pipeline, layout, arguments, grid, _, first_row), opens_level) in enumerate(launches):
            if opens_level and (index or not is_first):
                device.barrier(commands)
            call.vkCmdBindPipeline(commands, vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline)
            call.vkCmdPushConstants(
                commands, layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(arguments), arguments
            )
            if first_row:
                call.vkCmdDispatchBase(commands, 0, first_row, 0, *grid, 1)
            else:
                call.vkCmdDispatch(commands, *grid, 1)
        if is_last:
            device.fence(commands)  # The host may read the fault word next.
        call.vkEndCommandBuffer(commands)

    def submit(self) -> int:
        """Queue one run, and return its ticket."""
        device = self._device
        if len(self._pieces) == 1 and self._longest <= SUBMISSION_SECONDS:
            return device.submit(self._pieces)
        if self._timing and (seen := device.queue.seen_finished(self._timing[0])):
            # The host may have looked late, or other work come first, so this never overrates the device.
            speedup, self._timing = sum(self._seconds) / (seen - self._timing[1]), None
            self._adapt(SUBMISSION_SECONDS * speedup)
        start = time.perf_counter()
        for batch in self._batches:
            ticket = device.submit(batch)
        self._timing = self._timing or (device.queue.submissions, start)
        return ticket

    def _adapt(self, most: float) -> None:
        """The same work may become slower, as attention does when its spans grow."""
        self._discard(self._retired)  # The run that was timed came after all that used them.
        now, wanted = (min(each, self._longest) for each in (self._most, max(most, SUBMISSION_SECONDS)))
        if wanted != now and (wanted == self._longest or not now / 4 < wanted < 2 * now):
            self._record_all(wanted)
        self._batches = [self._pieces[part] for part in _divide(self._seconds, most)]

    def _discard(self, buffers: list[int]) -> None:
        while buffers:
            self._device.discard(buffers.pop())

    def close(self) -> None:
        """The caller has waited for its runs."""
        self._discard(self._pieces)
        self._discard(self._retired)


def _in_parts(whole: BoundDispatch, most: float, limit: int, fewest: int = 1) -> Iterator[BoundDispatch]:
    """Rows of a narrower grid, each part taking about `most`. Shaders skip the groups beyond their last.

    A part has `fewest` groups even if they take longer: with fewer it would end little sooner.

    >>> [(p.first_row, p.grid) for p in _in_parts(BoundDispatch(0, 0, b"", (10, 1), 3.0), 1.0, 65535)]
    [(0, (3, 1)), (1, (3, 1)), (2, (3, 1)), (3, (3, 1))]
    """
    groups = math.prod(whole.grid)
    share = max(int(groups * most / whole.seconds), min(fewest, groups))
    width = max(share // ceil_div(share, limit), ceil_div(groups, limit))
    rows, step = ceil_div(groups, width), max(share // width, 1)
    for first in range(0, rows, step):
        height = min(step, rows - first)
        yield whole._replace(grid=(width, height), seconds=whole.seconds * height / rows, first_row=first)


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
