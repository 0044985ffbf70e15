"""Give tensors their places as `allocate` does, but largest first: slower, and with fewer gaps."""

from collections.abc import Sequence

import numpy as np

from potluck.backends.allocate import Spot, aligned
from potluck.backends.interface import Temporary


def pack(lives: Sequence[Temporary], alignment: int, largest_block: int) -> tuple[list[Spot], list[int]]:
    """A spot for each life, and the size of each block. Each takes the lowest gap that holds it.

    >>> pack([Temporary(4, 0, 1), Temporary(4, 1, 3), Temporary(8, 2, 3)], 1, 1024)[1]
    [12]
    """
    sizes = [aligned(int(life.nbytes), alignment) for life in lives]
    # The blocks lie end to end in one range of addresses.
    span = max(min(largest_block, sum(sizes)) // alignment * alignment, *sizes, 1)
    order = sorted(range(len(lives)), key=lambda i: (-sizes[i], lives[i].first - lives[i].last))
    firsts, lasts = np.array([lives[i].first for i in order]), np.array([lives[i].last for i in order])
    starts, stops = np.zeros((2, len(lives)), np.int64)
    spots, blocks = [Spot(0, 0, 0)] * len(lives), [0]
    for done, i in enumerate(order):
        if not (size := sizes[i]):
            break
        met = np.flatnonzero((firsts[:done] <= lasts[done]) & (lasts[:done] >= firsts[done]))
        met = met[np.argsort(starts[met])]
        gaps = np.append(0, np.maximum.accumulate(stops[met]))
        gaps = np.where(gaps % span + size > span, (gaps // span + 1) * span, gaps)
        start = int(gaps[np.argmax(np.append(gaps[:-1] + size <= starts[met], True))])
        starts[done], stops[done] = start, start + size
        block, offset = divmod(start, span)
        blocks += [0] * (block + 1 - len(blocks))
        spots[i], blocks[block] = Spot(block, offset, lives[i].nbytes), max(blocks[block], offset + size)
    return spots, blocks
