"""`potluck.train`: check the arguments, find where to start, and hand the task to its workers."""

import os
import signal
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from potluck.devices.eager import is_eager
from potluck.devices.faults import lost_device
from potluck.devices.listing import DeviceRequest
from potluck.devices.sizes import memory_limits
from potluck.distributed.interrupts import TERMINATIONS, deferred_interrupt
from potluck.distributed.process_group import ProcessGroup
from potluck.errors import CaptureError, OutOfMemory
from potluck.training.checkpoint.folder import Checkpoints
from potluck.training.checkpoint.progress import Progress
from potluck.training.console import Console
from potluck.training.failures import DivergedAtOnce, release_frames, with_result
from potluck.training.loss import LossFn, resolve_loss_fn
from potluck.training.metrics import MetricsFn
from potluck.training.models import load_weights, moved_to, own_model
from potluck.training.observer import Observer
from potluck.training.parallel.choice import choose_layout, is_auto, is_count, names_replicas, replica_layout
from potluck.training.parallel.data_parallel import RunEnding, ending_at, last_saved
from potluck.training.parallel.inline import run_inline
from potluck.training.parallel.layout import WorkerLayout
from potluck.training.parallel.supervisor import run_workers
from potluck.training.parallel.torchrun import run_under_torchrun, under_torchrun
from potluck.training.planning.batching import EagerOutOfMemory
from potluck.training.planning.crowding import may_not_fit
from potluck.training.planning.host import check_workers, with_state_on_host
from potluck.training.planning.plan import JobDoesNotFit
from potluck.training.randomness import preserved_randomness
from potluck.training.reading.loaders import resolve_data
from potluck.training.records import Result, StepRecord
from potluck.training.settings import Parameters, real_number
from potluck.training.task import TrainingTask


def train(
    model: nn.Module | Callable[[], nn.Module],
    data: Any,
    loss_fn: LossFn | None = None,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    devices: DeviceRequest = "auto",
    replicas: str | Sequence[DeviceRequest] | None = None,
    shares: Sequence[Any] | str = "auto",
    lr: float | None = None,
    optimizer: Callable[[Parameters], Optimizer] | None = None,
    scheduler: Callable[[Optimizer], LRScheduler] | None = None,
    max_norm: float | None = None,
    shuffle: bool | None = None,
    seed: int = 0,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    micro_batch_size: int | None = None,
    precision: str | None = None,
    memory: int | str | Sequence[Any] | None = None,
    recompute: bool | str = "auto",
    eval_data: Any = None,
    eval_every: int | None = None,
    eval_first: bool = False,
    metrics: MetricsFn | None = None,
    patience: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    on_step: Callable[[StepRecord], object] | None = None,
    stop: threading.Event | None = None,
    worker_timeout: float = 120.0,
    verbose: bool | int = True,
) -> Result:
    """Train a copy of `model`. Any devices and shares make the update that one device makes.

    >>> from torch.nn.functional import mse_loss
    >>> data = [(torch.tensor([x / 8]), torch.tensor([x / 4])) for x in range(8)]
    >>> result = train(
    ...     lambda: nn.Linear(1, 1), data, lambda model, batch: mse_loss(model(batch[0]), batch[1]),
    ...     batch_size=4, steps=200, lr=0.05, devices="cpu", verbose=False,
    ... )
    >>> round(result.params["weight"].item(), 1)
    2.0

    Args:
        model: A module, which is left untouched, or a function that builds one.
        data: Anything with `len()` and `[i]`, an `IterableDataset`, or a `DataLoader` over either.
        loss_fn: `loss_fn(model, batch)` gives the mean over the batch's samples, or `(total, count)`.
            It may be left out for a transformers model, whose labels are then counted.
        batch_size: Samples in a step, over all devices together. By default a `DataLoader`'s, or 32.
        steps: How long to train. Give either this or `epochs`.
        epochs: Passes over the data. The last step may be short.
        devices: "auto", a count, or ids such as "cuda:0,vulkan:1,cpu". Each mention is a worker. If
            whole copies of the model do not fit, devices share one, as with `replicas`.
        replicas: In place of `devices`: [["cuda:0", "vulkan:1"], ["cuda:1"]], or "cuda:0+vulkan:1,cuda:1".
            Each list is a worker, whose copy of the model is cut into a stage for each device.
            Under torchrun, if there are as many devices as processes, each process runs one stage.
        shares: The ratio in which the workers divide a batch, or "auto" to follow their speeds.
            Nested as `replicas` is, they are the stages' speeds.
        lr: The rate of the default optimizer, `AdamW4bit` at 1e-3.
        optimizer: A function from the trainable parameters, in model order, to an optimizer. The list has a
            method `named_parameters()`, to choose groups by name.
        scheduler: A function from the optimizer to a scheduler, which is stepped once a step.
            `ReduceLROnPlateau` is stepped at every `eval_every`, or without that at every epoch's end.
        max_norm: Clip the whole batch's gradient to this norm.
        shuffle: Give each epoch its own order. The default, unless a `DataLoader` does not. Not for streams.
        seed: Decides the order of samples, dropout, and the weights that a function builds.
        collate_fn: Makes a micro-batch from a list of samples.
        micro_batch_size: The most samples that a worker runs at once.
        precision: "bf16" for autocast.
        memory: A limit such as "7GiB" on weights, gradients, optimizer state and activations, for every
            device or for each. By default, what is free. It decides the micro-batch and the recomputation.
        recompute: Whether to compute activations again in place of keeping them. "auto" does as little of
            that as will fit, and True as much as helps.
        eval_data: A data set, or a dict of named ones, evaluated after the last step.
        eval_every: Evaluate also every this many steps.
        eval_first: Evaluate also before the first step.
        metrics: `metrics(model, batch)` gives `{name: a mean, or (total, count)}`, over each evaluated set.
        patience: End after this many evaluations without a lower loss on the first set, and return the best
            weights. Without `eval_every`, each epoch ends with an evaluation.
        checkpoint_dir: Where to save. A folder that has a checkpoint resumes, on any devices.
        checkpoint_every: Steps between checkpoints. By default, a minute or more.
        on_step: Called in this process with each step's record, before the next step.
        stop: Once set, the run saves and returns.
        worker_timeout: Seconds without progress after which a worker is taken for frozen, and dropped.
        verbose: False for silence, or a number to print every that many steps.

    Whatever ends the run early, an error or Ctrl-C, is raised once the last good step is saved. Its `result`
    attribute holds the result so far.
    """
    options = dict(
        batch_size=batch_size,
        steps=steps,
        epochs=epochs,
        lr=lr,
        optimizer=optimizer,
        scheduler=scheduler,
        max_norm=max_norm,
        shuffle=shuffle,
        seed=seed,
        collate_fn=collate_fn,
        micro_batch_size=micro_batch_size,
        precision=precision,
        memory=memory,
        recompute=recompute,
        eval_data=eval_data,
        eval_every=eval_every,
        eval_first=eval_first,
        metrics=metrics,
        patience=patience,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=checkpoint_every,
    )
    data, settings, readers = resolve_data(data, options)
    if not real_number("worker_timeout", worker_timeout) > 0:
        raise ValueError(f"worker_timeout must be above 0 seconds, not {worker_timeout}.")
    named = names_replicas(replicas, devices)
    observer = Observer(on_step, stop, Console(verbose))
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        owned = own_model(model, settings.seed)
        layout = replica_layout(replicas, shares, memory) if named and not under_torchrun() else None
        if not (named or under_torchrun()):
            layout = choose_layout(devices, shares, observer.console.say, owned)
        checkpoints = None if checkpoint_dir is None else Checkpoints(checkpoint_dir)
        task = TrainingTask(
            owned, data, resolve_loss_fn(owned, loss_fn), settings, checkpoints, None, readers
        )
        if layout is not None and not named:
            try:
                layout = _that_fits(task, layout, observer.console.announce)
            except OutOfMemory as refusal:  # It is raised below, with the result so far.
                observer.fail(refusal)
        interrupted = stack.enter_context(deferred_interrupt(signal.SIGINT))
        terminated = stack.enter_context(deferred_interrupt(*TERMINATIONS if checkpoints else ()))
        observer.stops += [interrupted, terminated]
        if checkpoints is not None and layout is not None:
            stack.enter_context(checkpoints.claimed())

        def attempt(task: TrainingTask, layout: WorkerLayout | None) -> tuple[RunEnding, int]:
            if layout is None:
                return run_under_torchrun(
                    task, devices, shares, observer, worker_timeout, replicas if named else None
                )
            layout = replace(layout, limits=layout.limits or (*memory_limits(memory, len(layout.devices)),))
            return _run_here(task, layout, observer, worker_timeout)

        def afresh() -> TrainingTask:
            return replace(task, model=own_model(model, settings.seed))

        ending, first = attempt(task, layout)
        error = observer.error or ending.error
        chosen = layout and (is_auto(devices) or is_count(devices)) and not all(map(is_eager, layout.devices))
        if isinstance(error, CaptureError) and chosen and not named:
            layout = choose_layout(devices, shares, observer.console.say, obstacle=str(error).rstrip("."))
            task, observer.error = afresh(), None
            ending, first = attempt(task, layout)
        elif isinstance(error, DivergedAtOnce) and checkpoints and first > 0:
            warnings.warn(
                f"The checkpoint of step {first} gives a loss that is not finite. It is set aside, and the "
                "run goes on from the one before, or else from the start.",
                stacklevel=2,
            )
            checkpoints.set_aside(first, "diverged")
            task, observer.error = afresh(), None
            ending, first = attempt(task, layout)
        error = observer.error or ending.error
        in_torch = layout and all(map(is_eager, layout.devices))
        if in_torch and isinstance(error, CaptureError):
            warnings.warn(
                f"The model runs eagerly, and potluck computes nothing again. {error}", stacklevel=2
            )
            task, observer.error = replace(afresh(), settings=replace(settings, compiled=False)), None
            ending, first = attempt(task, layout)
        elif in_torch and isinstance(error, EagerOutOfMemory) and (checkpoints or not ending.progress.step):
            observer.console.say("The job does not fit as it runs eagerly, so it is compiled.")
            release_frames(error)
            task, observer.error = replace(afresh(), settings=replace(settings, compiled=True)), None
            ending, again = attempt(task, layout)
            later = observer.error or ending.error
            if later and ending.progress.step == again and not isinstance(later, JobDoesNotFit):
                observer.error = error  # The first failure is the one to mend.
        while error := observer.error or ending.error:
            if (lost := lost_device(error)) and layout and (left := layout.left_of(0, lost.device)):
                if not checkpoints:
                    error.add_note(f"With checkpoint_dir=, the run would go on with {left.devices[0]}.")
                    break
                warnings.warn(
                    f"{lost.cause}. The run goes on from step {ending.progress.step} on {left.devices[0]}.",
                    stacklevel=2,
                )
                layout, changed = left, task.settings
            elif (checkpoints or not ending.progress.step) and (
                lighter := with_state_on_host(error, task.model, task.settings)
            ):
                changed = lighter
            else:
                break
            release_frames(error)
            task, observer.error = replace(afresh(), settings=changed), None
            ending, _ = attempt(task, layout)
        if (observer.error or ending.error) and not ending.progress.step:
            task = afresh()
        moved_to(task.model, "cpu").eval()
        best = ending.progress.best if patience else None
        if best and best.weights:  # Worker processes send back the best ones as the model's own.
            load_weights(task.model, best.weights)
    last, _ = ending.progress.horizon(settings, len(data))
    if first > last:
        warnings.warn(
            f"The checkpoint is at step {first}, past the end that was asked for. It is returned as it is.",
            stacklevel=2,
        )
    if ending.error is not None:
        observer.fail(ending.error)
    if observer.error is None:
        with observer.catching():
            observer.console.summary(ending.devices)
            if best:
                observer.console.say(f"Keeping step {best.step}, whose held-out loss is {best.loss:.4f}.")
    result = Result(
        model=task.model,
        loss_history=ending.progress.losses,
        eval_history=ending.progress.evaluations,
        optimizer_bytes=ending.optimizer_bytes,
        stopped=ending.stopped,
        resumed_from=first,
        devices=ending.devices,
        plan=ending.plan,
        best_step=best.step if best else None,
    )
    if interrupted.is_set():
        observer.fail(KeyboardInterrupt())
    if terminated.is_set():
        observer.fail(SystemExit(128 + terminated.number))
    if observer.error is not None:
        raise with_result(observer.error, result)
    return result


def _that_fits(task: TrainingTask, whole: WorkerLayout, say: Callable[[str], None]) -> WorkerLayout:
    """Where no layout fits, the workers' own plans say what is missing."""
    whole = replace(whole, limits=tuple(memory_limits(task.settings.memory, len(whole.devices))))
    if not may_not_fit(task, whole):
        return whole
    from potluck.training.stages.choice import fastest_layout  # Importing the compiler takes seconds.

    with torch.enable_grad(), preserved_randomness():
        planned = fastest_layout(task, whole, say, roughly=True)
    return planned.layout if planned else whole


def _run_here(
    task: TrainingTask, layout: WorkerLayout, observer: Observer, timeout: float
) -> tuple[RunEnding, int]:
    """How the run ended, and the step that it began from. The task's model is trained in place."""
    start = task.saved_state()
    progress = Progress.of(start)
    if start:
        observer.console.say(f"Resuming from step {progress.step}.")
    unfinished = progress.step < progress.horizon(task.settings, len(task.data))[0]
    if not unfinished or observer.stop_requested():
        task.note_data(progress)
        return ending_at(task, start), progress.step
    if len(layout.devices) > 1:
        with observer.catching():
            check_workers(task.model, layout)
        if observer.error is not None:
            return ending_at(task, start), progress.step
        return run_workers(task, layout, start, observer, timeout), progress.step
    with observer.catching():
        return run_inline(task, layout, ProcessGroup(), start, observer), progress.step
    return last_saved(task, task.checkpoints), progress.step
