"""Make the next micro-batches while the device computes.

A batch depends only on the seed and its places, so it is the same whenever and wherever it is made. A thread
could not make it, since the model and the data both draw from the process's global generators.
"""

import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from potluck import torch_private
from potluck.distributed.interrupts import TERMINATIONS
from potluck.training.loss import choose_collate_fn
from potluck.training.randomness import preserved_randomness
from potluck.training.reading.loaders import Readers
from potluck.training.samples import SampleStream
from potluck.training.task import TrainingTask

_WORTHWHILE = 1e-3  # seconds that a batch takes to make
_DIED = "A DataLoader worker exited while it handed over a batch. Give num_workers=0 to see what ends it."


class ReadAhead(SampleStream):
    """It guesses that the steps to come are divided as this one is. A wrong guess costs only time."""

    def __init__(self, task: TrainingTask, device: str) -> None:
        settings = self._settings = task.settings
        collate_fn = choose_collate_fn(task.loss_fn, settings.collate_fn)
        super().__init__(task.data, seed=settings.seed, shuffle=settings.shuffle, collate_fn=collate_fn)
        self._task, self._overlaps = task, device != "cpu"
        self._following: dict[range, range] = {}  # for each of this step's micro-batches, the next
        self._next: range | None = None  # if it is worth making early
        self._made: tuple[range, Any, Exception | None] | None = None
        self._processes: _Processes | None = None
        self._division = self._read_division = [range(0)]  # of the last step, and the one being read

    def expect(self, batches: list[range], number: int) -> None:
        """These are this worker's micro-batches in step `number`."""
        self._following = dict(zip(batches, islice(self._coming(batches, number), 1, None), strict=False))
        if self._task.readers is None or not batches:
            return
        first = number * self._settings.batch_size
        division = [range(each.start - first, each.stop - first) for each in batches]
        # Starting processes is slow, so a new division must first last for two steps.
        if self._processes is None or self._division == division != self._read_division:
            self.close()
            coming = partial(self._coming, batches, number)
            self._processes = _Processes(self._task.stream(), self._task.readers, coming(), coming())
            self._read_division = division
        self._division = division

    def _coming(self, batches: list[range], number: int) -> Iterator[range]:
        settings = self._settings
        end = settings.epochs * len(self._data) if settings.epochs else None
        steps = settings.steps - number + 1 if settings.steps else end or 0
        for shift in range(0, steps * settings.batch_size if batches else 0, settings.batch_size):
            for each in batches:
                if end is not None and each.stop + shift > end:
                    return
                yield range(each.start + shift, each.stop + shift)

    def batch(self, places: Sequence[int], draw: int = 0) -> Any:
        if draw or not isinstance(places, range):
            return super().batch(places, draw)
        made, self._made = self._made, None
        if made is None or made[0] != places:
            began = time.perf_counter()
            batch = self._make(places)
            slow = time.perf_counter() - began > _WORTHWHILE
        elif made[2] is not None:
            raise made[2]
        else:
            batch, slow = made[1], True
        self._next = self._following.get(places) if slow and self._overlaps else None
        return batch

    def _make(self, places: range) -> Any:
        read = self._processes.take(places) if self._processes else None
        return read[0] if read else super().batch(places)

    def meanwhile(self) -> None:
        places, self._next = self._next, None
        if places is not None:
            try:
                with preserved_randomness():
                    self._made = places, self._make(places), None
            except Exception as error:  # It belongs to the step that needs the batch.
                self._made = places, None, error

    def close(self) -> None:
        if self._processes is not None:
            del self._processes.batches  # torch stops the processes when their iterator goes.
            self._processes = None


class _Processes:
    """A `DataLoader`'s workers, which make the micro-batches that are `coming`. `due` gives the same."""

    def __init__(
        self, stream: SampleStream, readers: Readers, coming: Iterator[range], due: Iterator[range]
    ) -> None:
        loader = DataLoader(
            _Batches(stream),
            batch_size=None,
            sampler=coming,
            collate_fn=_as_it_is,
            num_workers=readers.count,
            prefetch_factor=readers.prefetch_factor,
            worker_init_fn=partial(_start, readers),
            multiprocessing_context="fork",
            generator=torch.Generator(),  # Or it would draw from the global one.
        )
        self.batches, self._due = iter(loader), due
        torch_private.report_deaths_in_next(self.batches)  # Or one could break off a step, or a save.
        self._places = next(due, None)

    def take(self, places: range) -> tuple[Any] | None:
        while self._places is not None and self._places.start <= places.start:
            try:
                read, found = next(self.batches), self._places == places
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # Or the error would keep the processes alive.
                if isinstance(error, ConnectionError | EOFError | FileNotFoundError):
                    raise RuntimeError(_DIED) from error  # torch says so only if it has seen the death.
                raise
            self._places = next(self._due, None)
            if found:
                return read
        return None


class _Batches(Dataset[Any]):
    def __init__(self, stream: SampleStream) -> None:
        self._stream = stream

    def __getitem__(self, places: range) -> tuple[Any] | None:
        try:
            return (self._stream.batch(places),)
        except Exception:  # The step makes the batch again, and so gets the error itself.
            return None


def _as_it_is(batch: Any) -> Any:
    return batch


def _start(readers: Readers, number: int) -> None:
    """A signal to the whole group of processes is for the run to handle, which first saves."""
    for each in (signal.SIGINT, *TERMINATIONS):
        signal.signal(each, signal.SIG_IGN)
    if readers.init is not None:
        readers.init(number)
