"""Choose a micro-batch and a level of recomputation: the fastest pair that keeps within a memory limit.

Each level that is tried costs a compilation. But bytes and time are both close to linear in the level, and
activations in the samples, so a few trials show where to look.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

_FEW = 4  # Micro-batches.
_FIXED = 0.2  # About the part of a micro-batch's time that does not depend on its samples.


class Cost(NamedTuple):
    """Of one micro-batch. A peak of infinity means that the device cannot run it in any memory."""

    peak: float
    activations: float  # The part of the peak that grows with the samples.
    seconds: float


class Choice(NamedTuple):
    samples: int
    level: int


def least_level(cost: Callable[[int], Cost], levels: Sequence[int], limit: float) -> int | None:
    """The lowest of the rising `levels` that fits, if any does.

    >>> least_level(lambda level: Cost(100 - 5 * level, 0, 0), range(17), 62)
    8
    """
    low, high = levels[0], levels[-1]
    if cost(low).peak <= limit:
        return low
    if cost(high).peak > limit:
        return None
    while True:
        needed = low + (high - low) * _part_needed(cost(low), cost(high), limit)
        guess = next((level for level in levels if level >= needed and level > low), high)
        if guess >= high:
            return high
        low, high = (low, guess) if cost(guess).peak <= limit else (guess, high)


def choose(
    cost: Callable[[int, int], Cost], samples: int, sizes: Sequence[int], levels: Sequence[int], limit: float
) -> Choice | None:
    """For a batch of `samples`, among falling `sizes` of micro-batch. `cost` takes a size and a level.

    >>> choose(lambda size, _: Cost(size, size, 1 + size), 11, list(halvings(11)), [0], limit=4).samples
    4
    """
    best: tuple[float, int] | None = None
    ends: list[Cost] = []
    for size in sizes:
        count = _count(samples, size)
        # A lone sample needs a trace of its own, which is spared if two samples show that it cannot win.
        if size == 1 and best and count * _seconds([_halved(end) for end in ends], limit) > 0.97 * best[0]:
            break
        ends = [cost(size, levels[0])]
        if ends[0].peak > limit:
            ends.append(cost(size, levels[-1]))
        if (seconds := count * _seconds(ends, limit)) < (best[0] if best else math.inf):
            best = seconds, size
        if ends[0].peak <= limit:  # Smaller ones would only add launches.
            break
    if best is None:
        return None
    size = best[1]
    # Halving may have passed over the size that saves one micro-batch, which is much among a few.
    if 2 <= (fewer := math.ceil(samples / size) - 1) <= _FEW:
        larger = math.ceil(samples / fewer)
        if larger < sizes[0] and (high := cost(larger, levels[-1])).peak <= limit:
            seconds = _count(samples, larger) * _seconds([cost(larger, levels[0]), high], limit)
            size = larger if seconds < best[0] else size
    level = least_level(lambda level: cost(size, level), levels, limit)
    assert level is not None
    return Choice(size, level)


def halvings(samples: int) -> Iterator[int]:
    """
    >>> list(halvings(10))
    [10, 5, 3, 2, 1]
    """
    yield samples
    while samples > 1:
        yield (samples := (samples + 1) // 2)


def _count(samples: int, size: int) -> float:
    """A step's time in whole micro-batches. A smaller last one costs less, though not in proportion."""
    whole, rest = divmod(samples, size)
    return whole + (_FIXED + (1 - _FIXED) * rest / size if rest else 0)


def _seconds(ends: Sequence[Cost], limit: float) -> float:
    """At the level that just fits, between the lowest and the highest."""
    low, high = ends[0], ends[-1]
    if low.peak <= limit:
        return low.seconds
    if high.peak > limit:
        return math.inf
    return low.seconds + (high.seconds - low.seconds) * _part_needed(low, high, limit)


def _part_needed(low: Cost, high: Cost, limit: float) -> float:
    return 1.0 if low.peak == math.inf else (low.peak - limit) / (low.peak - high.peak)


def _halved(cost: Cost) -> Cost:
    return Cost(cost.peak - cost.activations / 2, cost.activations / 2, cost.seconds / 2)
