"""Choose the activations to drop after the forward pass: first those that cost the least for each byte.

The forward pass is cut into segments where little crosses, as between layers. What crosses is always kept, so
the backward pass makes one segment again at a time. Like layers get like choices, and so can still be folded.
"""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from potluck.compiler.planning.cost import flops
from potluck.ir.graph import is_random
from potluck.ir.library import REFERENCES
from potluck.ir.ops import IN_PLACE, Op, Value

LEVELS = 32  # At the last of these, only what crosses the cuts is kept.
FEWEST_CUTS = LEVELS + 1  # A last resort: segments are joined, if that lowers the peak at all.
_FLOPS_A_BYTE = 100  # What a GPU computes in the time that it takes to move one.
_SMALL = 64  # A value with less than this part of a layer's input is not worth dropping.
_LONGER = 2**0.5  # From one length of segment that is tried to the next.
_WORTH_LONGER = 0.8  # Longer segments repeat more, so they must bring the peak down to this part.
_DISCOUNT = 0.02  # On a value's bytes at a cut, for each doubling of what it costs to make.

# The activations to keep in order to have each value, if only cheap operations are repeated. A value that is
# not cheap needs itself. Weights, inputs and what all layers share are not listed: they stay in any case.
Needs = Mapping[Value, frozenset[Value]]


class Activations:
    """`typical` gives a number for a size."""

    def __init__(self, typical: Callable[[Any], Any]) -> None:
        self._typical = typical
        self._numel = functools.cache(lambda shape: math.prod(map(typical, shape)))

    def nbytes(self, value: Value) -> int:
        return self._numel(value.shape) * value.dtype.itemsize

    def can_drop(self, op: Op, needs: Needs) -> bool:
        """An operation from elsewhere may have effects, such as a message to another worker."""
        known = getattr(op.target, "namespace", None) == "aten" or op.target in REFERENCES
        return known and _is_costly(op, needs) and not (is_random(op) or op.target in IN_PLACE)

    def to_drop(self, forward: Sequence[Op], backward: Sequence[Op], needs: Needs, level: int) -> set[Op]:
        """The operations to repeat, in order to free `level` parts in `LEVELS` of all that can be freed."""
        kept = _needed_by(backward, needs)
        costly = [op for op in forward if _is_costly(op, needs)]
        held = [sum(self.nbytes(value) for value in op.outputs if value in kept) for op in costly]
        crossing = _crossing(costly, needs)
        prices = self._prices(costly, kept, needs)
        before, costs = (
            [0, *itertools.accumulate(held)],
            [sum(map(prices.__getitem__, values)) for values in crossing],
        )
        cuts = _best_cuts(before, costs)
        if level == FEWEST_CUTS:
            thinned = (cuts[step - 1 :: step] for step in range(1, len(cuts) + 1))
            cuts = min(thinned, key=lambda some: _peak(before, costs, some), default=[])
        anchors = {value for cut in cuts for value in crossing[cut]}
        small = max(map(self.nbytes, anchors), default=0) / _SMALL
        makers = {
            value: op
            for op in costly
            if anchors.isdisjoint(op.outputs) and sum(map(self.nbytes, op.outputs)) > small
            if self.can_drop(op, needs)
            for value in op.outputs
        }
        choices = []
        for i, op in enumerate(costly[: max(cuts, default=0)]):  # The backward pass begins with the rest.
            if held[i] and op.outputs[0] in makers:
                ops = _with_sources(op, makers, kept, needs)
                choices.append((sum(map(self._work, ops)) / held[i], i, ops))
        wanted = level * sum(held[i] for _, i, _ in choices) / LEVELS
        dropped: set[Op] = set()
        for _, i, ops in sorted(choices, key=lambda choice: choice[:2]):
            if wanted > 0:
                dropped |= ops
                wanted -= held[i]
        return dropped

    def _prices(self, ops: Sequence[Op], kept: Collection[Value], needs: Needs) -> dict[Value, int]:
        """Of a value at a cut. Among equals, one after a long product spares that product."""
        depths: dict[Value, int] = {}  # The terms in each element's sum.
        for op in ops:
            own = self._typical(flops(op)) // max(self._numel(op.outputs[0].shape), 1)
            sources = (depths[value] for value in _needed_by([op], needs) if value not in kept)
            depths |= dict.fromkeys(op.outputs, max([own, *sources]))
        return {
            value: int(self.nbytes(value) * (1 - _DISCOUNT * math.log2(1 + depth)))
            for value, depth in depths.items()
        }

    def _work(self, op: Op) -> int:
        moved = sum(map(self.nbytes, (*op.inputs, *op.outputs)))
        return max(self._typical(flops(op)), _FLOPS_A_BYTE * moved)


def _is_costly(op: Op, needs: Needs) -> bool:
    return op.outputs[0] in needs.get(op.outputs[0], ())


def _needed_by(ops: Sequence[Op], needs: Needs) -> set[Value]:
    return {source for op in ops for value in op.inputs for source in needs.get(value, ())}


def _with_sources(op: Op, makers: Mapping[Value, Op], kept: Collection[Value], needs: Needs) -> set[Op]:
    """The operation, and those between it and the values that the backward pass has anyway."""
    found, left = {op}, [op]
    while left:
        for value in _needed_by([left.pop()], needs):
            if value in makers and value not in kept and makers[value] not in found:
                found.add(makers[value])
                left.append(makers[value])
    return found


def _crossing(ops: Sequence[Op], needs: Needs) -> list[frozenset[Value]]:
    """Before each operation, what it and the later ones need of the earlier ones."""
    crossing = [frozenset[Value]()]
    for op in reversed(ops):
        crossing.append(crossing[-1].difference(op.outputs) | _needed_by([op], needs))
    return crossing[:0:-1]


def _peak(before: Sequence[int], costs: Sequence[int], cuts: Sequence[int]) -> int:
    """All that crosses the cuts, and the largest segment. `before` is what is held ahead of each place."""
    segments = (before[stop] - before[start] for start, stop in itertools.pairwise([0, *cuts, -1]))
    return sum(costs[cut] for cut in cuts) + max(segments)


def _best_cuts(before: Sequence[int], costs: Sequence[int]) -> list[int]:
    best: list[int] = []
    least, most = math.inf, float(max((b - a for a, b in itertools.pairwise(before)), default=0))
    while 0 < most < min(least, before[-1] * _LONGER):
        cuts = cheapest_cuts(before, costs, most)
        if (peak := _peak(before, costs, cuts)) < _WORTH_LONGER * least:
            best, least = cuts, peak
        most *= _LONGER
    return best


def cheapest_cuts(before: Sequence[int], costs: Sequence[int], most: float) -> list[int]:
    """Of those whose segments hold `most` at most."""
    totals, previous, window = [0], [0], deque([0])  # The window's totals rise.
    for place, cost in enumerate([*costs[1:], 0], 1):
        while before[place] - before[window[0]] > most:
            window.popleft()
        totals.append(totals[window[0]] + cost)
        previous.append(window[0])
        while window and totals[window[-1]] >= totals[place]:
            window.pop()
        window.append(place)
    cuts = [previous[-1]]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return cuts[-2::-1]
