"""The device memory that one context of a Q4_K_M file takes, beside llama.cpp's."""

import gc
from collections.abc import Iterator
from functools import partial

from potluck import load, schedule
from potluck.bench.generation.trials import Request, Trial, speed_of
from potluck.bench.harness.gauges import highest, in_use
from potluck.bench.harness.processes import run_fresh
from potluck.bench.harness.rows import Row
from potluck.bench.harness.timing import medians


def rows(trial: Trial, context: int, theirs: int, their_speed: float) -> Iterator[Row]:
    """potluck takes larger chunks of a prompt where there is room, so it keeps to `theirs`, in bytes."""
    ((ours, speed),) = run_fresh([(partial(_within, trial, context, theirs), {})], gc.collect)
    row, name = partial(Row, rival="llama.cpp", device=trial.device), f"{trial.model}, {context:,} tokens"
    if ours:  # Some drivers report no usage.
        yield row(
            f"{name}, memory", "MiB", ours / 2**20, theirs=theirs / 2**20, target=1, lower_is_better=True
        )
    yield row(f"{name}, a prompt in that memory", "tokens/s", speed, theirs=their_speed)


def _within(trial: Trial, context: int, limit: int) -> tuple[int, float]:
    model = load(trial.file())[0]
    model.generation_config.eos_token_id = None
    with (
        in_use(trial.device) as used,
        highest(used) as peak,
        schedule(model, devices=trial.device, memory=limit, max_batch=1, max_length=context) as program,
    ):
        speed_of(program, Request(context - 4, 4), "cpu")
        (speed,) = medians(partial(speed_of, program, Request(context - 1), "cpu"), rounds=trial.rounds)
    return peak[0], speed
