"""Held-out loss under fp32 AdamW and under AdamW4bit's formats, from the same weights and batches."""

import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from potluck.bench.quality_data import Samples
from potluck.errors import Error
from potluck.recipes.job import best_precision
from potluck.recipes.schedule import Schedule, Scheduler, build_optimizer
from potluck.text.models import load_model
from potluck.text.samples import next_token_loss
from potluck.text.small_model import Shape, SmallTransformer
from potluck.training.samples import SampleStream

TOLERANCE = 0.02
SHAPE = Shape(vocabulary=10_000, width=384, hidden=1024, layers=4, heads=6)  # 10.9M parameters

_OPTIMIZERS = {"fp32": "adamw", "log": "adamw4bit", "classic": "adamw4bit-classic"}


@dataclass(frozen=True, kw_only=True)
class Study:
    model: str | Shape  # a pretrained model's name, or the shape of a new one
    samples: Samples
    device: str
    steps: int
    batch_size: int


@dataclass(frozen=True)
class Run:
    lr: float
    state: str  # "fp32", "log" or "classic"
    seed: int


@dataclass(frozen=True)
class Row:
    """One learning rate: for each kind of state, the held-out loss of each seed."""

    lr: float
    losses: dict[str, list[float]]

    def mean(self, state: str) -> float:
        return statistics.fmean(self.losses[state])

    def excess(self, state: str) -> float:
        return self.mean(state) - self.mean("fp32")

    @property
    def passed(self) -> bool:
        return abs(self.excess("log")) <= TOLERANCE


def compare(
    study: Study, rates: Sequence[float], seeds: int, *, jobs: int, on_run: Callable[[Run, float], None]
) -> list[Row]:
    """Train once for each rate, kind of state and seed, in `jobs` processes at a time."""
    runs = [Run(lr, state, seed) for lr in rates for state in _OPTIMIZERS for seed in range(seeds)]
    losses: dict[Run, float] = {}
    if jobs == 1:
        for run in runs:
            losses[run] = train_once(study, run)
            on_run(run, losses[run])
    else:
        threads = partial(torch.set_num_threads, max(1, torch.get_num_threads() // jobs))
        pool = ProcessPoolExecutor(min(jobs, len(runs)), multiprocessing.get_context("spawn"), threads)
        try:
            futures = {pool.submit(train_once, study, run): run for run in runs}
            for future in as_completed(futures):
                losses[futures[future]] = future.result()
                on_run(futures[future], future.result())
        except BrokenProcessPool:
            raise Error("A run's process died, most likely for want of memory. Lower --jobs.") from None
        finally:
            pool.shutdown(cancel_futures=True)
    return [
        Row(lr, {state: [losses[Run(lr, state, seed)] for seed in range(seeds)] for state in _OPTIMIZERS})
        for lr in rates
    ]


def default_jobs(study: Study) -> int:
    """One small model cannot keep a GPU busy, since Python launches its kernels more slowly than they run."""
    if study.device == "cpu" or isinstance(study.model, str):
        return 1
    return max(1, min(9, os.cpu_count() or 1, torch.cuda.mem_get_info(study.device)[0] // (3 << 30)))


def build_model(model: str | Shape, seed: int) -> nn.Module:
    return load_model(model) if isinstance(model, str) else SmallTransformer(model, seed=seed)


def train_once(study: Study, run: Run) -> float:
    """The held-out loss after one run. No step waits for the device, so that runs can share one."""
    device, samples = torch.device(study.device), study.samples
    model = build_model(study.model, run.seed).to(device).train()
    optimizer = build_optimizer(model.parameters(), name=_OPTIMIZERS[run.state], weight_decay=0.01)
    scheduler = Scheduler(optimizer, Schedule(run.lr, min(100, study.steps // 10), study.steps))
    inputs, targets = (torch.tensor(array, device=device) for array in (samples.inputs, samples.targets))
    bf16 = best_precision([study.device]) == "bf16"

    def loss(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            return next_token_loss(model, {"inputs": inputs[rows].long(), "targets": targets[rows].long()})

    training = range(samples.held_out, len(inputs))
    order = SampleStream(training, seed=run.seed).indices(range(study.steps * study.batch_size))
    torch.manual_seed(run.seed)  # for dropout
    for rows in torch.from_numpy(np.add(order, samples.held_out)).to(device).split(study.batch_size):
        total, count = loss(rows)
        (total / count).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        parts = [loss(rows) for rows in torch.arange(samples.held_out, device=device).split(study.batch_size)]
    return float(sum(total for total, _ in parts)) / float(sum(count for _, count in parts))
