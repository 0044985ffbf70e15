"""Several workers on this machine: start them, and go on without any that is lost or not worth having."""

import itertools
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from potluck import torch_private
from potluck.devices.eager import is_eager
from potluck.distributed.interrupts import TERMINATIONS
from potluck.distributed.launcher import started
from potluck.distributed.monitor import Monitor
from potluck.distributed.numerics import Numerics
from potluck.distributed.shared_pickle import packed
from potluck.distributed.worker import Failure
from potluck.errors import DeviceLost, Error
from potluck.storage.disk import scratch_folder
from potluck.storage.encoding import from_bytes
from potluck.training.checkpoint.folder import Checkpoints
from potluck.training.labels import is_transformers_model
from potluck.training.models import load_weights
from potluck.training.observer import Observer
from potluck.training.parallel.data_parallel import RunEnding, last_saved
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.parallel.loss_check import CallersLoss
from potluck.training.parallel.worker import Orders
from potluck.training.records import DeviceSummary
from potluck.training.task import TrainingTask


def run_workers(
    task: TrainingTask, layout: WorkerLayout, start: dict[str, Any], observer: Observer, timeout: float
) -> RunEnding:
    """Train the task's model in place. `start` is a checkpoint's state, or empty."""
    names = list(range(len(layout.devices)))  # each remaining worker's first rank, by which messages name it
    summaries = [DeviceSummary(device, 0, 0.0, 0.0, 0.0, 0) for device in layout.devices]
    spares: list[tuple[int, WorkerLayout]] = []  # what is left of each worker that has lost a stage
    warned: set[str] = set()

    def warn(message: str, category: type[Warning] = UserWarning) -> None:
        if message not in warned:  # Every worker may say the same.
            warned.add(message)
            warnings.warn(message, category, stacklevel=2)

    def ended_by(rank: int, failure: Failure) -> None:
        if failure.ours is DeviceLost:
            monitor.lose(rank, failure)
        else:
            observer.fail(monitor.error(rank, failure))

    signals = (signal.SIGINT, *(TERMINATIONS if task.checkpoints else ()))
    weights: dict[str, Any] = {}
    handlers: dict[str, Callable[[Any], Any]] = {
        "record": observer.report,
        "ended by": lambda body: ended_by(*body),
        "signal": observer.receive_signal,
        "warning": lambda body: warn(*body),
        "tensor": lambda body: weights.update({body[0]: from_bytes(body[1])}),
        "extra": lambda body: weights.update({body[0]: pickle.loads(body[1])}),
    }
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        checkpoints = task.checkpoints or Checkpoints(scratch / "checkpoints", keep=1)
        pickled = stack.enter_context(packed(task.saving_in(checkpoints)))
        attempts = itertools.count()
        while True:
            weights.clear()
            with (
                packed(start) as state,
                started(len(names), [pickled, state], _imports(task, layout), scratch) as connections,
            ):
                start.clear()
                store, lockstep = str(scratch / f"store-{next(attempts)}"), observer.on_step is not None
                cores, numerics = torch.get_num_threads(), Numerics.current()
                probe = None
                if len(names) == len(summaries):  # Workers that are started again were checked before.
                    expected = CallersLoss(task)
                    probe, handlers["sample"] = expected.probe, expected.check
                orders = Orders(
                    layout, pickled, state, store, cores, numerics, sys.argv, lockstep, probe, signals
                )
                monitor = Monitor(connections, layout.devices, handlers, timeout)
                with observer.catching():
                    monitor.run(orders.carry_out, observer.stop_requested)
            ending: RunEnding | None = None if monitor.lost_devices else monitor.result
            for name, summary in zip(names, ending.devices if ending else monitor.statuses, strict=True):
                summaries[name] = _added(summaries[name], summary)
            if ending is not None and not ending.left_out:
                load_weights(task.model, weights)
                return replace(ending, devices=tuple(summaries))

            gone = monitor.lost if ending is None else ending.left_out
            kept = [rank for rank in range(len(names)) if rank not in gone]
            workers = {rank: f"Worker {names[rank]} on {layout.devices[rank]}" for rank in gone}
            for rank, device in monitor.lost_devices.items():
                spares += [(names[rank], left)] if (left := layout.left_of(rank, device)) else []
            fates = "; ".join(f"{workers[rank]} {fate}" for rank, fate in gone.items())
            if not (kept or spares) and observer.error is None:
                advice = (
                    "Run again to resume." if task.checkpoints else "With checkpoint_dir=, a run can resume."
                )
                cause = "" if monitor.lost_devices else " If the machine ran out of memory, use fewer."
                observer.fail(Error(f"No worker is left. {fates}.{cause} {advice}"))
            if observer.error is not None:
                return replace(last_saved(task, checkpoints), devices=tuple(summaries))
            checkpoint = checkpoints.latest()
            start, step = (checkpoint.state, checkpoint.step) if checkpoint else ({}, 0)
            if not kept:
                name, layout = spares.pop()
                names = [name]
                warn(f"{fates}. The run goes on from step {step} on {layout.devices[0]}.")
                continue
            for rank, why in gone.items():
                if ending is None:
                    warn(f"{workers[rank]} {why}, and is dropped. The rest go on from step {step}.")
                else:
                    observer.console.say(f"Leaving out {layout.devices[rank]}: {why}.")
            layout = replace(layout.keeping(kept), optional=layout.optional and ending is None)
            names = [names[rank] for rank in kept]


def _imports(task: TrainingTask, layout: WorkerLayout) -> list[str]:
    """What the workers would each import anyway, for the fork server to import once."""
    modules = ["potluck.training.parallel.worker", "potluck.optim.adamw"]
    if not all(map(is_eager, layout.devices)):
        return [*modules, torch_private.DYNAMO, "potluck.training.replicas.compiled"]
    if task.settings.optimizer is not None or is_transformers_model(task.model):
        return [*modules, torch_private.DYNAMO]  # torch's own optimizers and transformers import it.
    return modules


def _added(earlier: DeviceSummary, later: DeviceSummary | None) -> DeviceSummary:
    if later is None:
        return earlier
    return replace(
        later,
        samples=earlier.samples + later.samples,
        computing=earlier.computing + later.computing,
        exchanging=earlier.exchanging + later.exchanging,
        waiting=earlier.waiting + later.waiting,
    )
