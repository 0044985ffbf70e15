"""A benchmark's row, and timing two things in turn."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """`ours / theirs` should be at least `target`, or at most that if `lower_is_better`."""

    case: str
    ours: float
    peer: str
    theirs: float
    unit: str
    target: float | None = None
    lower_is_better: bool = False

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def goal(self) -> str:
        return (
            ""
            if self.target is None
            else f"{'at most' if self.lower_is_better else 'at least'} {self.target:g}"
        )


def in_turn(*runs: Callable[[], object], rounds: int) -> list[float]:
    """The median seconds of each, after a warm-up. Taking turns spreads the machine's moods evenly."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds + 1):
        for run, own in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]
