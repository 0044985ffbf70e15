"""The training step, for one worker or many.

Each worker differentiates the total loss of its part of the batch. The gradients are summed at each
parameter's owner, divided by the whole batch's count, clipped and applied, and the new weights go to all.
"""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from potluck.data.samples import next_token_loss
from potluck.devices.eager import typed_memory_errors
from potluck.distributed.process_group import HOST, LinkError, ProcessGroup
from potluck.training.draws.sites import MicroBatch, NewSites
from potluck.training.failures import Diverged, DivergedAtOnce, raise_shared, together
from potluck.training.labels import is_stock_and_dense
from potluck.training.loss import Loss, weight_in_batch
from potluck.training.parallel.batchnorm import SharedNorms, batch_norms
from potluck.training.parallel.gradient_sync import WorkerReport, open_sync
from potluck.training.parallel.layout import WorkerLayout, assign_owners
from potluck.training.parallel.loss_check import DivisionCheck
from potluck.training.parallel.writes import SharedWrites
from potluck.training.planning.batching import Batching
from potluck.training.reading.ahead import ReadAhead
from potluck.training.records import DeviceSummary
from potluck.training.replicas.replica import Replica
from potluck.training.samples import pieces
from potluck.training.stages.ranks import StageRanks
from potluck.training.task import TrainingTask

_WATCHED = 8  # The first divided micro-batches, in which a worker looks for draws from the global generators.
_OUT_OF_MEMORY, _NEW_DRAWS, _DIVIDED = 1, 2, 3  # Why a worker asks for a step to be repeated.
_HALF_UPDATED = (
    "Step {} had updated some of the streamed layers, so its weights were not saved. Go on from the last "
    "checkpoint. With max_norm=, no layer is updated before the backward pass has ended."
)


@dataclass(slots=True)
class StepTotals:
    """What every worker knows of a step once it is taken."""

    loss: float
    count: float
    parts: tuple[int, ...]  # each worker's samples
    computing: list[float]  # each worker's seconds on its gradients
    stop: bool  # whether any worker asks to stop
    save: bool  # whether the first worker, whose clock decides, asks for a checkpoint
    duration: float  # this worker's seconds in the whole step
    updating: float  # and in the optimizer


def own_part(places: range, parts: list[int], worker: int) -> range:
    first = sum(parts[:worker])
    return places[first : first + parts[worker]]


class TrainingStep:
    """One worker's side of every step. Whatever the layout, the update is that of the whole batch.

    A peer gives an `update(scale)` in place of the replica's, to change the gradients on their way.
    """

    def __init__(
        self,
        task: TrainingTask,
        replica: Replica,
        layout: WorkerLayout,
        group: ProcessGroup,
        update: Callable[[float], None] | None = None,
        ranks: StageRanks | None = None,
    ) -> None:
        self._ranks, self._firsts = ranks or StageRanks(), layout.firsts
        self._worker, alone = layout.worker_of(group.rank), len(layout.devices) == 1
        self._replica, self.group, settings = replica, group, task.settings
        self._stream = task.stream()
        self._ahead = ReadAhead(task, layout.devices[self._worker])
        self._device, self._update = layout.devices[self._worker], update
        self.samples, self.computing, self.exchanging, self.waiting = 0, 0.0, 0.0, 0.0  # over all steps
        # Peers have streams of their own, so they differ in their dropout too.
        self._key: tuple[int | str, ...] = (settings.seed, "step", *([task.peer] if task.peer else []))
        self._to_watch = _WATCHED
        self.has_norms = bool(batch_norms(replica.model))
        self.batching = Batching(task, replica, self._device, self.has_norms, self._ranks.agreed)
        owners = assign_owners([parameter.numel() for parameter in replica.parameters], layout.speeds)
        holders: list[tuple[int, ...]] = []  # Each parameter's rank in each worker, unless all ranks have it.
        if layout.spread:
            homes = (
                [first + stage for stage in group.share(replica.homes(), first)] for first in self._firsts
            )
            holders = list(zip(*homes, strict=True))
            owners = [own[worker] for own, worker in zip(holders, owners, strict=True)]
        self.owned = {index for index, owner in enumerate(owners) if owner == group.rank}
        if group.wire != HOST and any(
            away for (away,) in group.gather([layout.spread or not replica.parameters[0].is_cuda])
        ):
            group.use_the_host()  # NCCL needs all trained weights on every card.
        shares_norms = self.has_norms and group.connected and not layout.is_one_pipeline
        self._norms = SharedNorms(replica.model, group, replica.compiled) if shares_norms else None
        # Gradients leave during the backward pass, unless that could deadlock: a pending NCCL kernel can
        # stall this worker's device while another worker waits for it in a BatchNorm layer.
        overlap = not (self.has_norms and group.wire != HOST)
        self._sync = open_sync(replica, owners, group, overlap, holders)
        self.writes = SharedWrites(replica.model, group)
        replica.clear_gradients()  # Every step leaves none behind, so the first must find none.
        # How far the step in hand has come. The loop sets it to None once it has counted that step.
        self.phase: Literal["gradients", "update"] | None = None
        self._said: set[str] = set()
        self._division = DivisionCheck(replica, self._stream, group, layout, self._ranks)
        if alone and replica.loss_fn is next_token_loss and is_stock_and_dense(replica.model):
            self._division.done = True  # Checking would take more traces, and passes over a batch in fp32.
        self._looked_for_gradient = False

    def close(self) -> None:
        self._ahead.close()
        self._replica.clear_gradients()
        self._sync.close()
        self.writes.close()
        if self._norms is not None:
            self._norms.close()

    def summary(self, optimizer_bytes: int = 0, fallbacks: tuple[str, ...] = ()) -> DeviceSummary:
        times = self.computing, self.exchanging, self.waiting
        return DeviceSummary(self._device, self.samples, *times, optimizer_bytes, fallbacks)

    def __call__(self, number: int, places: range, parts: list[int], stop: bool, save: bool) -> StepTotals:
        """Train on `places`, of which each worker takes its part. `stop` and `save` reach the others."""
        replica, sync, worker = self._replica, self._sync, self._worker
        began, blocked = time.perf_counter(), self.group.blocked
        self.writes.remember()
        to_fit = False
        while True:
            self._check_division(places, parts, to_fit)
            busy = self._busy()
            with self._ranks.section():
                mine = own_part(places, parts, worker)
                total, count, divisor, repeat = self._gradients(number, mine, len(places))
            flags = repeat, stop, save, bool(self.writes.written()), self.group.failure is not None
            reports = sync.combine(WorkerReport(total, count, self._busy() - busy, *flags))
            raise_shared(self.group, [report.failed for report in reports])
            if not any(report.repeat for report in reports):
                break
            self.undo()
            self.writes.resume()
            to_fit = any(report.repeat == _DIVIDED for report in reports)
        if any(report.wrote for report in reports):
            self.writes.merge()
        stop, save = any(report.stop for report in reports), bool(reports[0].save)
        reports = [reports[rank] for rank in self._firsts]
        count = sum(report.count for report in reports)
        loss = sum(report.total for report in reports) / count if count else 0.0
        self._check(number, loss, count)
        self._division.say_doubt()
        busy = self._busy()
        scale = divisor / count if count else 1.0
        self.phase = "update"
        if self._update is None:
            replica.update(scale, sync.whole_norm)
        else:
            self._update(scale)
        updating = self._busy() - busy
        sync.share_weights()
        replica.clear_gradients()

        duration, computing = time.perf_counter() - began, [report.computing for report in reports]
        self._account(
            parts[worker], duration, self.group.blocked - blocked, max(computing) - computing[worker]
        )
        return StepTotals(loss, count, tuple(parts), computing, stop, save, duration, updating)

    def plan(self, number: int, places: range, parts: list[int]) -> None:
        """Ahead of a step, which otherwise does this itself. All workers call it together."""
        with together(self.group), self._ranks.section():
            self._plan(number, own_part(places, parts, self._worker))

    def _plan(self, number: int, mine: range) -> None:
        if self.batching.needs_plan(mine):
            with self.group.excuse():
                self.batching.make_plan(MicroBatch(self._stream, mine, self._key, number))

    def undo(self) -> bool:
        """Take back an unfinished step. False if the replica cannot be as the last finished one left it."""
        if self.phase != "gradients":
            return self.phase is None
        self.phase = None
        self._replica.clear_gradients()
        return self._replica.restore_buffers()

    def _busy(self) -> float:
        """A clock, in seconds, that stands still while this worker is in a collective."""
        return time.perf_counter() - self.group.blocked

    def _account(self, samples: int, duration: float, blocked: float, lead: float) -> None:
        """Time `blocked` in collectives is waiting, up to the `lead` on the slowest, and else exchanging."""
        self.samples += samples
        self.computing += duration - blocked
        self.waiting += min(blocked, lead)
        self.exchanging += max(blocked - lead, 0.0)

    def _check(self, number: int, loss: float, count: float) -> None:
        if not math.isfinite(loss):
            raise (Diverged if self._looked_for_gradient else DivergedAtOnce)(
                f"The loss is {loss} at step {number}, so training ended there. Checkpoints hold only "
                "earlier steps. Lower the learning rate, set max_norm=, or look for a bad sample."
            )
        if count == 0:
            self._warn("empty", f"Step {number} has a count of 0. It records 0 and changes no weight.")
            self._replica.clear_gradients()
        elif not self._looked_for_gradient:
            self._looked_for_gradient = True
            if not (self._sync.any_gradient() or self._replica.holds_gradients()):
                self._warn(
                    "no gradient",
                    f"Step {number} gave the model no gradient. loss_fn must use the model that it is given, "
                    "which is a copy, and must not detach the loss.",
                )

    def _gradients(self, number: int, mine: range, samples: int) -> tuple[float, float, float, int]:
        """Make the gradient of total / divisor. Returns total, count, divisor, and any reason to repeat."""
        replica, group = self._replica, self.group
        batches, repeat = self._pieces(number, mine)
        # The batch's count is known only after the gradient sync. Until then the gradients are divided by
        # its number of samples, which keeps them near their final size; the update corrects that.
        total, count, divisor = 0.0, 0.0, float(samples)
        self._ahead.expect(batches, number)
        replica.expect(MicroBatch(self._ahead, places, self._key, number) for places in batches)
        replica.copy_buffers(len(batches))
        self.phase = "gradients"
        self._sync.begin()
        for index, places in enumerate(batches):
            watched = len(places) < samples and self._to_watch > 0
            piece = MicroBatch(self._ahead, places, self._key, number, watched=watched)
            self._to_watch -= watched
            try:
                with typed_memory_errors():
                    if self._norms is not None:
                        self._norms.begin(index, divisor)
                    if places is batches[-1] and group.size == 1 and self._update is None:
                        replica.allow_early_updates(partial(self._begin_update, total, count, samples))
                    loss = replica.loss(piece)
                    if len(batches) == group.size == 1:
                        divisor = loss.count or divisor
                    if places is batches[-1]:
                        self._sync.last_backward()
                    if self._norms is not None and not loss.has_gradient:
                        self._norms.backward()
                    replica.backward(loss, divisor)
                    self._ahead.meanwhile()
            except NewSites:
                repeat = _NEW_DRAWS
                break
            except BaseException as error:
                if self.phase == "update":
                    error.add_note(_HALF_UPDATED.format(number))
                    raise
                if isinstance(error, LinkError) or not isinstance(error, Exception):
                    raise
                if isinstance(error, MemoryError):
                    group.failure, repeat = self.batching.ran_out(places, error), _OUT_OF_MEMORY
                else:
                    group.failure = error  # The others hear of it in the gradient sync.
                break
            total, count = total + loss.total, count + loss.count
            group.tick()
        if self.has_norms and len(batches) > 1:
            self._warn(
                "norms",
                "With micro_batch_size, BatchNorm sees a micro-batch from each worker at a time, so its "
                "statistics and the update are not the whole batch's. Leave it out, or use GroupNorm.",
            )
        if replica.sites.untied and batches and len(batches[0]) < samples:
            self._warn(
                "untied",
                "This run may depend on its shares and micro-batches, because of random numbers "
                f"{replica.sites.untied}. It repeats exactly under the same shares= and micro_batch_size=.",
            )
        if self._norms is not None:
            self._norms.finish()
        if repeat == _NEW_DRAWS:
            with group.excuse():
                replica.survey(piece)
        replica.finish_gradients(wait=group.size > 1)
        return total, weight_in_batch(replica.loss_fn, count, samples), divisor, repeat

    def _begin_update(self, total: float, count: float, samples: int, last: Loss) -> float | None:
        """The whole batch's count, if the step is known to be taken. It then cannot be undone."""
        count = weight_in_batch(self._replica.loss_fn, count + last.count, samples)
        if not count or not math.isfinite((total + last.total) / count):
            return None
        self.phase = "update"
        return count

    def _pieces(self, number: int, mine: range) -> tuple[list[range], int]:
        """This worker's micro-batches, or none and a reason to repeat the step."""
        batching, group = self.batching, self.group
        if group.failure is not None:
            return [], 0
        try:
            self._plan(number, mine)
            batches = batching.pieces(mine)
        except Exception as error:
            group.failure = error  # The others hear of it in the gradient sync.
            return [], 0
        if len(batches) > 1 and not self._division.done:
            return [], _DIVIDED
        batching.say_halved()
        return batches, 0

    def _check_division(self, places: range, parts: list[int], to_fit: bool) -> None:
        """Once, before the first divided batch. One whose samples interact is not divided merely to fit."""
        asked = min(max(parts), self._replica.settings.micro_batch_size or len(places)) < len(places)
        if (asked or to_fit) and not self._division.done:
            mine = pieces(own_part(places, parts, self._worker), self.batching.size)
            if self._division.run(places, mine, asked) and not asked:
                self.group.failure = self.batching.keep_whole()

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(message, stacklevel=2)
