"""Run a language-model job for `potluck train` or `potluck peers train`, and print how it goes."""

import gc
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import typer

from potluck.cli.job_display import job_display
from potluck.cli.output import print_json
from potluck.distributed.interrupts import TERMINATIONS, deferred_interrupt
from potluck.recipes.options import JobOptions
from potluck.system.garbage import age_new_objects

_SELDOM = 100_000  # New objects between collections. Imports make a million, and hardly any is garbage.


def run_and_report(
    options: JobOptions,
    train: Callable[..., Any],
    *,
    as_json: bool,
    update_on_host: bool = False,
    changes: Callable[[Any], dict[str, Any]] = lambda job: {},
) -> Any:
    """Prepare, train, save and report. A stopped run exits with 128 plus the signal's number.

    `changes` gives further options for `train`, from the prepared job.
    """

    def run(job: Any) -> tuple[Any, Any, Any]:
        age_new_objects()
        preparing.close()
        display.begin(job, optimizer_kernels(job, update_on_host))
        with deferred_interrupt(*TERMINATIONS) as terminated:
            result = run_job(job, train, on_step=display.step, stop=terminated, **changes(job))
        summary = summarize(job, result, update_on_host)
        display.end(summary)
        return result, summary, terminated

    with job_display(sys.stderr if as_json else sys.stdout) as display, ExitStack() as preparing:
        preparing.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_SELDOM)
        from potluck.recipes.finetune import optimizer_kernels, run_job, summarize
        from potluck.recipes.job import with_job_that_fits

        result, summary, terminated = with_job_that_fits(options, display, run)
    if as_json:
        print_json(asdict(summary))
    if summary.stopped:
        raise typer.Exit(128 + (terminated.number or signal.SIGINT))
    return result


def plan_and_report(options: JobOptions, *, as_json: bool) -> None:
    """Show what the job would hold, how long it would take, and one sample. Nothing is written."""
    from potluck.recipes.finetune import optimizer_kernels, plan_job
    from potluck.recipes.job import with_job_that_fits

    def show(job: Any) -> dict[str, Any]:
        display.begin(job, optimizer_kernels(job))
        display.note(f"\n{(sample := job.samples.show(job.base.tokenizer))}\n")
        plan, steps = plan_job(job), job.schedule.steps
        display.plan(plan, steps)
        more = {"steps": steps, "seq_len": job.samples.seq_len, "sample": sample}
        return asdict(plan) | {"peak_bytes": plan.peak_bytes} | more

    with job_display(sys.stderr if as_json else sys.stdout) as display:
        facts = with_job_that_fits(options, display, show)
    if as_json:
        print_json(facts)
