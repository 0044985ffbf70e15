"""Strided windows on memory. Slices, transposes and broadcasts only change these numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from potluck.ir.sizes import Varying

Shape = tuple[int, ...]


@dataclass(eq=False)
class Storage:
    """A run of memory. While it has a `producer`, nothing has been written to it yet."""

    nbytes: int
    producer: Any = None


class View(NamedTuple):
    """A tensor in a storage. With none, each element's value is its own offset, as `arange` needs."""

    storage: Storage | None
    dtype: torch.dtype
    shape: Shape
    strides: Shape  # In elements. An axis of size 1 has stride 0.
    offset: int = 0

    @staticmethod
    def dense(storage: Storage | None, dtype: torch.dtype, shape: Shape) -> "View":
        return View(storage, dtype, shape, dense_strides(shape))

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape)

    def restride(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        if 1 in shape:
            strides = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
        offset = self.offset + shift if shift else self.offset
        return View(self.storage, self.dtype, tuple(shape), tuple(strides), offset)

    def permute(self, order: Sequence[int]) -> "View":
        storage, dtype, shape, strides, offset = self
        shape, strides = tuple([shape[axis] for axis in order]), tuple([strides[axis] for axis in order])
        return View(storage, dtype, shape, strides, offset)

    def expand(self, shape: Shape) -> "View":
        storage, dtype, own, strides, offset = self
        return View(storage, dtype, shape, (0,) * (len(shape) - len(own)) + strides, offset)

    def slice(self, axis: int, start: int, size: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, strides[axis] * step
        return self.restride(shape, strides, start * self.strides[axis])

    def reshape(self, shape: Shape) -> "View | None":
        """The same elements in another shape, if strides can express it."""
        if shape == self.shape:
            return self
        old = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]
        strides: list[int] = []
        left, stride = 1, 0  # Of the run of evenly spaced elements that is being divided into new axes.
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if left == 1:
                left, stride = int(old[-1][0]), old.pop()[1]
            count = int(size)
            while left % count:
                if not old or old[-1][1] != int(stride) * left:
                    return None
                left *= int(old.pop()[0])
            strides.append(stride)
            if (left := left // count) > 1:
                stride *= size
        return View(self.storage, self.dtype, shape, tuple(strides[::-1]), self.offset)

    def run(self, axis: int) -> int:
        """How many neighbours along an axis one aligned load can take: 8, 4 or 1."""
        if self.strides[axis] != 1:
            return 1
        others = list(self.strides)
        others[axis] = self.offset
        return aligned_run(self.shape[axis], others)


def aligned_run(size: int, jumps: Sequence[int]) -> int:
    """8 or 4 if that divides a row's size and every jump to the start of a row, and otherwise 1.

    It is `Varying` where a row of another length could give another answer.
    """
    common = math.gcd(8, size, *jumps)
    run = common if common >= 4 else 1
    if type(size) is Varying and not any(jump & 3 for jump in jumps if type(jump) is not Varying):
        return Varying(run)
    return run


def count_of(shape: Sequence[int]) -> int:
    """The number of elements as a plain integer, which is several times quicker than as a `Varying`."""
    return math.prod(map(int, shape))


def dense_strides(shape: Shape) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in range(len(shape) - 1, -1, -1):
        if (size := shape[axis]) != 1:
            strides[axis] = stride
            if axis:
                stride = size if stride == 1 else stride * size
    return tuple(strides)


def coalesce(shape: Shape, strides: Sequence[Shape]) -> tuple[list[int], list[Shape]]:
    """The fewest axes, at least one, that walk every operand in the same order."""
    sizes: list[int] = []
    merged: list[Shape] = []  # For each axis, every operand's stride.
    for size, own in zip(shape, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        count = int(size)
        if sizes and merged[-1] == tuple([int(stride) * count for stride in own]):
            sizes[-1], merged[-1] = sizes[-1] * size, own
        else:
            sizes.append(size)
            merged.append(own)
    return (sizes, list(zip(*merged, strict=True))) if sizes else ([1], [(0,)] * len(strides))
