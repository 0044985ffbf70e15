"""Dispatches that are lowered once and called on different memory, and the order of those calls.

A routine knows its memory only as numbered slots: its inputs, its outputs, then its scratch. A call gives
each slot one of the split's regions. Time is counted in levels, whose dispatches run together.
No number here reaches a kernel, so `Varying` ones become plain integers, whose arithmetic is quicker.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from potluck.backends.allocate import allocate
from potluck.backends.interface import Backend, Lowering, Split, Temporary
from potluck.backends.vulkan.compiler.dispatch import Dispatch
from potluck.backends.vulkan.compiler.views import Storage
from potluck.devices.vulkan.adapters import Limits
from potluck.ir.ops import Value

# Routines that share a level hold their scratch at once. With more bytes than this, a barrier costs less.
_SHARING_BYTES = 8 << 20
_OWN_SLOT = 32 << 20  # A common slot is held all through a call, which costs too much for larger pieces.
_REACH = 4  # The most levels that a routine shares with earlier ones.

Levels = Sequence[Sequence[Dispatch]]


class Span(NamedTuple):
    """From one level to another, both included."""

    first: int
    last: int


@dataclass(frozen=True, eq=False)
class Routine:
    levels: Levels
    places: Mapping[Storage, tuple[int, int]]  # The slot of each storage, and its offset there.
    traffic: Mapping[Dispatch, int]  # Roughly the bytes that each dispatch reads and writes.
    scratch: Sequence[int] = ()  # The bytes of each slot after the inputs and outputs.

    @cached_property
    def used(self) -> dict[int, Span]:
        """When each slot is read or written. One that never is, is missing."""
        return self._spans(
            [[s for each in level for s in (each.writes, *each.reads)] for level in self.levels]
        )

    @cached_property
    def written(self) -> dict[int, Span]:
        return self._spans([[s for each in level for s in each.changes] for level in self.levels])

    def _spans(self, levels: Sequence[Sequence[Storage]]) -> dict[int, Span]:
        spans: dict[int, Span] = {}
        for index, storages in enumerate(levels):
            for slot, _ in map(self.places.__getitem__, storages):
                spans[slot] = Span(spans[slot].first if slot in spans else index, index)
        return spans


class Call(NamedTuple):
    routine: Routine
    start: int  # The level of the split at which the routine's first one runs.
    regions: Sequence[int]  # For each slot, an index into the split's boundary and then its temporaries.

    @property
    def end(self) -> int:
        return self.start + len(self.routine.levels)


@dataclass(frozen=True)
class Code:
    calls: Sequence[Call]
    boundary: Sequence[Value]  # The split's inputs and outputs.

    @property
    def levels(self) -> list[list[Dispatch]]:
        levels: list[list[Dispatch]] = [[] for _ in range(max((call.end for call in self.calls), default=0))]
        for call in self.calls:
            for index, level in enumerate(call.routine.levels, call.start):
                levels[index] += level
        return levels


def routine(levels: Levels, boundary: Sequence[Storage]) -> Routine:
    """Every storage has a slot of its own."""
    operands = (view.storage for level in levels for each in level for view in each.operands.values())
    storages = list(dict.fromkeys([*boundary, *filter(None, operands)]))
    places = {storage: (slot, 0) for slot, storage in enumerate(storages)}
    traffic = {each: _traffic(each) for level in levels for each in level}
    return Routine(levels, places, traffic, [int(storage.nbytes) for storage in storages[len(boundary) :]])


def _traffic(dispatch: Dispatch) -> int:
    """A slice is less than its storage, and a broadcast is read from the device's caches."""
    views = dispatch.operands.values()
    return sum(
        min(int(view.storage.nbytes), math.prod(map(int, view.shape)) * view.dtype.itemsize)
        for view in views
        if view.storage
    )


def packed(loose: Routine, limits: Limits) -> Routine:
    """With its lesser scratch in as few slots as the device allows, so that each call adds few temporaries.

    The largest pieces keep slots of their own, which they share with other tensors while they are idle.
    """
    boundary = len(loose.places) - len(loose.scratch)
    scratch = dict(zip(list(loose.places)[boundary:], loose.scratch, strict=True))
    least = max(_SHARING_BYTES, min(max(loose.scratch, default=0) // 8, _OWN_SLOT))
    small = [storage for storage, nbytes in scratch.items() if nbytes < least]
    lives = [Temporary(scratch[storage], *loose.used[loose.places[storage][0]]) for storage in small]
    spots, sizes = allocate(lives, Backend.alignment, limits.allocation_bytes)
    moved = {s: (boundary + at.block, at.offset) for s, at in zip(small, spots, strict=True)}
    for storage, nbytes in scratch.items():
        if storage not in moved:
            moved[storage] = boundary + len(sizes), 0
            sizes.append(nbytes)
    return replace(loose, places={**loose.places, **moved}, scratch=sizes)


def compose(split: Split, parts: Sequence[tuple[Routine, Sequence[Value]]]) -> Lowering:
    """Start each routine as early as its values allow. Those that the split keeps become temporaries."""
    boundary = (*split.inputs, *split.outputs)
    regions = {value: index for index, value in enumerate(boundary)}
    sizes = [value.nbytes for value in boundary]
    used: dict[int, Span] = {}  # By region, as is the last level that writes it.
    written: dict[int, int] = {}
    calls: list[Call] = []
    earliest = end = 0
    for part, values in parts:
        for value in values:
            if value not in regions:
                regions[value] = len(sizes)
                sizes.append(int(value.nbytes))
        own = [*(regions[value] for value in values), *range(len(sizes), len(sizes) + len(part.scratch))]
        sizes += part.scratch
        alone = sum(part.scratch) > _SHARING_BYTES
        start = max(
            end if alone else earliest,
            end - _REACH,
            *(written.get(own[slot], -1) + 1 - span.first for slot, span in part.used.items()),
            *(used[own[s]].last + 1 - span.first for s, span in part.written.items() if own[s] in used),
        )
        for slot, (first, last) in part.used.items():
            before = used.get(own[slot], Span(start + first, 0))
            used[own[slot]] = Span(min(before.first, start + first), max(before.last, start + last))
        written |= {own[slot]: start + span.last for slot, span in part.written.items()}
        calls.append(Call(part, start, own))
        end = max(end, calls[-1].end)
        earliest = end if alone else earliest

    code = Code(calls, boundary)
    steps = [0, *itertools.accumulate(map(len, code.levels))]  # The dispatches before each level.
    temporaries = [
        Temporary(nbytes, steps[used[i].first], steps[used[i].last + 1] - 1)
        if i in used
        else Temporary(0, 0, 0)
        for i, nbytes in enumerate(sizes[len(boundary) :], len(boundary))
    ]
    return Lowering(split, steps[-1], tuple(temporaries), code=code)
