"""What a peer does on its own: gradients, updates, evaluations and checkpoints, all by `training`'s rules."""

import copy
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import SparseAdam
from torch.optim.lr_scheduler import ReduceLROnPlateau

from potluck.distributed.process_group import ProcessGroup
from potluck.errors import Error
from potluck.training.checkpoint.folder import Checkpoints
from potluck.training.checkpoint.pace import SavePace
from potluck.training.checkpoint.progress import MismatchError, Progress, check_identity, identity
from potluck.training.evaluation import eval_record, sum_loss
from potluck.training.loss import LossFn
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.records import EvalRecord
from potluck.training.replicas.opening import open_replica
from potluck.training.samples import SampleStream
from potluck.training.settings import Settings
from potluck.training.step import TrainingStep

_HYPERPARAMETERS = ("lr", "momentum", "nesterov", "betas", "eps", "weight_decay", "maximize")


class Learner:
    """`settings.eval_data` is a dict of named sets, of which the last is "train", the peer's own data."""

    def __init__(
        self, model: nn.Module, data: Any, loss_fn: LossFn, settings: Settings, device: str, name: str
    ) -> None:
        assert settings.steps is not None
        self.settings, self.steps, self.name, self.samples = settings, settings.steps, name, len(data)
        self.device = device
        self.replica = open_replica(model, loss_fn, settings, device, on_host=True)
        # Takes the gradients' scale, and changes them on their way to the optimizer. None takes no step.
        self.combine: Callable[[float], None] | None = None
        self.progress = Progress()
        self.checkpoints = Checkpoints(settings.checkpoint_dir) if settings.checkpoint_dir else None
        self.resumed_from = self.bytes_before = 0
        self.averaged = False
        self.absent: tuple[str, ...] = ()  # The peers that the average lacks.
        self._identity = identity(model, len(data), settings) | {"peer": name}
        stream = SampleStream(
            data, seed=settings.seed, shuffle=settings.shuffle, collate_fn=settings.collate_fn
        )
        self._step = TrainingStep(
            self.replica, stream, WorkerLayout((device,)), ProcessGroup(), name=name, update=self._update
        )
        groups, scheduler = self.replica.optimizer.param_groups, self.replica.scheduler
        self._first_groups = [copy.deepcopy({k: v for k, v in g.items() if k != "params"}) for g in groups]
        self._first_schedule = copy.deepcopy(scheduler.state_dict()) if scheduler else {}
        self.start_clock()

    @property
    def step(self) -> int:
        return self.progress.step

    def terms(self) -> dict[str, Any]:
        """The settings that neighbours must share. Seeds, batch sizes and devices are each peer's own."""
        scheduler = self.replica.scheduler
        return {
            "steps": self.steps,
            "optimizer": type(self.replica.optimizer).__name__,
            "scheduler": type(scheduler).__name__ if scheduler else None,
            "max_norm": self.settings.max_norm and float(self.settings.max_norm),
        } | {
            name: ", ".join(_spelled(group.get(name)) for group in self._first_groups)
            for name in _HYPERPARAMETERS
        }

    def start_clock(self) -> None:
        self._began = time.perf_counter() - self.progress.seconds
        self._pace = SavePace()

    def seconds(self) -> float:
        self.progress.seconds = time.perf_counter() - self._began
        return self.progress.seconds

    def take_step(self) -> float:
        """One step on the next batch, whose count it returns."""
        size = self.settings.batch_size
        places = range(self.step * size, (self.step + 1) * size)
        outcome = self._step(self.step + 1, places, [size], False, False)
        self.progress.losses.append(outcome.loss)
        self.progress.position, self.averaged, self.absent = places.stop, False, ()
        return outcome.count

    def _update(self, loss: float, scale: float) -> None:
        if self.combine is None:
            return
        self.combine(scale)
        if isinstance(self.replica.optimizer, SparseAdam):  # It takes nothing else, and a tracker is dense.
            for parameter in self.replica.parameters:
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_sparse(1)
        self.replica.update(loss)

    def close(self) -> None:
        self.combine = None  # A cycle, which would keep the copies alive until a collection.
        self.replica.close()

    def checkpoint_due(self) -> bool:
        if self.settings.checkpoint_every:
            return self.step % self.settings.checkpoint_every == 0
        return self._pace.due

    def diverged(self, what: str, step: int) -> Error:
        return Error(
            f"{self.name}'s {what} at step {step} is not finite, so it has left the run. No peer was sent "
            "such a value, and its checkpoints are intact. Check its data, lower the rate, or set max_norm=."
        )

    def jump(self, step: int) -> None:
        """Go to a neighbour's step. The steps that this peer missed have the loss NaN."""
        scheduler, now = self.replica.scheduler, self.step
        if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
            if step < now:
                for group, first in zip(self.replica.optimizer.param_groups, self._first_groups, strict=True):
                    group.update(copy.deepcopy(first))
                scheduler.load_state_dict(copy.deepcopy(self._first_schedule))
            with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped.
                for _ in range(step if step < now else step - now):
                    scheduler.step()
        self.progress.losses = self.progress.losses[:step] + [math.nan] * (step - now)
        self.progress.evaluations = [record for record in self.progress.evaluations if record.step <= step]
        self.progress.position = step * self.settings.batch_size

    def evaluation_due(self) -> bool:
        if self.settings.eval_every:
            return self.step % self.settings.eval_every == 0
        return self.progress.position % self.samples < self.settings.batch_size  # An epoch has ended.

    def evaluate(self, after_batch: Callable[[], None], **metrics: float) -> EvalRecord:
        sums = {
            name: sum_loss(self.replica, data, self.settings, after_batch=after_batch)
            for name, data in self.settings.eval_sets.items()
        }
        record = eval_record(self.step, self.seconds(), sums)
        record = replace(record, metrics=record.metrics | metrics)
        earlier = self.progress.evaluations
        if earlier and earlier[-1].step == record.step:
            earlier.pop()
        earlier.append(record)
        return record

    def save(self, bytes_sent: int) -> None:
        if self.checkpoints is None:
            return
        if name := self.replica.spoiled():
            raise self.diverged(name, self.step)
        state = {
            "identity": self._identity,
            "progress": self.progress.state(),
            "model": self.replica.weights(),
            "update": self.replica.optimizer_state(),
            "peer": {"bytes_sent": bytes_sent, "averaged": self.averaged, "absent": list(self.absent)},
        }
        with self._pace.saving():
            self.checkpoints.save(self.step, state)

    def resume(self) -> None:
        if self.checkpoints is None or (checkpoint := self.checkpoints.latest()) is None:
            return
        state, folder = checkpoint.state, self.checkpoints.folder
        if not isinstance(state, dict) or "peer" not in state:
            raise MismatchError(f"The checkpoint in {folder} is not a peer's. Name another folder.")
        check_identity(state["identity"], self._identity, folder)
        if checkpoint.step > self.steps:
            raise MismatchError(
                f"The checkpoint in {folder} is at step {checkpoint.step}, past steps={self.steps}. "
                "Ask for more steps, or name another folder."
            )
        self.replica.load(state["model"], state["update"])
        self.progress = Progress.from_state(state["progress"])
        self.resumed_from, self.bytes_before = checkpoint.step, state["peer"]["bytes_sent"]
        self.averaged, self.absent = state["peer"]["averaged"], tuple(state["peer"].get("absent", ()))


def _spelled(value: Any) -> str:
    """The same text for 1, 1.0 and tensor(1.), and for a list and a tuple."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_spelled, value))})"
    return str(value) if value is None or isinstance(value, bool | str) else repr(float(value))
