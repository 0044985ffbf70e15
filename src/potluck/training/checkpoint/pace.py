"""When to save, in a run without `checkpoint_every`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_LEAST_SECONDS = 60.0
_MOST_COST = 0.05  # of the run's time


class SavePace:
    """A checkpoint a minute, or fewer where each takes long to write."""

    def __init__(self) -> None:
        self._after = time.perf_counter() + _LEAST_SECONDS

    @property
    def due(self) -> bool:
        return time.perf_counter() > self._after

    @contextmanager
    def saving(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        now = time.perf_counter()
        self._after = now + max(_LEAST_SECONDS, (now - began) / _MOST_COST)
