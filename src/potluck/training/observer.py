"""The caller's side of a run: its callback, its printing, and its ways of asking for a stop."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from potluck.distributed.interrupts import Signalled
from potluck.errors import Error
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
        self.error: BaseException | None = (
            None  # The first. It stops the run, and is raised once that is saved.
        )
        self._shown = 0

    def fail(self, error: BaseException) -> None:
        if self.error is None:
            self.error = error
        elif isinstance(error, Error) and str(error) != str(self.error):  # The save may have failed too.
            self.error.add_note(str(error))

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Keep what the block raises as `error`. Only a second Ctrl-C passes, to end the run at once."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self.stop_requested():
                raise
            self.fail(error)

    def receive_signal(self, number: int) -> None:
        """End the run as if the signal, which reached a worker, had come to this process."""
        for event in self.stops:
            if isinstance(event, Signalled):
                event.receive(number)

    def stop_requested(self) -> bool:
        return self.error is not None or any(event.is_set() for event in self.stops)

    def report(self, record: StepRecord) -> bool:
        """True if every worker is to stop at this step."""
        if record.step > self._shown and self.error is None:
            self._shown = record.step
            with self.catching():
                self.console.step(record)
                if self.on_step is not None:
                    self.on_step(record)
        return self.speaks_for_all and self.stop_requested()
