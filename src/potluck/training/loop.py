"""The one training loop, for workers and for peers: steps, with evaluations and checkpoints between them."""

import math
import time
import warnings
from collections.abc import Generator
from dataclasses import replace
from statistics import fmean
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from potluck.distributed.process_group import LinkError
from potluck.errors import Error
from potluck.training.checkpoint.folder import Checkpoints
from potluck.training.checkpoint.pace import SavePace
from potluck.training.checkpoint.progress import Best, Progress
from potluck.training.failures import Diverged, SharedFailure, together
from potluck.training.models import host_copy
from potluck.training.reading.sources import UNKNOWN_LENGTH, Streamed
from potluck.training.records import EvalRecord, StepRecord
from potluck.training.strategy import Restart, Stopped, Strategy, Turns
from potluck.training.task import TrainingTask


class Loop:
    def __init__(
        self, task: TrainingTask, strategy: Strategy, start: dict[str, Any], keeps_best: bool = True
    ) -> None:
        """`start` is a checkpoint's state, or empty. It is emptied, to free its memory.

        Only a worker that saves the model or returns it needs `keeps_best`, the copy that `patience` takes.
        """
        self._keeps_best = keeps_best
        self._task, self._settings, self._strategy = task, task.settings, strategy
        self._identity = task.identity
        self._replica, self._group = strategy.replica, strategy.step.group
        self.progress = Progress.of(start)
        self.last, self._end = self.progress.horizon(task.settings, len(task.data))
        task.note_data(self.progress)
        if self._settings.patience is None:
            self.progress.best = None  # The evaluations to come would not keep it up to date.
        if start:
            update = self._replica.at_own_rates(start["update"], self.progress.step)
            self._replica.load(start["model"], update, strategy.step.owned)
            start.clear()
        self._replica.keep_state_of(strategy.step.owned)
        if isinstance(task.data, Streamed) and self.progress.step < self.last:
            with self._group.excuse():  # Reading up to where a resumed run stands may take long.
                task.data.at(self.progress.position)
        plateau = isinstance(self._replica.scheduler, ReduceLROnPlateau)
        if plateau and len(task.data) == UNKNOWN_LENGTH and not self._settings.eval_every:
            raise ValueError("A stream with no len() has no epochs for ReduceLROnPlateau. Give eval_every=.")
        self.unsaved = False  # whether the run has changed since its last checkpoint
        self.error: BaseException | None = None  # what ended the run, if its model is still sound
        self._pace = SavePace()
        self._origin = 0.0  # the clock's reading at which the run, with those that it resumes, began

    def run(self) -> Turns:
        """Train from where `progress` stands until the last step, a stop or an error, and then save.

        An error is left in `error`. It is raised only if the last good step is gone, or is not known to be
        the same on every worker.
        """
        try:
            yield from self._train()
        except Stopped:
            self._strategy.leave()
        except (Restart, GeneratorExit):
            raise
        except SharedFailure as failure:
            self.error = failure.__cause__
        except BaseException as error:
            forced = (
                isinstance(error, KeyboardInterrupt) and self._strategy.stop_requested()
            )  # a second Ctrl-C
            if forced or not (isinstance(error, Diverged) or self._group.size == 1):
                raise
            self.error = error
        try:
            sound = self._strategy.step.undo()
            self.check_weights()
            # A peer could not go back from weights that have blown up. Its neighbours hold the run.
            if (
                sound
                and self._settings.checkpoint_dir is not None
                and not (self._task.peer and self._diverged)
            ):
                self.save()
        except SharedFailure as failure:
            if self.error is not None:
                self.error.add_note(str(failure.__cause__))
            self.error = self.error or failure.__cause__
        except Exception:
            if self.error is None:
                raise
            sound = False
        if self.error is not None and not sound:
            raise self.error

    @property
    def _diverged(self) -> bool:
        return isinstance(self.error, Diverged)

    def _train(self) -> Turns:
        progress, strategy, record = self.progress, self._strategy, None
        yield from strategy.join()
        self._start_clock()
        if self._settings.eval_first and not progress.evaluations:
            if progress.step < self.last:  # A job that does not fit should say so before a long evaluation.
                strategy.plan_step(progress.step + 1, self._next_places())
            self._evaluate()
        while progress.step < self.last:
            if strategy.stopping():
                raise Stopped
            record, save = yield from self._advance()
            if progress.step < self.last:
                self._report(record, self._evaluation_due())
                if progress.step == self.last:  # Patience has run out.
                    return
                if save and not strategy.stopping():
                    self.save()
                yield False
        yield from strategy.finish()
        self._report(record, evaluate=True)

    def _advance(self) -> Generator[bool, None, tuple[StepRecord, bool]]:
        """One step on the next batch. Returns its record, and whether a checkpoint is due after it."""
        progress, every = self.progress, self._settings.checkpoint_every
        began, number, lr = time.perf_counter(), progress.step + 1, self._replica.lr
        places = self._next_places()
        totals = self._strategy.descend(number, places, number % every == 0 if every else self._pace.due)
        progress.losses.append(totals.loss)
        progress.position, self.unsaved = places.stop, True
        self._strategy.step.phase = None
        if self._replica.scheduler_error:  # Every worker has the same scheduler, and so the same error.
            raise SharedFailure from self._replica.scheduler_error
        yield from self._strategy.mix()
        times = self._seconds(), time.perf_counter() - began
        record = StepRecord(
            number, self.last, totals.loss, *times, len(places), totals.count, lr, totals.parts
        )
        return record, totals.save

    def _next_places(self) -> range:
        first = self.progress.position
        return range(first, min(self._end, first + self._settings.batch_size))

    def _start_clock(self) -> None:
        if not self._origin:  # A peer that catches up with a neighbour calls `run` again.
            self._origin, self._pace = time.perf_counter() - self.progress.seconds, SavePace()

    def _seconds(self) -> float:
        self.progress.seconds = time.perf_counter() - self._origin
        return self.progress.seconds

    def _report(self, record: StepRecord | None, evaluate: bool) -> None:
        """There is no record if the run was already at its last step, with only `finish` left to do."""
        evaluation = self._evaluate() if evaluate and self._settings.eval_data is not None else None
        if record and evaluation:
            record = replace(record, steps=self.last, seconds=evaluation.seconds, evaluation=evaluation)
        if record:
            self._watch_plateau(record)
            self._strategy.report(record)

    def _watch_plateau(self, record: StepRecord) -> None:
        """One step's loss is mostly noise. So the scheduler gets each evaluation's, or each epoch's."""
        scheduler, settings, length = self._replica.scheduler, self._settings, len(self._task.data)
        if not isinstance(scheduler, ReduceLROnPlateau):
            return
        if settings.eval_every:
            if record.evaluation and record.step % settings.eval_every == 0:
                scheduler.step(record.evaluation.loss)
        elif self.progress.position % length < record.samples:
            epoch = self.progress.losses[-math.ceil(length / settings.batch_size) :]
            scheduler.step(fmean(filter(math.isfinite, epoch)))  # A peer has NaN for steps that it missed.

    def _evaluation_due(self) -> bool:
        """Every `eval_every` steps. Without that, at each epoch's end for a peer or with `patience`."""
        progress, settings = self.progress, self._settings
        if settings.eval_every:
            return progress.step % settings.eval_every == 0
        by_epochs = bool(self._task.peer or settings.patience)
        return by_epochs and progress.position % len(self._task.data) < settings.batch_size

    def _evaluate(self) -> EvalRecord | None:
        """Record the loss and the metrics on each held-out set. None if a stop cut that short."""
        progress, losses = self.progress, {}
        measured: dict[str, float] = {}
        try:
            for name, data in self._settings.eval_sets.items():
                loss, sums = self._strategy.held_out(data)
                losses[name] = _mean(*loss)
                measured |= {key if name is None else f"{name}/{key}": _mean(*sums[key]) for key in sums}
        except Stopped:
            return None
        metrics = {name: loss for name, loss in losses.items() if name is not None}
        metrics |= measured | self._strategy.metrics()
        if progress.evaluations and progress.evaluations[-1].step == progress.step:
            progress.evaluations.pop()
        record = EvalRecord(progress.step, self._seconds(), next(iter(losses.values())), metrics)
        progress.evaluations.append(record)
        if self._settings.patience is not None:
            self._keep_if_best(record)
        return record

    def _keep_if_best(self, record: EvalRecord) -> None:
        """Every worker has the same loss, so all end at the same step."""
        progress = self.progress
        if record.loss < (progress.best.loss if progress.best else math.inf):
            weights = self._task.base.without_unchanged(self._replica.weights()) if self._keeps_best else {}
            progress.best = Best(record.step, record.loss, host_copy(weights))
        if progress.out_of_patience(self._settings.patience):
            self.last = progress.step

    def check_weights(self) -> None:
        if name := self._replica.spoiled():
            whose = f"{self._task.peer}'s " if self._task.peer else ""
            raise Error(
                f"{whose}{name} is not finite after step {self.progress.step}, so training ended there. "
                "Checkpoints hold only earlier steps. Lower the learning rate, or look for a bad sample."
            )

    def save(self) -> None:
        """Write a checkpoint, unless the last one still holds. The workers of a group call this together."""
        if self._task.checkpoints is None or not self.unsaved:
            return
        self.check_weights()
        self.unsaved = False
        with self._pace.saving(), together(self._group):
            try:
                self._write(self._task.checkpoints)
            except (Error, TypeError) as error:
                if self._settings.checkpoint_dir is not None or isinstance(error, LinkError):
                    raise
                # Nobody asked for this checkpoint, so its failure should not end the run.
                warnings.warn(f"{error} Training goes on, but a lost worker would cost more.", stacklevel=2)

    def _write(self, checkpoints: Checkpoints) -> None:
        """Rank 0 joins the owners' optimizer states into the one that a lone worker would have."""
        parts = self._group.collect(self._replica.optimizer_state())
        if not parts or None in parts:
            return
        entries = {key: entry for part in parts for key, entry in part["optimizer"]["state"].items() if entry}
        optimizer = parts[0]["optimizer"] | {"state": dict(sorted(entries.items()))}
        base, weights = self._task.base, self._replica.weights()
        # A temporary checkpoint serves only this call, whose workers all have its frozen weights.
        kept = base.without_unchanged(weights, only_files=self._settings.checkpoint_dir is not None)
        # Writing a frozen weight itself would end its sharing with the caller's model.
        kept |= host_copy({name: weight for name, weight in kept.items() if name in base.checksums})
        state = {
            "identity": self._identity,
            "progress": self.progress.state(),
            "model": kept,
            "base": {name: digest for name, digest in base.digests.items() if name not in kept},
            "update": parts[0] | {"optimizer": optimizer},
        }
        with self._group.excuse():
            checkpoints.save(self.progress.step, state | self._strategy.state())


def _mean(total: float, count: float) -> float:
    return total / count if count else math.nan
