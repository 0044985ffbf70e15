"""One job of `potluck train`, with its speed and its memory."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import psutil

import potluck
from potluck.bench.harness.gauges import anonymous, highest, in_use
from potluck.devices.sizes import format_size
from potluck.errors import Error
from potluck.recipes.finetune import run_job
from potluck.recipes.job import prepare_job
from potluck.recipes.options import JobOptions, flag
from potluck.training.planning.plan import TrainingPlan
from potluck.training.records import StepRecord

WARM_UP = 2  # Steps that do not count. The first compiles, and CUDA records its graph after it.
_AROUND = 4  # Tokens that are predicted beside a text's own: the bytes of its first space, and its end.
_POLL = 0.01  # Seconds.


class Measured(NamedTuple):
    speed: float  # Tokens a second.
    peak: int  # Bytes on the device, without the driver's own.
    planned: int = 0
    detail: str = ""


class Silent:
    def note(self, text: str) -> None: ...

    def tokenizing(self, done: int, total: int) -> None: ...


def measure(options: JobOptions) -> Measured:
    """In a process of its own, on one device."""

    def train(on_step: Callable[[StepRecord], None]) -> TrainingPlan | None:
        with prepare_job(options, Silent()) as job:
            return run_job(job, potluck.train, on_step=on_step).plan

    return measure_training(options.devices, train)


def measure_training(
    device: str, train: Callable[[Callable[[StepRecord], None]], TrainingPlan | None]
) -> Measured:
    """`train` takes `on_step`, and gives the plan that ran."""
    records: list[StepRecord] = []
    with in_use(device) as used, highest(used) as peak:
        plan = train(records.append)
    assert plan, "a job on one device has a plan"
    timed = records[WARM_UP:]
    speed = sum(record.count for record in timed) / sum(record.duration for record in timed)
    detail = f"micro-batches of {plan.micro_batch_size[0]}, {plan.recomputed[0]:.0%} recomputed"
    if plan.streamed_bytes[0]:
        detail += f", {format_size(plan.streamed_bytes[0])} streamed"
    return Measured(speed, peak[0], plan.peak_bytes[0], detail)


def time_command(options: JobOptions) -> tuple[float, int]:
    """Seconds from the command to its first step, and its peak of host memory beyond mapped files."""
    assert options.out
    command, metrics = [sys.executable, "-m", "potluck", "train"], options.out / "metrics.jsonl"
    for field in fields(options):
        if (value := getattr(options, field.name)) != field.default:
            command += [flag(field.name), str(value)]
    with tempfile.TemporaryFile() as output:
        start, seconds = time.perf_counter(), None
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        with process, highest(lambda: anonymous(process)) as peak:
            while process.poll() is None or seconds is None:
                if seconds is None and metrics.exists() and metrics.stat().st_size:
                    seconds = time.perf_counter() - start
                if process.returncode:
                    break
                time.sleep(_POLL)
        if process.returncode or seconds is None:
            output.seek(0)
            raise Error(f"`{' '.join(command)}` failed:\n{output.read().decode(errors='replace')[-2000:]}")
    return seconds, peak[0]


def write_text(path: Path, tokens: int) -> None:
    """With just so many tokens to predict, so that no short row is left over. Each letter is a token."""
    path.write_text(("abcdefg" * (tokens // 7 + 1))[: tokens - _AROUND])
