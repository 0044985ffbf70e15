"""A model that is cut into stages, beside one device: on two cores, and for an adapter on GPUs."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

import potluck
from potluck.backends.interface import InTurn, Lowering, Region, Replay
from potluck.backends.torch.cpu import CpuBackend
from potluck.bench.finetune.speeds import Setup, import_peft, jobs
from potluck.bench.finetune.trials import WARM_UP, Silent
from potluck.bench.generation.llama_cpp import write_model
from potluck.bench.harness.gauges import highest, in_use
from potluck.bench.harness.models import random_model
from potluck.bench.harness.processes import run_fresh, run_interleaved
from potluck.bench.harness.rows import Row
from potluck.bench.harness.timing import Call
from potluck.ir.ops import Value
from potluck.recipes.finetune import run_job
from potluck.recipes.job import prepare_job
from potluck.recipes.options import JobOptions
from potluck.training.planning.plan import TrainingPlan
from potluck.training.records import StepRecord

_MICRO_BATCHES, _SLOWER = 8, 3
_SMALL = {"num_hidden_layers": 16, "vocab_size": 2048}  # So that no one layer is much of a step.
_SAME_LOSS = 0.01  # Relative, in 16 bits.
_GIB = 1 << 30


class _Run(NamedTuple):
    speed: float  # Tokens a second.
    losses: list[float]
    plan: TrainingPlan


def _summed_up(records: Sequence[StepRecord], plan: TrainingPlan | None) -> _Run:
    assert plan, "a run that took a step has a plan"
    speed = statistics.median(record.count / record.duration for record in records[WARM_UP:])
    return _Run(speed, [record.loss for record in records], plan)


def cpu_rows(model: str, length: int, steps: int) -> Iterator[Row]:
    """All weights in fp32. One core runs the same micro-batches, eagerly or compiled, whichever is faster."""
    layouts: list[dict[str, Any]] = [
        {"devices": "cpu"},
        {"devices": "cpu", "memory": "1TiB"},
        {"replicas": "cpu+cpu"},
        {"replicas": "cpu+cpu", "shares": [_SLOWER, 1]},
    ]
    work = [partial(_on_cores, model, length, steps, layout) for layout in layouts]
    eager, compiled, equal, unequal = run_interleaved(work)
    alone, name = max(eager.speed, compiled.speed), f"two one-core stages, {_MICRO_BATCHES} micro-batches"
    row = partial(Row, unit="tokens/s", rival="one core", theirs=alone, device="cpu+cpu")
    yield row(name, ours=equal.speed, target=1.6, detail=equal.plan.notes[0])
    slower = f"the same, with one {_SLOWER} times slower"
    yield row(slower, ours=unequal.speed, target=1.05, detail=unequal.plan.notes[0])


def _on_cores(name: str, length: int, steps: int, layout: Mapping[str, Any], give_way: Call) -> _Run:
    torch.set_num_threads(2 if "replicas" in layout else 1)  # The stages divide them.
    model = random_model(name, torch.float32, "cpu", **_SMALL if name != "tiny" else {}).train()
    rows = torch.randint(model.config.vocab_size, (_MICRO_BATCHES, length))
    records: list[StepRecord] = []

    def on_step(record: StepRecord) -> None:
        records.append(record)
        give_way()

    with ExitStack() as stack:
        if "shares" in layout:
            backends = itertools.cycle([CpuBackend, _SlowCpu])
            stack.enter_context(
                mock.patch("potluck.compiler.planning.machine.open_backend", lambda _: next(backends)())
            )
        data = [{"input_ids": row, "labels": row} for row in rows]
        options = {"batch_size": _MICRO_BATCHES, "micro_batch_size": 1, "steps": steps, **layout}
        result = potluck.train(model, data, lr=1e-5, on_step=on_step, verbose=False, **options)
    return _summed_up(records, result.plan)


class _SlowCpu(CpuBackend):
    """It stands in for a slower core, by waiting after each split."""

    def bind(self, lowering: Lowering, regions: Mapping[Value, Region], scratch: Sequence[Region]) -> Replay:
        return _Slowed([super().bind(lowering, regions, scratch)])


class _Slowed(InTurn):
    def __call__(self) -> None:
        began = time.perf_counter()
        super().__call__()
        time.sleep((_SLOWER - 1) * (time.perf_counter() - began))


def adapter_rows(setup: Setup) -> Iterator[Row]:
    """`setup.devices` are the stages. The first of them also runs the job alone, with no limit."""
    name, stages = f"{setup.model} in stages", "+".join(setup.devices)
    with tempfile.TemporaryDirectory(prefix="potluck-") as root:
        job, _ = jobs(setup, Path(root))
        both = (
            replace(job, replicas=stages, out=Path(root) / "stages"),
            replace(job, devices=setup.devices[0], memory=None, out=Path(root) / "alone"),
        )
        write = partial(write_model, setup.model, Path(str(job.model)), mix="Q4_K_M")
        runs = [partial(_adapter, each) for each in both]
        (ours, peaks), (alone, _) = run_fresh([(run, {}) for run in runs], import_peft, write)
    row = partial(Row, device=stages)
    yield row(name, "tokens/s", ours.speed, setup.devices[0], alone.speed, detail=ours.plan.notes[0])
    apart = max(abs(mine / theirs - 1) for mine, theirs in zip(ours.losses, alone.losses, strict=True))
    close = apart < _SAME_LOSS
    yield row(f"{name}, loss apart from one device's", "%", 100 * apart, target="under 1", met=close)
    for stage, (peak, limit) in enumerate(zip(ours.plan.peak_bytes, ours.plan.limit_bytes, strict=True), 1):
        yield row(
            f"{name}, the plan's peak of stage {stage}", "GiB", peak / _GIB, "limit", limit / _GIB, 1.0, True
        )
    for device, peak in peaks.items():
        pairs = zip(setup.devices, ours.plan.peak_bytes, strict=True)
        planned = sum(size for own, size in pairs if own == device)
        yield row(f"{name}, memory on {device}", "GiB", peak / _GIB, "the plan", planned / _GIB, 1.0, True)


def _adapter(options: JobOptions) -> tuple[_Run, dict[str, int]]:
    """With the peak of each GPU that has a stage."""
    records: list[StepRecord] = []
    gpus = [device for device in dict.fromkeys((options.replicas or "cpu").split("+")) if device != "cpu"]
    with ExitStack() as stack:
        peaks = {device: stack.enter_context(highest(stack.enter_context(in_use(device)))) for device in gpus}
        job = stack.enter_context(prepare_job(options, Silent()))
        run = _summed_up(records, run_job(job, potluck.train, on_step=records.append).plan)
    return run, {device: peak[0] for device, peak in peaks.items()}
