"""Several examples in one row, so that little of a batch is padding.

Rows are made once, from the examples' lengths alone, and from then on a row is a sample like any other. So
devices, shares and micro-batches decide only who computes a row, and never which examples or dropout it has.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from potluck.data.lengths import rounded_length
from potluck.data.samples import StoreSubset, collate
from potluck.data.store import TokenStore

_FULL = 0.95  # The part of rows that examples must fill, for wider rows to be not worth their memory.
_TRIED = 2_000  # examples on which a width is tried, at most

Row = tuple[np.ndarray, np.ndarray, np.ndarray]  # inputs, targets, and each token's position in its example


@dataclass(frozen=True, eq=False)
class PackedRows:
    """A data set of rows. Row i has the examples `order[bounds[i] : bounds[i + 1]]`."""

    examples: StoreSubset
    order: np.ndarray
    bounds: np.ndarray

    @property
    def store(self) -> TokenStore:
        return self.examples.store

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> Row:
        if not 0 <= index < len(self):
            raise IndexError(f"There is no row {index} among {len(self)}.")
        chosen = self.order[self.bounds[index] : self.bounds[index + 1]].tolist()
        inputs, targets = zip(*(self.examples[each] for each in chosen), strict=True)
        positions = [np.arange(len(each)) for each in inputs]
        return np.concatenate(inputs), np.concatenate(targets), np.concatenate(positions)

    def lengths(self) -> np.ndarray:
        """Each row's number of tokens."""
        return np.add.reduceat(self.examples.lengths()[self.order], self.bounds[:-1])

    def rows_for(self, examples: int) -> int:
        """How many rows hold about that many examples."""
        return max(1, round(examples * len(self) / len(self.order)))


def pack(examples: StoreSubset, width: int) -> PackedRows:
    """Each example in one row of at most `width` tokens. One that is longer has a row to itself."""
    order, bounds = [], [0]
    for row in _rows(examples.lengths(), width):
        order += row
        bounds.append(len(order))
    return PackedRows(examples, np.array(order, np.int64), np.array(bounds, np.int64))


def choose_width(lengths: np.ndarray, batch_size: int, limit: int) -> int:
    """The narrowest rows that examples of these lengths fill, or else the ones that they fill best.

    Narrow rows need the least memory, and divide best among devices. No row is wider than `limit`, or than
    a batch of average examples, which would leave an epoch fewer steps than it has unpacked.

    >>> choose_width(np.arange(40, 401), 8, 2048), choose_width(np.arange(130, 251), 8, 2048)
    (400, 384)
    """
    widest = min(limit, rounded_length(int(batch_size * lengths.mean())))
    tried = np.sort(lengths)[:: -(-len(lengths) // _TRIED)]
    longest, usual = int(lengths.max()), int(np.quantile(lengths, 0.95))
    width, filled = min(longest if longest < 1.5 * usual else rounded_length(usual), widest), {}
    while True:
        rows = sum(1 for _ in _rows(tried, width)) / len(tried)  # for each example
        # A longer example widens every row of its step.
        widened = np.maximum(lengths - width, 0).mean() * max(1, round(batch_size * rows))
        filled[width] = tried.mean() / (rows * width + widened)
        if filled[width] >= _FULL or width == widest:
            return max(filled, key=filled.__getitem__)
        width = rounded_length(width + 1, widest)


def _rows(lengths: np.ndarray, width: int) -> Iterator[list[int]]:
    """First-fit decreasing: a row takes the longest example left, then the longest that fits, and so on."""
    waiting: dict[int, deque[int]] = defaultdict(deque)
    for index, length in enumerate(lengths.tolist()):
        waiting[length].append(index)
    left = sorted(waiting)
    while left:
        row, room, fitting = [], width, len(left)
        while fitting:
            length = left[fitting - 1]
            row.append(waiting[length].popleft())
            if not waiting[length]:
                del left[fitting - 1]
            room -= length
            fitting = bisect_right(left, room)
        yield row


def collate_rows(rows: Sequence[Row], *, width: int, limit: int) -> dict[str, Tensor]:
    """A batch that is `width` wide, or for a longer example one of a few widths up to `limit`.

    The padding counts as one more example, on which nothing is trained.
    """
    longest = max(len(inputs) for inputs, _, _ in rows)
    width = width if longest <= width else rounded_length(longest, limit)
    positions = np.stack([np.concatenate([row[2], np.arange(width - len(row[2]))]) for row in rows])
    return collate([row[:2] for row in rows], width=width) | {"positions": torch.from_numpy(positions)}
