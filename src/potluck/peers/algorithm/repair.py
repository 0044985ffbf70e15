"""Which peers to link with when some are down."""

from collections.abc import Sequence, Set
from dataclasses import dataclass


@dataclass(frozen=True)
class Repair:
    bridges: frozenset[int]  # Peers to link with, beyond the topology's neighbours.
    watched: frozenset[int]  # Peers whose health this decision depends on.


def plan_repair(neighbours: Sequence[Sequence[int]], me: int, down: Set[int]) -> Repair:
    """Close each gap beside `me`: the living peers around a connected group of dead ones form a ring.

    Everyone around a gap watches the same peers, so they come to the same ring without a word, and the
    survivors stay connected at a cost of at most two edges a gap each.
    """
    bridges: set[int] = set()
    watched = set(neighbours[me])
    for first in down & set(neighbours[me]):
        gap, rim = [first], {me}
        for dead in gap:
            for other in neighbours[dead]:
                if other not in down:
                    rim.add(other)
                elif other not in gap:
                    gap.append(other)
        ring = sorted(rim)
        place = ring.index(me)
        bridges |= {ring[place - 1], ring[(place + 1) % len(ring)]}
        watched |= {*gap, *rim}
    return Repair(frozenset(bridges - {me, *neighbours[me]}), frozenset(watched - {me}))
