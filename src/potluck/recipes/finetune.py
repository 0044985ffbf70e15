"""Run a prepared job: train, log each step, and leave a model that transformers opens."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from potluck.data.samples import next_token_loss
from potluck.devices.eager import is_eager
from potluck.errors import Error, OutOfMemory
from potluck.models.small_model import SmallTransformer
from potluck.optim.kernels.choice import kernel_name
from potluck.recipes import demo, held_out
from potluck.recipes.job import Job
from potluck.recipes.memory import as_flags, remedies_as_flags
from potluck.recipes.metrics import Board, MetricsFile
from potluck.recipes.options import flag
from potluck.recipes.plot import plot_records
from potluck.recipes.survey import SHADER
from potluck.training.failures import Diverged
from potluck.training.planning.api import plan_training
from potluck.training.planning.plan import TrainingPlan
from potluck.training.records import Result, StepRecord
from potluck.waiting import waiting_for

_FIXED = ("seq_len", "lora", "quantize")  # The remedies for memory that a resumed run cannot take.


@dataclass(frozen=True, kw_only=True)
class JobSummary:
    """How a job ended. Losses are in nats a token."""

    steps: int  # in all, with those of the runs that this one resumed
    resumed_from: int
    stopped: bool
    best_step: int | None  # the one that --patience kept
    loss: float | None
    held_out_before: float | None
    held_out_loss: float | None
    optimizer_bytes: int
    fp32_adamw_bytes: int
    kernels: dict[str, str]
    out: str | None
    adapter: bool  # whether that is what `out` holds
    sample: str | None


def optimizer_kernels(job: Job, update_on_host: bool = False) -> dict[str, str]:
    """Which implementation of the optimizer each device uses.

    `update_on_host` says that a Vulkan device's weights are updated on the CPU, as they are among peers.
    """
    fused = job.options.optimizer == "adamw"

    def name(device: str) -> str:
        if not is_eager(device):
            return f"{name('cpu')} host" if fused or update_on_host else SHADER
        return "torch's fused" if fused else kernel_name(torch.device(device))

    return {device: name(device) for device in job.devices}


def plan_job(job: Job) -> TrainingPlan:
    with remedies_as_flags(), waiting_for("planning"):
        plan = plan_training(job.base.model, job.data, next_token_loss, **job.train_options())
    return replace(plan, notes=list(map(as_flags, plan.notes)))


def run_job(
    job: Job, train: Callable[..., Result], *, on_step: Callable[[StepRecord], None], **changes: Any
) -> Result:
    """Call `train` as `potluck.train` is called, with `changes` to the job's options, and keep the results.

    After Ctrl-C the result so far is kept and returned too, with `stopped` set. After an error it is
    kept, unless the loss had diverged, and the error is raised.
    """
    metrics = MetricsFile(job.folder.path / "metrics.jsonl") if job.folder else None
    board = Board(job.folder.path / "tensorboard") if job.folder and job.options.tensorboard else None

    def record(step: StepRecord) -> None:
        if metrics:
            row = metrics.append(step)
            if board:
                board.append(row)
        on_step(step)

    options = job.train_options() | {"on_step": record, "verbose": False} | changes
    try:
        with remedies_as_flags():
            result = train(job.base.model, job.data, next_token_loss, **options)
    except BaseException as error:
        if not hasattr(error, "result"):
            raise
        result = (
            error.result[0] if isinstance(error.result, list) else error.result
        )  # A simulation has several.
        if isinstance(error, OutOfMemory) and not hasattr(error, "remedies") and not result.loss_history:
            plan_job(job)  # An eager worker makes no plan, and a plan's error says what would fit.
        fixed = [flag(name) for name in getattr(error, "remedies", ()) if name in _FIXED]
        if fixed and job.folder and job.folder.has_checkpoint:
            error.args = (f"{error} This run has begun, so {' or '.join(fixed)} would need a new --out.",)
        if not isinstance(error, KeyboardInterrupt):
            if (
                job.folder
                and not isinstance(error, Diverged)
                and len(result.loss_history) > result.resumed_from
            ):
                with suppress(Error):  # The first error says more.
                    _keep(job, result, metrics)
                    step = _kept_step(result)
                    warnings.warn(f"The model of step {step} is saved in {job.folder.path}.", stacklevel=2)
            raise
    finally:
        if board:
            board.close()
    _keep(job, result, metrics)
    for part in (part for part in result.devices if part.fallbacks):
        lacking = ", ".join(part.fallbacks)
        warnings.warn(f"{part.device} lacks these, so they ran on the CPU: {lacking}.", stacklevel=2)
    return result


def _keep(job: Job, result: Result, metrics: MetricsFile | None) -> None:
    if job.folder and metrics and result.loss_history:
        metrics.keep_until(len(result.loss_history))
        (job.folder.path / held_out.FILE).unlink(
            missing_ok=True
        )  # Its losses are of the model that was there.
        job.folder.install(lambda staging: _save(job, result.model, staging))
        if examples := job.samples.eval_examples:
            rounded = job.options.save_dtype not in (None, "fp32")
            after = None if rounded else _held_out_at(result, _kept_step(result))
            job.folder.install(held_out.HeldOut.of(examples, _held_out_at(result, 0), after).write)
        if job.options.plot:
            start = {"step": 0, "eval_loss": _held_out_at(result, 0)}
            job.folder.install(
                lambda staging: plot_records({"": [start, *metrics.read()]}, staging / "loss.png")
            )


def summarize(job: Job, result: Result, update_on_host: bool = False) -> JobSummary:
    sample = None
    if isinstance(result.model, SmallTransformer) and not result.stopped:
        tokenizer, prompt = job.base.tokenizer, job.data.store[0][0][:12].tolist()
        tokens = demo.continue_tokens(result.model, prompt, end=tokenizer.end[0], seed=job.options.seed)
        sample = tokenizer.decode(tokens)
    last = result.eval_history[-1].step if result.eval_history else 0
    return JobSummary(
        steps=len(result.loss_history),
        resumed_from=result.resumed_from,
        stopped=result.stopped,
        best_step=result.best_step,
        loss=result.loss_history[-1] if result.loss_history else None,
        held_out_before=_held_out_at(result, 0),
        held_out_loss=_held_out_at(result, result.best_step if result.best_step is not None else last),
        optimizer_bytes=result.optimizer_bytes,
        fp32_adamw_bytes=8 * sum(p.numel() for p in result.model.parameters() if p.requires_grad),
        kernels=optimizer_kernels(job, update_on_host),
        out=str(job.folder.path) if job.folder and result.loss_history else None,
        adapter=job.base.lora is not None,
        sample=sample,
    )


def _kept_step(result: Result) -> int:
    return len(result.loss_history) if result.best_step is None else result.best_step


def _held_out_at(result: Result, step: int) -> float | None:
    return next((record.loss for record in result.eval_history if record.step == step), None)


def _save(job: Job, model: nn.Module, folder: Path) -> None:
    tokenizer = job.base.tokenizer
    job.base.save(model, folder, tokenizer.end + (tokenizer.end_of_turn() if job.has_chats else []))
    tokenizer.save(folder, chat=job.has_chats)
