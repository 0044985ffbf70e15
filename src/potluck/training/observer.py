"""The caller's side of a run: its callback, its printing, and its ways of asking for a stop."""

import threading
from collections.abc import Callable

from potluck.training.console import Console
from potluck.training.records import StepRecord


class Observer:
    """Shows the caller each step once, though steps are repeated after a worker is lost."""

    def __init__(
        self, on_step: Callable[[StepRecord], object] | None, stop: threading.Event | None, console: Console
    ) -> None:
        if on_step is not None and not callable(on_step):
            raise TypeError(f"on_step must be a function of a step's record, not {on_step!r}.")
        if stop is not None and not hasattr(stop, "is_set"):
            raise TypeError(f"stop must be a threading.Event, not {stop!r}.")
        self.console, self.on_step = console, on_step
        self.stops = [] if stop is None else [stop]
        self.speaks_for_all = True  # If not, a stop reaches the other workers only in the next step.
        self._shown = 0

    def stop_requested(self) -> bool:
        return any(event.is_set() for event in self.stops)

    def report(self, record: StepRecord) -> bool:
        """True if every worker is to stop at this step."""
        if record.step > self._shown:
            self._shown = record.step
            self.console.step(record)
            if self.on_step is not None:
                self.on_step(record)
        return self.speaks_for_all and self.stop_requested()
