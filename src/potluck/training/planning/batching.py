"""Cut a worker's part of each batch into micro-batches that fit in its memory."""

import math
import warnings

from potluck.errors import Error, OutOfMemory
from potluck.training.draws.sites import MicroBatch
from potluck.training.planning.plan import OverLimit, TrainingPlan
from potluck.training.planning.samples import (
    NORMS,
    Agreed,
    Demand,
    elements,
    knows_lengths,
    longest_demand,
    longest_first,
)
from potluck.training.replicas.replica import Replica
from potluck.training.samples import pieces
from potluck.training.task import TrainingTask

_MIXED = "Dividing a batch changes its loss, so it is not divided."


class EagerOutOfMemory(OutOfMemory):
    """Smaller micro-batches cannot help, but a compiled step, which computes activations again, might."""


class Batching:
    """A compiled replica plans: for the longest samples at the start, or else for a batch that does not fit.

    Any other halves its micro-batches whenever it runs out.
    """

    def __init__(
        self, task: TrainingTask, replica: Replica, device: str, has_norms: bool, agreed: Agreed
    ) -> None:
        self._agreed = agreed
        self._task, self._replica, self._device, self._stream = task, replica, device, task.stream()
        self._asked = task.settings.micro_batch_size
        self._indivisible = NORMS if has_norms else ""
        self._too_large: range | None = None  # The micro-batch that the next plan is for.
        self._planned_for: range | None = None
        self._ran_out: tuple[int, BaseException] | None = None  # With the samples, until that has been said.
        self._samples = 0  # The most in a step so far.
        self.reset()

    def reset(self) -> None:
        """For a worker whose share has shrunk."""
        self._halved: int | None = None
        self._planned: int | None = None  # Samples of the planned length.
        self._elements = 0  # In such a micro-batch.
        self._planned_share: int | None = None  # The samples in a step when it last planned.
        self._replica.divided_to_fit = False

    @property
    def size(self) -> int | None:
        """Of a micro-batch of the longest samples."""
        return min(filter(None, (self._asked, self._halved, self._planned)), default=None)

    def needs_plan(self, mine: range) -> bool:
        # Where the longest sample is known, one that cannot fit must not end the run hours later.
        ahead = self._replica.plans_ahead or (self._replica.compiled and knows_lengths(self._task.data))
        if (share := self._planned_share) is None:  # A worker with no samples still holds the model.
            first = ahead and (bool(mine) or self._replica.plans_ahead)
        else:  # A plan for one sample says nothing of how to keep stages busy.
            first = share < min(len(mine), self._replica.fewest_pieces, 2)
        return first or (bool(mine) and self._too_large is not None)

    def make_plan(self, piece: MicroBatch) -> None:
        """`piece` is the worker's part of the step in hand."""
        if (places := self._too_large) is None:
            demand = longest_demand(self._task, max(len(piece.places), 1), self._indivisible, self._agreed)
        else:
            batches = longest_first(self._stream, places)
            demand = Demand(batches, len(piece.places), len(places), self._indivisible)
        self._planned_share, self._too_large, self._planned_for = len(piece.places), None, places
        if (size := self._replica.fit(piece, demand)) < demand.most:
            self._planned, self._elements = size, elements(demand.batches(size))
            self._replica.divided_to_fit = True

    def pieces(self, mine: range) -> list[range]:
        """Where the samples are shorter than planned, a micro-batch takes more of them."""
        self._samples = max(self._samples, len(mine))
        sizes = [self._asked, self._halved]
        if self._planned and len(mine) > self._planned:
            alike = self._elements * len(mine) // max(elements(self._stream.batch(mine)), 1)
            size = max(self._planned, min(alike, len(mine) // self._replica.fewest_pieces))
            sizes.append(math.ceil(len(mine) / math.ceil(len(mine) / size)))  # As even as they can be.
        return pieces(mine, min(filter(None, sizes), default=None))

    def keep_whole(self) -> Error | None:
        """The samples interact. Returns an error if this worker cannot do without dividing them."""
        self._indivisible, ran_out, share = _MIXED, self._ran_out, self._planned_share
        self.reset()
        self._too_large, self._ran_out = self._planned_for, None
        self._planned_share = None if self._too_large is None else share
        return self._failure(*ran_out) if ran_out else None

    def ran_out(self, places: range, error: BaseException) -> Error | None:
        """Plan again or use smaller micro-batches, or return the error that says why neither can help."""
        if isinstance(error, OverLimit) and places != self._planned_for:
            self._too_large = places
        elif self._indivisible or len(places) == 1:
            return self._failure(len(places), error)
        else:
            self._halved, self._ran_out = (len(places) + 1) // 2, (len(places), error)
        return None

    def say_halved(self) -> None:
        """Once the smaller micro-batches are known to keep the loss."""
        if self._ran_out:
            (samples, _), self._ran_out = self._ran_out, None
            warnings.warn(
                f"{self._device} ran out of memory on {samples} samples, and goes on with micro-batches of "
                f"{self._halved}. The update is the same.",
                stacklevel=2,
            )

    def _failure(self, samples: int, error: BaseException) -> Error:
        kind = OutOfMemory if self._replica.compiled else EagerOutOfMemory
        failure = kind(
            f"{self._device} ran out of memory on {samples} samples. {self._indivisible} Lower batch_size or "
            "this device's share, or set micro_batch_size."
            if samples > 1
            else f"{self._device} ran out of memory on a single sample. Use shorter samples, a smaller "
            'model, recompute=True, precision="bf16", or another device.'
        )
        failure.__cause__ = error
        return failure

    def plan(self) -> TrainingPlan:
        samples = max(self._samples, 1)
        return self._replica.plan(samples, min(samples, self.size or samples))
