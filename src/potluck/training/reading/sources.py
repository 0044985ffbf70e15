"""Data whose order is its own: a stream, or a data set behind a sampler. Each gives the sample at a place."""

import copy
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any

from potluck.errors import Error
from potluck.training.randomness import preserved_randomness, reseed

UNKNOWN_LENGTH = sys.maxsize  # No run reaches the end of such an epoch.
_HEAD = 64  # A stream's first samples are kept, since checks and plans come back to them.


class Source(ABC):
    kind: str  # A checkpoint resumes only on the same kind.

    @abstractmethod
    def __len__(self) -> int:
        """The samples in an epoch."""

    @abstractmethod
    def at(self, place: int) -> Any:
        """It depends only on the seed and the place. This reseeds the global generators."""

    @abstractmethod
    def examples(self) -> Any:
        """Some or all of the samples, with `len()` and `[i]`."""


def examples(data: Any) -> Any:
    return data.examples() if isinstance(data, Source) else data


class Sampled(Source):
    """The sampler runs once for each epoch, under a seed of that epoch's."""

    def __init__(self, dataset: Any, sampler: Any, seed: int) -> None:
        self.kind, self._dataset, self._seed = type(sampler).__name__, dataset, seed
        self._sampler, self._length = sampler, len(sampler)
        if getattr(sampler, "generator", None) is not None:  # Its state would be in no checkpoint.
            self._sampler = copy.copy(sampler)
            self._sampler.generator = None
        self._orders: dict[int, list[Any]] = {}  # of the latest two epochs

    def __len__(self) -> int:
        return self._length

    def at(self, place: int) -> Any:
        epoch, index = divmod(place, self._length)
        if epoch not in self._orders:
            _begin_epoch(self._sampler, self._seed, epoch)
            if len(order := list(self._sampler)) != self._length:
                raise Error(f"The sampler has a length of {self._length}, but gave {len(order)} indices.")
            self._orders = dict([*self._orders.items()][-1:]) | {epoch: order}
        reseed(self._seed, "sample", place)
        return self._dataset[self._orders[epoch][index]]

    def examples(self) -> Any:
        return self._dataset


class Streamed(Source):
    """An iterable, begun again whenever it ends. Going back past the kept samples reads it anew."""

    kind = "a stream"

    def __init__(self, iterable: Any, seed: int, batch_size: int) -> None:
        self._iterable, self._seed, self._batch_size = iterable, seed, batch_size
        self._length = len(iterable) if isinstance(iterable, Sized) else UNKNOWN_LENGTH
        self._head: list[Any] = []
        self._rewind()

    def __reduce__(self) -> Any:
        return Streamed, (self._iterable, self._seed, self._batch_size)

    def __len__(self) -> int:
        return self._length

    def _rewind(self) -> None:
        self._samples, self._read = self._passes(), 0
        # A step may be repeated after the next one's samples were read.
        self._latest: deque[Any] = deque(maxlen=2 * self._batch_size)

    def _passes(self) -> Iterator[Any]:
        for epoch in range(UNKNOWN_LENGTH):
            before = self._read
            _begin_epoch(self._iterable, self._seed, epoch)
            yield from self._iterable
            if self._read == before:
                raise Error(
                    f"The stream ended after {before} samples, and gave none when it was begun again. Have "
                    "its __iter__ start over at each call, or ask for fewer steps."
                    if epoch
                    else "The stream is empty. Give it at least one sample."
                )

    def at(self, place: int) -> Any:
        if place < len(self._head):
            return self._head[place]
        if place < self._read - len(self._latest):
            self._rewind()
        while self._read <= place:
            reseed(self._seed, "sample", self._read)
            try:
                self._latest.append(next(self._samples))
            except BaseException:
                self._rewind()  # A generator that has raised is over.
                raise
            if self._read == len(self._head) < _HEAD:
                self._head.append(self._latest[-1])
            self._read += 1
        return self._latest[place - self._read]

    def examples(self) -> list[Any]:
        try:
            with preserved_randomness():
                self.at(_HEAD - 1)
        except Exception:  # The step that needs a later sample reports what is wrong with it.
            if not self._head:
                raise
        return list(self._head)


def _begin_epoch(source: Any, seed: int, epoch: int) -> None:
    if hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
    reseed(seed, "epoch", epoch)
