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
    """With no storage, an element's value is its own offset: that is how a kernel knows its position."""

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
        strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
        return View(self.storage, self.dtype, tuple(shape), strides, self.offset + shift)

    def permute(self, order: Sequence[int]) -> "View":
        return self.restride([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def expand(self, shape: Shape) -> "View":
        return self.restride(shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def slice(self, axis: int, start: int, size: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, strides[axis] * step
        return self.restride(shape, strides, start * self.strides[axis])

    def reshape(self, shape: Shape) -> "View | None":
        """The same elements in another shape, if strides can express it."""
        if shape == self.shape:
            return self
        sizes, (steps,) = coalesce(self.shape, [self.strides])
        strides, run, left, stride = [], len(sizes), 1, 0
        for size in reversed(shape):
            if left == 1 and size > 1:
                run -= 1
                left, stride = sizes[run], steps[run]
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.restride(shape, strides[::-1])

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


def dense_strides(shape: Shape) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(0 if size == 1 else stride)
        stride *= size
    return tuple(strides[::-1])


def coalesce(shape: Shape, strides: Sequence[Shape]) -> tuple[list[int], list[list[int]]]:
    """The fewest axes, at least one, that walk every operand in the same order."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if sizes and all(kept[-1] == own[axis] * size for kept, own in zip(merged, strides, strict=True)):
            sizes[-1] *= size
            for kept, own in zip(merged, strides, strict=True):
                kept[-1] = own[axis]
        else:
            sizes.append(size)
            for kept, own in zip(merged, strides, strict=True):
                kept.append(own[axis])
    return (sizes, merged) if sizes else ([1], [[0] for _ in strides])
