"""Where to cut a chain of work into stages, and in which order micro-batches pass through them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Turn(NamedTuple):
    stage: int
    micro_batch: int
    backward: bool


def turns(stages: int, micro_batches: int) -> list[Turn]:
    """One forward, one backward: each stage alternates, and holds only `in_flight` micro-batches at a time.

    Each turn comes after those that it waits for. Of turns that could start together, the later stage's is
    first, so that one thread can feed all queues.

    >>> " ".join(f"{'FB'[turn.backward]}{turn.micro_batch}" for turn in turns(2, 3) if turn.stage == 0)
    'F0 F1 B0 F2 B1 B2'
    """

    def tick(turn: Turn) -> tuple[int, int, bool]:
        steps = 2 * (stages - 1) - turn.stage if turn.backward else turn.stage
        return (
            2 * turn.micro_batch + steps + (turn.backward and turn.stage < stages - 1),
            -turn.stage,
            turn.backward,
        )

    every = itertools.product(range(stages), range(micro_batches), (False, True))
    return sorted(itertools.starmap(Turn, every), key=tick)


def in_flight(stage: int, stages: int, micro_batches: int) -> int:
    """The most micro-batches whose activations a stage holds."""
    return min(stages - stage, micro_batches)


def pipeline_seconds(seconds: Sequence[float], micro_batches: int) -> float:
    """From each stage's time for one micro-batch. After the first, the slowest stage sets the pace."""
    return sum(seconds) + (micro_batches - 1) * max(seconds)


def partition(
    seconds: Sequence[Sequence[float]],
    tolls: Sequence[float],
    nbytes: Sequence[int],
    rooms: Sequence[int],
    micro_batches: int,
) -> list[int]:
    """Each stage's first unit: the fastest cut that fits the `rooms`, or else the one that comes closest.

    `seconds` has each unit's time on each stage, and `tolls` what a cut before it adds on both sides.

    >>> partition([[1.0] * 8, [3.0] * 8], [0.0] * 8, [10] * 8, [80, 80], 8)
    [0, 6]
    >>> partition([[1.0] * 8, [3.0] * 8], [0.0] * 8, [10] * 8, [30, 80], 8)
    [0, 3]
    """
    units, held, edges = len(nbytes), [0, *itertools.accumulate(nbytes)], [0.0, *tolls[1:], 0.0]

    def score(cut: tuple[int, list[float], list[int]]) -> tuple[int, float]:
        return cut[0], pipeline_seconds(cut[1], micro_batches)

    # For each number of units, the best cut of those so far: its worst excess, its times, its first units.
    best: dict[int, tuple[int, list[float], list[int]]] = {0: (0, [], [])}
    for stage, (own, room) in enumerate(zip(seconds, rooms, strict=True)):
        spent = [0.0, *itertools.accumulate(own)]
        best = {
            stop: min(
                (
                    (
                        max(excess, held[stop] - held[start] - room),
                        [*times, spent[stop] - spent[start] + edges[start] + edges[stop]],
                        [*starts, start],
                    )
                    for start, (excess, times, starts) in best.items()
                    if start < stop
                ),
                key=score,
            )
            for stop in range(stage + 1, units + 1)
        }
    return best[units][2]
