"""Workers that divide each batch and sum their gradients, so that all hold the same weights at each step."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any, Protocol

import torch

from potluck.devices.shares import divide
from potluck.devices.sizes import memory_limits
from potluck.distributed.process_group import ProcessGroup
from potluck.errors import Error
from potluck.training.checkpoint.folder import Checkpoints
from potluck.training.checkpoint.progress import Progress
from potluck.training.evaluation import sum_held_out
from potluck.training.failures import SharedFailure, together
from potluck.training.loop import Loop
from potluck.training.metrics import Sums, added
from potluck.training.models import load_weights, trainable
from potluck.training.parallel.balance import Audition, Balance
from potluck.training.parallel.gradient_sync import sync_bytes
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.planning.crowding import divides_free_memory, with_rooms
from potluck.training.planning.plan import TrainingPlan
from potluck.training.planning.samples import worker_settings
from potluck.training.records import DeviceSummary, StepRecord
from potluck.training.replicas.opening import open_replica
from potluck.training.replicas.replica import state_bytes
from potluck.training.stages.ranks import StageRanks
from potluck.training.step import StepTotals, TrainingStep, own_part
from potluck.training.strategy import Strategy
from potluck.training.task import TrainingTask


@dataclass(frozen=True)
class RunEnding:
    progress: Progress
    devices: tuple[DeviceSummary, ...] = ()
    optimizer_bytes: int = 0
    stopped: bool = False
    left_out: dict[int, str] = field(default_factory=dict)  # ranks to go on without, and why
    error: BaseException | None = None  # what ended the run early
    plan: TrainingPlan | None = None


def ending_at(task: TrainingTask, state: dict[str, Any]) -> RunEnding:
    """The ending of a run that gets no further than a checkpoint's state. The model takes its weights."""
    progress, held = Progress.of(state), 0
    if state:
        load_weights(task.model, state["model"])
        held = state_bytes(state["update"]["optimizer"]["state"])
    last, _ = progress.horizon(task.settings, len(task.data))
    return RunEnding(progress, optimizer_bytes=held, stopped=progress.step < last)


def last_saved(task: TrainingTask, checkpoints: Checkpoints | None) -> RunEnding:
    """What is left of a run whose workers' state is lost: its newest checkpoint, if one can be read."""
    with suppress(Error, RuntimeError):  # The model's device may be what failed.
        if checkpoint := checkpoints and checkpoints.latest():
            return ending_at(task, checkpoint.state)
    return ending_at(task, {})


class Caller(Protocol):
    """Whoever called `train`, as a worker sees it."""

    def stop_requested(self) -> bool:
        """The wish of this worker's caller. The other workers learn of it in the next step."""

    def report(self, record: StepRecord) -> bool:
        """Deliver a record. True, on every worker alike, stops the run at this step."""


def train_worker(
    task: TrainingTask,
    layout: WorkerLayout,
    group: ProcessGroup,
    start: dict[str, Any],
    caller: Caller,
    on_ready: Callable[[Callable[[], DeviceSummary]], None] = lambda summary: None,
    keeps_best: bool = True,
) -> RunEnding:
    """One worker's whole run, from the state `start`. The task's model ends with the trained weights.

    `on_ready` is called before the first step, with a function that gives this worker's summary so far.
    """
    last, _ = Progress.of(start).horizon(task.settings, len(task.data))
    if task.checkpoints is not None or task.settings.patience is not None:
        task.note_base()
    with closing(DataParallel(task, layout, group, caller, last)) as strategy:
        loop = Loop(task, strategy, start, keeps_best)
        on_ready(strategy.step.summary)
        if loop.progress.step < last:
            # With one device, handing each backward pass to autograd's own thread only costs time.
            with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                for _ in loop.run():
                    pass
        error, left_out, last = loop.error, {}, loop.last
        if strategy.left_out and not (error or (strategy.asked_to_stop and loop.progress.step < last)):
            try:
                loop.save()  # The workers that stay go on from this.
                left_out = strategy.left_out
            except SharedFailure as failure:
                error = failure.__cause__
        devices, plan = strategy.summaries(), strategy.plan()
    held, stopped = sum(part.optimizer_bytes for part in devices), loop.progress.step < last and not left_out
    return RunEnding(loop.progress, devices, held, stopped, left_out, error, plan)


def with_sync_counted(task: TrainingTask, layout: WorkerLayout, worker: int) -> TrainingTask:
    """The task for one worker to plan."""
    counted = sync_bytes(trainable(task.model), layout, worker)
    return replace(task, settings=replace(task.settings, sync_bytes=counted))


class DataParallel(Strategy):
    def __init__(
        self, task: TrainingTask, layout: WorkerLayout, group: ProcessGroup, caller: Caller, last: int
    ) -> None:
        self._layout, self._group, self._caller, self._last = layout, group, caller, last
        self._settings, self._worker = task.settings, layout.worker_of(group.rank)
        device, ranks = layout.devices[self._worker], layout.ranks_of(self._worker)
        limits = layout.limits or memory_limits(task.settings.memory, len(layout.devices))
        if divides_free_memory(limited := replace(layout, limits=tuple(limits))):
            with group.excuse():
                task = with_rooms(task, limited, self._worker)
            group.gather([0])  # None takes its part before all have seen what is free.
        self._ranks = StageRanks(group.subgroup(ranks) if len(ranks) > 1 else None, ranks[0])
        shared = group.connected and not layout.is_one_pipeline
        task = with_sync_counted(task, layout, self._worker) if shared else task
        if stages := layout.stages_of(self._worker):
            from potluck.training.stages.replica import StagedReplica  # Importing the compiler takes seconds.

            with group.excuse(), self._ranks.section():
                samples = divide(task.settings.batch_size, layout.speeds)[self._worker]
                self.replica = StagedReplica(task, stages, samples, shared, self._ranks)
        else:
            own = worker_settings(task, device, limits[self._worker])
            self.replica = open_replica(task.model, task.loss_fn, own, device, shared=shared)
        self.step = TrainingStep(task, self.replica, layout, group, ranks=self._ranks)
        self._balance = Balance(layout, task.settings.batch_size)
        auditions = layout.optional and layout.shares is None and group.size > 1
        self._audition = Audition(self._balance, not self.step.has_norms) if auditions else None
        self.asked_to_stop = False
        self.left_out: dict[int, str] = {}

    def stopping(self) -> bool:
        return self.asked_to_stop or bool(self.left_out)

    def stop_requested(self) -> bool:
        return self._caller.stop_requested()

    def plan_step(self, number: int, places: range) -> None:
        self.step.plan(number, places, self._balance.divide(len(places)))

    def descend(self, number: int, places: range, save: bool) -> StepTotals:
        audition = self._audition
        trial = audition if audition is not None and audition.trying_alone else None
        parts = (trial or self._balance).divide(len(places))
        totals = self.step(number, places, parts, self._caller.stop_requested(), save)
        self.asked_to_stop |= totals.stop
        if trial is None:
            self._balance.observe(parts, totals.computing)
        if audition is not None:
            durations, updating = zip(*self._group.gather([totals.duration, totals.updating]), strict=True)
            audition.observe(max(durations), totals.computing, updating)
            if audition.over:
                self.left_out = audition.verdict(self._layout.devices, self._last - number)
                self._audition = None
                self.step.batching.reset()  # The trial may have made micro-batches smaller.
        return totals

    def held_out(self, data: Any) -> tuple[tuple[float, float], Sums]:
        group, parts = self._group, self._balance.parts
        size = min(parts[self._worker], self.step.batching.size or self._settings.batch_size)
        places = own_part(range(len(data)), divide(len(data), parts), self._worker)
        writes = self.step.writes
        writes.remember()
        with together(group), self._ranks.section():
            loss, sums = sum_held_out(self.replica, data, group.tick, places, size)
            own = *loss, len(writes.written())
        rows, firsts = group.gather(own), self._layout.firsts
        totals, counts, _ = zip(*(rows[rank] for rank in firsts), strict=True)
        if any(written for *_, written in rows):
            writes.merge()
        if self._settings.metrics is not None:
            sums = added(group.share(sums, rank) for rank in firsts)
        return (sum(totals), sum(counts)), sums

    def report(self, record: StepRecord) -> None:
        self.asked_to_stop |= self._caller.report(record)

    def plan(self) -> TrainingPlan:
        own, ranks = asdict(self.step.batching.plan()), self._layout.firsts
        return TrainingPlan.joined([TrainingPlan(**self._group.share(own, rank)) for rank in ranks])

    def summaries(self) -> tuple[DeviceSummary, ...]:
        """Every worker's."""
        held = sum(self._ranks.each(lambda: [self.replica.optimizer_bytes()]))
        fallbacks = dict.fromkeys(self._ranks.each(lambda: list(self.replica.fallbacks)))
        own = astuple(self.step.summary(held, tuple(fallbacks)))
        return tuple(DeviceSummary(*self._group.share(own, rank)) for rank in self._layout.firsts)
