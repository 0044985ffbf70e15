"""`potluck.train` beside a plain loop on one device, and beside DDP under torchrun on two workers."""

import copy
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import torch

from potluck.bench.train_peer import plain_loop
from potluck.bench.train_workloads import Stopwatch, adamw, workload
from potluck.errors import Error
from potluck.training.api import train
from potluck.training.parallel.layout import WorkerLayout

CASES = ("one-small", "one-lm", "two-small", "two-lm", "unequal")


@dataclass(frozen=True)
class Row:
    case: str
    peer: str
    unit: str
    ours: float
    theirs: float
    target: float  # the most that `ratio` should be

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


@dataclass(frozen=True)
class _Timing:
    step: float  # milliseconds, over the last two thirds of the run
    start: float  # seconds from the call to the end of the first step
    optimizer: float  # MiB on the worker that holds most


@dataclass(frozen=True)
class _Trial:
    workload: str
    devices: list[str]
    steps: int
    slowdown: int = 1


def run(case: str, devices: list[str], model: str, rounds: int, steps: int | None = None) -> Iterator[Row]:
    """A case's rows. Each round runs every side once, and each figure is the median of the rounds."""
    lm_steps = steps or (6 if devices[0] == "cpu" else 30)
    default = partial(_potluck, same_optimizer=False)
    if case in ("one-small", "one-lm"):
        name, count = ("small", steps or 1500) if case == "one-small" else (model, lm_steps)
        ours, theirs = _compare(_Trial(name, devices[:1], count), rounds, _potluck, _plain)
        yield Row(f"one device, {name}", "plain loop", "ms a step", ours.step, theirs.step, 1.03)
    elif case == "two-small":
        trial = _Trial("small", devices, steps or 900)
        ours, own, theirs = _compare(trial, rounds, _potluck, default, _ddp)
        yield Row("two workers, small, same optimizer", "DDP", "ms a step", ours.step, theirs.step, 1.0)
        yield Row("call to first step, same optimizer", "torchrun", "s", ours.start, theirs.start, 0.7)
        yield Row("call to first step, default optimizers", "torchrun", "s", own.start, theirs.start, 0.7)
    elif case == "two-lm":
        ours, own, theirs = _compare(_Trial(model, devices, lm_steps), rounds, _potluck, default, _ddp)
        yield Row(f"two workers, {model}, same optimizer", "DDP", "ms a step", ours.step, theirs.step, 1.0)
        name = f"two workers, {model}, default optimizers"
        yield Row(name, "DDP", "ms a step", own.step, theirs.step, 1 / 1.15)
        yield Row(name, "DDP", "MiB of state a worker", own.optimizer, theirs.optimizer, 0.1)
    else:
        ours, theirs = _compare(_Trial("convolutional", devices, steps or 24, 3), rounds, _potluck, _ddp)
        yield Row("two workers, one three times slower", "DDP", "ms a step", ours.step, theirs.step, 1 / 1.7)


def _compare(trial: _Trial, rounds: int, *sides: Callable[[_Trial, Path], _Timing]) -> list[_Timing]:
    timings: list[list[_Timing]] = [[] for _ in sides]
    for number in range(rounds):
        for index in range(len(sides))[:: -1 if number % 2 else 1]:
            with tempfile.TemporaryDirectory() as folder:
                timings[index].append(sides[index](trial, Path(folder)))
    return [
        _Timing(*map(median, zip(*((t.step, t.start, t.optimizer) for t in side), strict=True)))
        for side in timings
    ]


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
    return _timing(watch, called, plain_loop(model, work, watch, trial.steps, trial.devices[0]))


def _ddp(trial: _Trial, folder: Path) -> _Timing:
    watch = Stopwatch(lambda model, batch: batch, folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    threads = WorkerLayout(tuple(trial.devices)).threads(torch.get_num_threads())[0]  # as many as ours get
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={len(trial.devices)}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "potluck.bench.train_peer"]
    called = time.time()
    ended = subprocess.run(
        [*command, json.dumps(vars(trial) | {"folder": str(folder)})],
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        capture_output=True,
        text=True,
    )
    if ended.returncode:
        raise Error(f"DDP under torchrun failed:\n{ended.stderr[-4000:]}")
    return _timing(watch, called, int((folder / "bytes").read_text()))
