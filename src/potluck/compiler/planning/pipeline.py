"""Where to cut a chain of work into stages, and in which order micro-batches pass through them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

# A lead of 1 takes the least memory, but leaves no slack: any late pass or copy holds up every stage.
LEAD = 2
_FORWARD = 1 / 3  # The forward pass's part of a stage's time.


class Turn(NamedTuple):
    stage: int
    micro_batch: int
    backward: bool


def turns(stages: int, micro_batches: int, lead: int) -> list[Turn]:
    """One forward, one backward: each stage alternates, and holds only `in_flight` micro-batches at a time.

    Each turn comes after those that it waits for. Of turns that could start together, the later stage's is
    first, so that one thread can feed all queues.

    >>> " ".join(f"{'FB'[turn.backward]}{turn.micro_batch}" for turn in turns(2, 3, 1) if turn.stage == 0)
    'F0 F1 B0 F2 B1 B2'
    """

    def tick(turn: Turn) -> tuple[int, int, bool]:
        later = stages - 1 - turn.stage
        steps = turn.stage + turn.backward * (2 * lead * later + bool(later))
        return 2 * turn.micro_batch + steps, -turn.stage, turn.backward

    every = itertools.product(range(stages), range(micro_batches), (False, True))
    return sorted(itertools.starmap(Turn, every), key=tick)


def in_flight(stage: int, stages: int, micro_batches: int, lead: int) -> int:
    """The most micro-batches whose activations a stage holds: `lead` more than the next stage does."""
    return min(lead * (stages - 1 - stage) + 1, micro_batches)


def pipeline_seconds(seconds: Sequence[float], micro_batches: int, lead: int) -> float:
    """From each stage's time for one micro-batch, by the stage that ends the step latest.

    A stage waits while the first micro-batch goes through the later ones, and while the last does. Its other
    micro-batches in flight fill those gaps, with forward passes and with backward passes.
    """

    def through(stage: int) -> float:
        own, later = seconds[stage], sum(seconds[stage + 1 :])
        others = in_flight(stage, len(seconds), micro_batches, lead) - 1
        gaps = [max(0.0, later - others * part * own) for part in (_FORWARD, 1 - _FORWARD)]
        waiting = max(gaps) if others == micro_batches - 1 else sum(gaps)
        return sum(seconds[:stage]) + micro_batches * own + waiting

    return max(map(through, range(len(seconds))))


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
        return cut[0], pipeline_seconds(cut[1], micro_batches, LEAD)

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
