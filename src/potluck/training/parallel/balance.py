"""How many samples each worker takes, and which workers are worth having."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median_low

from potluck.devices.eager import is_eager
from potluck.devices.shares import divide
from potluck.training.parallel.layout import WorkerLayout

_GAIN, _GAIN_SECONDS = 0.04, 1e-3  # samples move only to save this part of a step, and this long
_URGENT_SECONDS = 0.1  # a saving that is taken on the evidence of a single step
_PROBE_COST = 0.02  # the part of the run that may go to timing a worker that has no samples


def quickest_split(count: int, costs: Sequence[float]) -> list[int]:
    """The division that ends soonest, given each worker's seconds a sample.

    >>> quickest_split(8, [1.0, 3.0]), quickest_split(8, [1.0, 20.0])
    ([6, 2], [8, 0])
    """
    rate = sum(1 / cost for cost in costs)
    parts = [math.floor(count / rate / cost) for cost in costs]
    for _ in range(count - sum(parts)):
        parts[min(range(len(costs)), key=lambda rank: (parts[rank] + 1) * costs[rank])] += 1
    return parts


class Balance:
    """Divides each batch. Every worker holds one and shows it the same times, so all of them agree."""

    def __init__(self, layout: WorkerLayout, batch_size: int) -> None:
        self._batch_size = batch_size
        self._measures = layout.shares is None and len(layout.devices) > 1
        self._speeds = layout.speeds
        self.parts = divide(batch_size, self._speeds)
        self._costs: list[deque[float]] = [deque(maxlen=5) for _ in layout.devices]  # seconds a sample
        self._compiled = [not is_eager(device) for device in layout.devices]
        self._warm: set[tuple[int, int]] = set()  # the ranks and sizes that have run once
        self._idle = [0.0] * len(layout.devices)  # seconds since the worker last had a sample

    @property
    def costs(self) -> list[float]:
        """Seconds a sample. A worker not yet measured gets a guess from those that are."""
        known = {rank: median_low(costs) for rank, costs in enumerate(self._costs) if costs}
        unit = max((cost * self._speeds[rank] for rank, cost in known.items()), default=1.0)
        return [known.get(rank) or unit / speed for rank, speed in enumerate(self._speeds)]

    def divide(self, count: int) -> list[int]:
        if count != self._batch_size:
            return divide(count, self.parts if self._measures else self._speeds)
        if not self._measures or all(self.parts):
            return self.parts
        parts, costs = list(self.parts), self.costs
        for rank, part in enumerate(self.parts):
            donor = parts.index(max(parts))
            if part == 0 and parts[donor] > 1 and self._idle[rank] * _PROBE_COST >= costs[rank]:
                parts[donor], parts[rank] = parts[donor] - 1, 1
        return parts

    def observe(self, parts: Sequence[int], seconds: Sequence[float]) -> None:
        if not self._measures:
            return
        for rank, (part, taken) in enumerate(zip(parts, seconds, strict=True)):
            self._idle[rank] = 0.0 if part else self._idle[rank] + max(seconds)
            # A worker's first step is slow, so it is not counted. On a compiled replica, nor is each size's.
            size = rank, part if self._compiled[rank] else min(part, 1)
            if part and size in self._warm:
                if not self.parts[rank]:
                    self._costs[rank].clear()  # An idle worker was given a sample to time it afresh.
                self._costs[rank].append(max(taken, 1e-9) / part)
            self._warm.add(size)
        if not any(self._costs):
            return
        costs = self.costs
        better = quickest_split(self._batch_size, costs)
        now, then = (max(n * cost for n, cost in zip(p, costs, strict=True)) for p in (self.parts, better))
        settled = max(map(len, self._costs)) >= 3
        if now - then > max(_GAIN * now, _GAIN_SECONDS) and (settled or now - then > _URGENT_SECONDS):
            self.parts = better


class Audition:
    """For devices="auto": times a few steps on all workers, then a few on the fastest, and compares.

    The steps are real ones, since any division makes the same update.
    """

    TOGETHER, ALONE = 8, 4  # steps; the first half of each settles shares and allocations
    _RESTART_SECONDS = 5.0  # what it costs to start the workers again without some

    def __init__(self, balance: Balance, can_try_alone: bool) -> None:
        self._balance, self._can_try_alone = balance, can_try_alone
        self._together: list[float] = []
        self._alone: list[float] = []
        self._best = 0
        self._parts: list[int] = []

    @property
    def trying_alone(self) -> bool:
        return self._can_try_alone and len(self._together) == self.TOGETHER and not self.over

    @property
    def over(self) -> bool:
        return len(self._together) == self.TOGETHER and len(self._alone) == self.ALONE * self._can_try_alone

    def divide(self, count: int) -> list[int]:
        return [count * (rank == self._best) for rank in range(len(self._parts))]

    def observe(self, duration: float, computing: Sequence[float], updating: Sequence[float]) -> None:
        if self.trying_alone:
            # Alone, it would also update the parameters that the others own now.
            self._alone.append(computing[self._best] + updating[self._best] * len(updating))
        elif not self.over:
            self._together.append(duration)
            self._parts = self._balance.parts
            self._best = self._parts.index(max(self._parts))

    def verdict(self, devices: Sequence[str], steps_left: int) -> dict[int, str]:
        """The workers to leave out, by rank, each with the reason."""
        together = median_low(self._together[self.TOGETHER // 2 :])
        costs, best = self._balance.costs, self._best
        alone = median_low(self._alone[self.ALONE // 2 :] or [costs[best] * sum(self._parts)])
        if alone < 0.9 * together and (together - alone) * steps_left > self._RESTART_SECONDS:
            reason = f"a step takes {together * 1e3:.1f} ms, but {alone * 1e3:.1f} on {devices[best]} alone"
            return {rank: reason for rank in range(len(devices)) if rank != best}
        if together * steps_left < 10 * self._RESTART_SECONDS:
            return {}
        busiest = costs[best] * self._parts[best]
        return {
            rank: f"one sample takes it {costs[rank] * 1e3:.1f} ms, and a step the others {busiest * 1e3:.1f}"
            for rank, part in enumerate(self._parts)
            if part == 0 and costs[rank] > busiest
        }
