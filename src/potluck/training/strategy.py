"""What the loop leaves open: how one replica's gradients are combined with those of the others.

There are two ways. Workers (`parallel/data_parallel.py`) sum their gradients within each step. Peers
(`peers/site/peer.py`) correct their own gradient in the step, and mix weights with their neighbours after it.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any

from potluck.training.metrics import Sums
from potluck.training.records import StepRecord
from potluck.training.replicas.replica import Replica
from potluck.training.step import StepTotals, TrainingStep

# Work that yields wherever it would wait, so that a simulation can run many peers in one thread.
# It yields True when it is blocked on the network, and False only to let others have a turn.
Turns = Generator[bool, None, None]


class Stopped(Exception):
    """A strategy raises this from a wait or an evaluation that a stop cuts short."""


class Restart(Exception):
    """A strategy raises this when it has moved the run to another step, and will run the loop again."""


class Strategy(ABC):
    """The loop's calls, in the order in which it makes them. The strategy owns the replica."""

    replica: Replica
    step: TrainingStep

    def join(self) -> Turns:
        """Wait until training can begin."""
        yield from ()

    @abstractmethod
    def stopping(self) -> bool:
        """Whether to take no further step. Replicas that step together must give the same answer."""

    def stop_requested(self) -> bool:
        """Whether this replica's own caller has asked for a stop."""
        return self.stopping()

    def plan_step(self, number: int, places: range) -> None:
        """Make now the plan that `descend` would begin with."""
        self.step.plan(number, places, [len(places)])

    @abstractmethod
    def descend(self, number: int, places: range, save: bool) -> StepTotals:
        """Take step `number` on the samples at `places`. `save` says that a checkpoint is due here."""

    def mix(self) -> Turns:
        """Exchange with the others whatever follows a step."""
        yield from ()

    def finish(self) -> Turns:
        """After the last step, agree with the others on one model."""
        yield from ()

    @abstractmethod
    def held_out(self, data: Any) -> tuple[tuple[float, float], Sums]:
        """The total and the count over a data set: of the loss, and of each metric."""

    def metrics(self) -> dict[str, float]:
        """What an evaluation records beside the losses."""
        return {}

    @abstractmethod
    def report(self, record: StepRecord) -> None:
        """Show the caller a finished step."""

    def leave(self) -> None:  # noqa: B027 (optional for a subclass)
        """The run was stopped before its end, and is about to be saved."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds beside the replica and the progress."""
        return {}

    def close(self) -> None:
        try:
            self.step.close()
        finally:
            self.replica.close()
