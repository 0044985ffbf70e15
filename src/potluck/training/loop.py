"""One worker's run: steps, with evaluations and checkpoints between them."""

import time
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from potluck.devices.eager import is_eager
from potluck.devices.shares import divide
from potluck.distributed.process_group import LinkError, ProcessGroup
from potluck.errors import Error
from potluck.training.checkpoint.folder import Checkpoints
from potluck.training.checkpoint.pace import SavePace
from potluck.training.checkpoint.progress import Progress, identity
from potluck.training.evaluation import eval_record, sum_loss
from potluck.training.loss import LossFn
from potluck.training.parallel.balance import Audition, Balance
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.records import DeviceSummary, EvalRecord, StepRecord
from potluck.training.replicas.opening import open_replica
from potluck.training.samples import SampleStream
from potluck.training.settings import Settings
from potluck.training.step import TrainingStep, own_part


@dataclass(frozen=True)
class TrainingTask:
    model: nn.Module
    data: Any
    loss_fn: LossFn
    settings: Settings
    checkpoints: Checkpoints | None

    @property
    def identity(self) -> dict[str, Any]:
        return identity(self.model, len(self.data), self.settings)


@dataclass(frozen=True)
class RunEnding:
    progress: Progress
    devices: tuple[DeviceSummary, ...] = ()
    optimizer_bytes: int = 0
    stopped: bool = False
    left_out: dict[int, str] = field(default_factory=dict)  # ranks to go on without, and why


class Caller(Protocol):
    """A worker's line to the caller."""

    def stop_requested(self) -> bool:
        """This worker's wish. The others learn of it in the next step."""

    def report(self, record: StepRecord) -> bool:
        """Deliver a record. True, on every worker alike, stops the run at this step."""


class Loop:
    def __init__(
        self, task: TrainingTask, layout: WorkerLayout, group: ProcessGroup, start: dict[str, Any]
    ) -> None:
        """`start` is a checkpoint's state, or empty. It is emptied, to free its memory."""
        self._task, self._layout, self._group = task, layout, group
        self._settings = settings = task.settings
        self._identity = task.identity
        device = layout.devices[group.rank]
        self.replica = open_replica(task.model, task.loss_fn, settings, device, shared=group.connected)
        stream = SampleStream(
            task.data, seed=settings.seed, shuffle=settings.shuffle, collate_fn=settings.collate_fn
        )
        self._step = TrainingStep(self.replica, stream, layout, group)
        self._progress = Progress.from_state(start["progress"]) if start else Progress()
        if start:
            try:
                self.replica.load(start["model"], start["update"], self._step.owned)
            except BaseException:
                self.replica.close()
                raise
            start.clear()
        self.replica.keep_state_of(self._step.owned)
        self._balance = Balance(layout, settings.batch_size)
        auditions = layout.optional and layout.shares is None and group.size > 1
        self._audition = Audition(self._balance, not self._step.has_norms) if auditions else None
        self._left_out: dict[int, str] = {}
        self._samples, self._computing, self._exchanging, self._waiting = 0, 0.0, 0.0, 0.0
        self._origin = time.perf_counter() - self._progress.seconds
        self._pace = SavePace()

    def summary(self, optimizer_bytes: int = 0) -> DeviceSummary:
        device = self._layout.devices[self._group.rank]
        times = self._computing, self._exchanging, self._waiting
        return DeviceSummary(device, self._samples, *times, optimizer_bytes)

    def run(self, caller: Caller) -> RunEnding:
        with closing(self.replica):
            stopped = self._train(caller)
            self._check_weights()
            devices = self._summaries()
        held = sum(part.optimizer_bytes for part in devices)
        return RunEnding(self._progress, devices, held, stopped, {} if stopped else self._left_out)

    def _train(self, caller: Caller) -> bool:
        """True if the run was stopped before its last step."""
        progress, settings = self._progress, self._settings
        last, end = progress.horizon(settings, len(self._task.data))
        named, stop = settings.checkpoint_dir is not None, False
        try:
            # With one device, handing each backward pass to autograd's own thread only costs time.
            with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                if settings.eval_first and progress.step == 0:
                    self._evaluate()
                while progress.step < last:
                    record, stop, save = self._advance(last, end, caller.stop_requested)
                    stop |= caller.report(record)
                    if settings.checkpoint_every is not None:
                        save = record.step % settings.checkpoint_every == 0
                    ending = stop or record.step == last
                    if named if ending else save or self._left_out:
                        self._save()
                    if ending or self._left_out:
                        break
        finally:
            self._step.close()
        return progress.step < last and stop

    def _summaries(self) -> tuple[DeviceSummary, ...]:
        own = self.summary(self.replica.optimizer_bytes())
        rows = self._group.gather(
            [own.samples, own.computing, own.exchanging, own.waiting, own.optimizer_bytes]
        )
        summaries = []
        for rank, device in enumerate(self._layout.devices):
            samples, computing, exchanging, waiting, held = rows[rank]
            fallbacks = () if is_eager(device) else self._group.share(self.replica.fallbacks, rank)
            summaries.append(
                DeviceSummary(device, int(samples), computing, exchanging, waiting, int(held), fallbacks)
            )
        return tuple(summaries)

    def _advance(
        self, last: int, end: int, stop_requested: Callable[[], bool]
    ) -> tuple[StepRecord, bool, bool]:
        """One step. Returns its record, and whether any worker asks to stop, or the first one to save."""
        progress, group, audition = self._progress, self._group, self._audition
        began, blocked = time.perf_counter(), group.blocked
        number, lr = progress.step + 1, self.replica.lr
        places = range(progress.position, min(end, progress.position + self._settings.batch_size))
        trial = audition if audition is not None and audition.trying_alone else None
        parts = (trial or self._balance).divide(len(places))
        done = self._step(number, places, parts, stop_requested(), self._pace.due)
        loss, count, reports, updating = done.loss, done.count, done.reports, done.updating
        now = time.perf_counter()
        duration, blocked = now - began, group.blocked - blocked
        computing = [report.computing for report in reports]
        if trial is None:
            self._balance.observe(parts, computing)
        if audition is not None:
            self._hear(audition, duration, computing, updating, last - number)
        waiting = min(blocked, max(computing) - computing[group.rank])
        self._samples += parts[group.rank]
        self._computing += duration - blocked
        self._exchanging += blocked - waiting
        self._waiting += waiting
        progress.losses.append(loss)
        progress.position, progress.seconds = places.stop, now - self._origin
        evaluation = self._evaluate() if self._settings.evaluates_at(number, last) else None
        record = StepRecord(
            number, last, loss, progress.seconds, duration, len(places), count, lr, tuple(parts), evaluation
        )
        return record, any(report.stop for report in reports), bool(reports[0].save)

    def _hear(
        self, audition: Audition, duration: float, computing: list[float], updating: float, left: int
    ) -> None:
        rows = self._group.gather([duration, updating])
        audition.observe(max(row[0] for row in rows), computing, [row[1] for row in rows])
        if audition.over:
            self._left_out, self._audition = audition.verdict(self._layout.devices, left), None
            self._step.micro_batch_size = self._settings.micro_batch_size  # the trial may have halved it

    def _evaluate(self) -> EvalRecord:
        settings, group, progress = self._settings, self._group, self._progress
        sets, parts = settings.eval_sets, self._balance.parts
        size = min(parts[group.rank], self._step.micro_batch_size or settings.batch_size)
        own: list[float] = []
        for data in sets.values():
            places = own_part(range(len(data)), divide(len(data), parts), group.rank)
            own += sum_loss(self.replica, data, settings, places, size, group.tick)
        sums = [sum(column) for column in zip(*group.gather(own), strict=True)]
        progress.seconds = time.perf_counter() - self._origin
        by_name = {name: sums[2 * index : 2 * index + 2] for index, name in enumerate(sets)}
        progress.evaluations.append(eval_record(progress.step, progress.seconds, by_name))
        return progress.evaluations[-1]

    def _check_weights(self) -> None:
        if name := self.replica.spoiled():
            raise Error(
                f"{name} is not finite after step {self._progress.step}, so training ended there. "
                "Checkpoints hold only earlier steps. Lower the learning rate, or look for a bad sample."
            )

    def _save(self) -> None:
        if self._task.checkpoints is None:
            return
        self._check_weights()
        with self._pace.saving():
            self._try_writing(self._task.checkpoints)

    def _try_writing(self, checkpoints: Checkpoints) -> None:
        try:
            self._write(checkpoints)
        except (Error, TypeError) as error:
            if self._settings.checkpoint_dir is not None or isinstance(error, LinkError):
                raise
            # Nobody asked for this checkpoint, so its failure should not end the run.
            warnings.warn(f"{error} Training goes on, but a lost worker would cost more.", stacklevel=2)

    def _write(self, checkpoints: Checkpoints) -> None:
        """Rank 0 joins the owners' optimizer states into the one that a lone worker would have."""
        parts = self._group.collect(self.replica.optimizer_state())
        if not parts or None in parts:
            return
        entries = {key: entry for part in parts for key, entry in part["optimizer"]["state"].items() if entry}
        optimizer = parts[0]["optimizer"] | {"state": dict(sorted(entries.items()))}
        state = {
            "identity": self._identity,
            "progress": self._progress.state(),
            "model": self.replica.weights(),
            "update": parts[0] | {"optimizer": optimizer},
        }
        with self._group.excuse():
            checkpoints.save(self._progress.step, state)
