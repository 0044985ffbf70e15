"""`potluck.train` beside a plain loop on one device, and beside DDP under torchrun on two workers."""

import copy
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from potluck import train
from potluck.bench.harness.processes import free_addresses, run_program
from potluck.bench.harness.rows import Row
from potluck.bench.harness.timing import take_turns
from potluck.bench.training import rivals
from potluck.bench.training.workloads import Stopwatch, adamw, workload
from potluck.training.parallel.layout import WorkerLayout

CASES = ("one-small", "one-lm", "two-small", "two-lm", "unequal")


class _Timing(NamedTuple):
    step: float  # milliseconds, over the last two thirds of the run
    start: float  # seconds from the call to the end of the first step
    optimizer: float  # MiB on the worker that holds most


@dataclass(frozen=True)
class _Trial:
    workload: str
    devices: list[str]
    steps: int
    slowdown: int = 1


def rows(case: str, devices: list[str], model: str, rounds: int, steps: int | None) -> Iterator[Row]:
    """Each round runs every side once, and each figure is the median of the rounds."""
    lm_steps = steps or (6 if devices[0] == "cpu" else 30)
    default = partial(_potluck, same_optimizer=False)
    row, ms = partial(Row, lower_is_better=True), "ms a step"
    if case in ("one-small", "one-lm"):
        name, count = ("small", steps or 1500) if case == "one-small" else (model, lm_steps)
        ours, theirs = _compare(_Trial(name, devices[:1], count), rounds, _potluck, _plain)
        yield row(f"one device, {name}", ms, ours.step, "plain loop", theirs.step, 1.03)
    elif case == "two-small":
        ours, own, theirs = _compare(_Trial("small", devices, steps or 900), rounds, _potluck, default, _ddp)
        yield row("two workers, small, same optimizer", ms, ours.step, "DDP", theirs.step, 1.0)
        yield row("call to first step, same optimizer", "s", ours.start, "torchrun", theirs.start, 0.7)
        yield row("call to first step, default optimizers", "s", own.start, "torchrun", theirs.start, 0.7)
    elif case == "two-lm":
        ours, own, theirs = _compare(_Trial(model, devices, lm_steps), rounds, _potluck, default, _ddp)
        yield row(f"two workers, {model}, same optimizer", ms, ours.step, "DDP", theirs.step, 1.0)
        name = f"two workers, {model}, default optimizers"
        yield row(name, ms, own.step, "DDP", theirs.step, 1 / 1.15)
        yield row(name, "MiB of state a worker", own.optimizer, "DDP", theirs.optimizer, 0.1)
    else:
        ours, theirs = _compare(_Trial("convolutional", devices, steps or 24, 3), rounds, _potluck, _ddp)
        yield row("two workers, one three times slower", ms, ours.step, "DDP", theirs.step, 1 / 1.7)


def _compare(trial: _Trial, rounds: int, *sides: Callable[[_Trial, Path], _Timing]) -> list[_Timing]:
    def once(side: Callable[[_Trial, Path], _Timing]) -> _Timing:
        with tempfile.TemporaryDirectory() as folder:
            return side(trial, Path(folder))

    timings = take_turns(*(partial(once, side) for side in sides), rounds=rounds)
    return [_Timing(*map(median, zip(*own, strict=True))) for own in timings]


def _timing(watch: Stopwatch, called: float, optimizer_bytes: int) -> _Timing:
    times = watch.times()
    settled = times[len(times) // 3 :]
    step = (settled[-1] - settled[0]) / (len(settled) - 1)
    return _Timing(step * 1e3, times[1] - called, optimizer_bytes / 2**20)


def _potluck(trial: _Trial, folder: Path, same_optimizer: bool = True) -> _Timing:
    work = workload(trial.workload, trial.devices[0] != "cpu")
    watch = Stopwatch(work.loss_fn, folder, trial.slowdown)
    called = time.time()
    result = train(
        work.model,
        work.data,
        watch,
        batch_size=work.batch_size,
        steps=trial.steps,
        devices=trial.devices,
        optimizer=adamw if same_optimizer else None,
        lr=None if same_optimizer else 1e-4,
        verbose=False,
    )
    return _timing(watch, called, max(part.optimizer_bytes for part in result.devices))


def _plain(trial: _Trial, folder: Path) -> _Timing:
    work = workload(trial.workload, trial.devices[0] != "cpu")
    watch = Stopwatch(work.loss_fn, folder)
    called = time.time()
    # Copied as potluck copies it: weights that still map their file would be paged in differently.
    model = copy.deepcopy(work.model).to(trial.devices[0])
    return _timing(watch, called, rivals.plain_loop(model, work, watch, trial.steps, trial.devices[0]))


def _ddp(trial: _Trial, folder: Path) -> _Timing:
    watch = Stopwatch(lambda model, batch: batch, folder)
    port = free_addresses(1)[0].partition(":")[2]
    threads = WorkerLayout(tuple(trial.devices)).threads(torch.get_num_threads())[0]  # as many as ours get
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={len(trial.devices)}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", rivals.__name__]
    command.append(json.dumps(vars(trial) | {"folder": str(folder)}))
    called = time.time()
    run_program(command, {"OMP_NUM_THREADS": str(threads)}, "DDP under torchrun failed.")
    return _timing(watch, called, int((folder / "bytes").read_text()))
