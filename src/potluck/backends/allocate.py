"""Give each tensor a place in a few blocks of memory, so that those never alive together share one."""

import bisect
import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from potluck.backends.interface import Temporary


@dataclass(frozen=True)
class Spot:
    block: int
    offset: int
    nbytes: int


def aligned(nbytes: int, alignment: int) -> int:
    return -(-nbytes // alignment) * alignment


def allocate(lives: Sequence[Temporary], alignment: int, largest_block: int) -> tuple[list[Spot], list[int]]:
    """A spot for each life, and the size of each block. In order of birth, each takes the best gap.

    >>> allocate([Temporary(8, 0, 1), Temporary(8, 1, 2), Temporary(8, 2, 3)], 1, 1024)[1]
    [16]
    """
    spots = [Spot(0, 0, 0)] * len(lives)
    sizes = [0] if lives else []
    gaps: list[tuple[int, int, int]] = []  # Block, start and stop; sorted, and no two touch.
    dying: list[tuple[int, int, int, int]] = []
    for i in sorted(range(len(lives)), key=lambda i: (lives[i].first, -lives[i].last, -lives[i].nbytes)):
        while dying and dying[0][0] < lives[i].first:
            _release(gaps, *heapq.heappop(dying)[1:])
        if nbytes := aligned(lives[i].nbytes, alignment):
            block, start = _take(gaps, sizes, nbytes, largest_block)
            spots[i] = Spot(block, start, lives[i].nbytes)
            heapq.heappush(dying, (lives[i].last, block, start, start + nbytes))
    return spots, sizes


def _take(gaps: list[tuple[int, int, int]], sizes: list[int], nbytes: int, largest: int) -> tuple[int, int]:
    fitting = [(stop - start, i) for i, (_, start, stop) in enumerate(gaps) if stop - start >= nbytes]
    if fitting:
        i = min(fitting)[1]
        block, start, stop = gaps[i]
        gaps[i : i + 1] = [(block, start + nbytes, stop)] if stop - start > nbytes else []
        return block, start
    block = len(sizes) - 1
    open_ended = gaps and gaps[-1][0] == block and gaps[-1][2] == sizes[block]
    start = gaps[-1][1] if open_ended else sizes[block]
    if start and start + nbytes > largest:
        sizes.append(nbytes)
        return block + 1, 0
    if open_ended:
        gaps.pop()
    sizes[block] = start + nbytes
    return block, start


def _release(gaps: list[tuple[int, int, int]], block: int, start: int, stop: int) -> None:
    i = bisect.bisect(gaps, (block, start, stop))
    if i < len(gaps) and gaps[i][:2] == (block, stop):
        stop = gaps.pop(i)[2]
    if i and gaps[i - 1][0] == block and gaps[i - 1][2] == start:
        i -= 1
        start = gaps.pop(i)[1]
    gaps.insert(i, (block, start, stop))
