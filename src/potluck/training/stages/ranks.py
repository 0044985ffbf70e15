"""What keeps the processes of one replica in step, when each has one of its stages.

All of them run the same code on the same samples, and meet before anything crosses. At a meeting each says
whether it has failed, so that all raise together and none is left waiting. With all stages in one process,
nothing here does any work.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor

from potluck.devices.eager import typed_memory_errors
from potluck.distributed.process_group import LinkError, ProcessGroup
from potluck.errors import CaptureError, Error, OutOfMemory
from potluck.training.planning.plan import OverLimit

T = TypeVar("T")

# The errors that callers tell apart, the mildest first. All ranks raise the gravest that any had.
_KINDS: dict[type[Exception], type[Error]] = {
    OverLimit: OverLimit,
    MemoryError: OutOfMemory,
    CaptureError: CaptureError,
    Exception: Error,
}


class StageRanks:
    """A stage's number is its rank in `group`. In the whole job, those ranks begin at `first`."""

    def __init__(self, group: ProcessGroup | None = None, first: int = 0) -> None:
        self.group, self._first = group or ProcessGroup(), first
        self.spread = self.group.size > 1
        self._left: Exception | None = None  # Why another rank has left the section that this one is in.

    def own(self, stages: int) -> range:
        return range(self.group.rank, self.group.rank + 1) if self.spread else range(stages)

    def agreed(self, value: T) -> T:
        """The first rank's, for a choice that depends on the clock."""
        self._meet("agreed")
        return self.group.share(value, 0)

    def each(self, work: Callable[[], list[T]], topic: str = "") -> list[T]:
        """What `work` gives on every rank, joined in their order. It must be plain values."""
        with self.together(topic):
            own = work()
        return [value for rank in range(self.group.size) for value in self.group.share(own, rank)]

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Overwrite the other ranks' tensors, which are on the host."""
        dense = tensor.detach().contiguous()
        self.group.wait([self.group.broadcast(dense.view(-1), source)])
        if not tensor.is_contiguous():
            tensor.data.copy_(dense)

    @contextmanager
    def together(self, topic: str = "") -> Iterator[None]:
        """A block with no meeting in it. If it raises on one rank, or the topics differ, all raise."""
        with self._meeting_after(topic, leaving=False):
            yield

    @contextmanager
    def section(self) -> Iterator[None]:
        """A block with meetings in it. Once a rank has left it, the others' meetings in it raise."""
        try:
            with self._meeting_after("", leaving=True):
                yield
        finally:
            self._left = None

    @contextmanager
    def _meeting_after(self, topic: str, leaving: bool) -> Iterator[None]:
        if not self.spread:
            yield
            return
        if self._left:
            raise self._left
        try:
            with typed_memory_errors():
                yield
        except Exception as error:
            if not (self._left or isinstance(error, LinkError)):
                self._meet(topic, error, leaving)
            raise
        if not self._left:
            self._meet(topic, None, leaving)

    def _meet(self, topic: str, error: Exception | None = None, leaving: bool = False) -> None:
        if self._left:
            raise self._left
        own = next((i for i, kind in enumerate(_KINDS) if isinstance(error, kind)), -1)
        rows = self.group.gather([own, leaving, zlib.crc32(topic.encode())])
        kinds, leavers, topics = zip(*rows, strict=True)
        if (gravest := int(max(kinds))) >= 0:
            stage = kinds.index(gravest)
            text = self.group.share(str(error) if isinstance(error, Error) else repr(error), stage)
            theirs = list(_KINDS.values())[gravest](f"{self._name(stage)} failed: {text}")
            problem = error if error and own == gravest else theirs
        elif any(leavers) and not leaving:
            problem = Error(f"{self._name(leavers.index(1))} failed, so training ended. It says why.")
        elif len(set(topics)) > 1 and not leaving:
            problem = Error(
                f"{self._name(next(i for i, each in enumerate(topics) if each != topics[0]))} has another "
                "batch or another graph than the first stage. Give every process the same data, and the same "
                "versions of potluck, torch and the model's code."
            )
        else:
            return
        if any(leavers) and not leaving:
            self._left = problem
        if problem is not error:
            raise problem

    def _name(self, stage: int) -> str:
        return f"Rank {self._first + stage}, which has stage {stage + 1},"
