"""A language-model job as it runs: a live bar on a terminal, plain lines in a pipe."""

import math
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from potluck.cli.output import printable
from potluck.devices.sizes import format_size
from potluck.system.terminal import quote
from potluck.waiting import waits_shown_by

if TYPE_CHECKING:
    from potluck.recipes.finetune import JobSummary
    from potluck.recipes.job import Job
    from potluck.training.planning.plan import TrainingPlan
    from potluck.training.records import StepRecord

_QUIET = 10.0  # seconds after which a pipe gets another line of progress
_OPTIMIZERS = {"adamw4bit": "AdamW4bit", "adamw4bit-classic": "AdamW4bit, classic format", "adamw": "AdamW"}


class JobDisplay:
    def __init__(self, stream: TextIO, live: Live | None) -> None:
        self._stream, self._live = stream, live
        self._last_line = time.monotonic()
        self._recent: deque[tuple[float, StepRecord]] = deque(maxlen=50)  # each with the time it came
        self._tokenizing = False
        self._bar: list[RenderableType] = []
        self._wait: list[RenderableType] = []

    def note(self, text: str) -> None:
        self._last_line = time.monotonic()
        if self._live:
            self._live.console.print(Text(printable(text)), soft_wrap=True)
        else:
            print(printable(text), file=self._stream, flush=True)

    def warn(self, message: object, *_: object, **__: object) -> None:
        with suppress(OSError):  # as Python's own: a closed terminal must not make a warning fatal
            self.note(f"Warning: {message}")

    def waiting(self, note: str) -> None:
        """Show under the bar what a long wait is for."""
        self._wait = [Text(printable(note), style="dim")] if note else []
        self._redraw()

    def tokenizing(self, done: int, total: int) -> None:
        if not (self._live or self._tokenizing):  # A pipe's wait counts from here.
            self._tokenizing, self._last_line = True, time.monotonic()
        if self._live and (done == total or time.monotonic() - self._last_line > 0.2):
            self._last_line = time.monotonic()
            self._show("Tokenizing", done, total, f"{done / total:.0%}")
        elif time.monotonic() - self._last_line > _QUIET:
            self.note(f"Tokenizing: {done / total:.0%}")

    def begin(self, job: "Job", kernels: dict[str, str]) -> None:
        parameters = sum(parameter.numel() for parameter in job.base.model.parameters())
        held_out = f"{len(job.samples.eval_examples):,}" if job.samples.eval_examples else "none"
        unit = ("sample" if job.data is job.samples.examples else "row") + "s" * (job.batch_size > 1)
        used = ", ".join(f"{kernel} kernel on {device}" for device, kernel in kernels.items())
        trained = sum(each.numel() for each in job.base.model.parameters() if each.requires_grad)
        self.note(f"Model:     {job.base.name}, {parameters - trained * bool(job.base.lora):,} parameters")
        if job.base.lora:
            self.note(f"Adapter:   {job.base.lora}, {trained:,} parameters")
        self.note(
            f"Data:      {job.sources.name}, {job.data.store.tokens:,} tokens; "
            f"{len(job.samples.examples):,} samples to train on, {held_out} held out"
        )
        for files in job.sources.files_read():
            self.note(f"           read {files}")
        self.note(
            f"Training:  {_steps(job.schedule.steps)} of {job.batch_size} {unit}, up to "
            f"{job.samples.seq_len} tokens each, in {job.precision} on {', '.join(job.devices)}"
        )
        self.note(f"Optimizer: {_OPTIMIZERS[job.options.optimizer]}, peak rate {job.schedule.peak:g}, {used}")
        self._show("Starting", 0, None, "")

    def plan(self, plan: "TrainingPlan", steps: int) -> None:
        self._bar = []
        self._redraw(now=True)
        self.note(str(plan))
        if plan.seconds:
            self.note(
                f"The {_steps(steps)} would take about {_clock(steps * plan.seconds)}, without evaluations."
            )

    def step(self, record: "StepRecord") -> None:
        first = not self._recent
        if first and record.step > 1:
            self.note(f"Resumed from step {record.step - 1}.")
        self._recent.append((time.monotonic(), record))
        position = f"step {record.step:>{len(str(record.steps))}}/{record.steps}"
        status = f"loss {record.loss:.3f}  {self._speed():,.0f} tokens/s  {_clock(self._left())} left"
        self._show(position, record.step, record.steps, status)
        if record.evaluation:
            shown = f"loss {record.loss:.3f}" if self._live else status
            self.note(f"{position}  {shown}  held-out loss {record.evaluation.loss:.3f}")
        elif not self._live and (first or record.step == record.steps or self._is_due()):
            self.note(f"{position}  {status}")

    def end(self, summary: "JobSummary") -> None:
        self._bar = []
        self._redraw(now=True)
        if summary.stopped:
            resume = " Run the same command to resume." if summary.out else ""
            best = summary.best_step
            kept = "" if best in (None, summary.steps) else f", and kept step {best}, the best held out"
            self.note(f"Stopped after step {summary.steps}{kept}.{resume}")
        elif summary.best_step == 0:
            self.note(
                f"Ended after step {summary.steps}. No evaluation was better than the one before training, "
                "so what is kept is untrained. Lower --lr, or raise --patience."
            )
        elif summary.best_step is not None:
            self.note(
                f"Ended after step {summary.steps}, and kept step {summary.best_step}, the best held out."
            )
        elif summary.resumed_from == summary.steps:
            self.note(f"Already trained for {_steps(summary.steps)}. Raise --steps or --epochs to go on.")
        if summary.held_out_loss is not None and not summary.stopped:
            before = summary.held_out_before
            since = "" if before is None else f", from {before:.3f} before training"
            perplexity = math.exp(min(summary.held_out_loss, 700))
            self.note(f"Held-out loss: {summary.held_out_loss:.3f} (perplexity {perplexity:,.2f}){since}")
        if summary.optimizer_bytes:
            self.note(
                f"Optimizer memory: {format_size(summary.optimizer_bytes)}, "
                f"against {format_size(summary.fp32_adamw_bytes)} for fp32 AdamW"
            )
        if summary.out:
            self.note(
                f"Saved the {'adapter' if summary.adapter else 'model'} and metrics.jsonl in {summary.out}"
            )
        if summary.out and summary.adapter and not summary.stopped:
            out = quote(summary.out)
            self.note(f"Try it:        potluck chat --model {out}")
            self.note(f"For llama.cpp: potluck convert {out} {quote(summary.out + '.gguf')}")
        if summary.sample is not None:
            self.note("Sample:\n" + "\n".join(f"  | {line}" for line in summary.sample.split("\n")))

    def _is_due(self) -> bool:
        return time.monotonic() - self._last_line > _QUIET

    def _speed(self) -> float:
        # The first step pays for compiling and allocating, so it counts only while it is alone.
        records = [record for _, record in self._recent]
        records = records[1:] or records
        return sum(record.count for record in records) / max(sum(record.duration for record in records), 1e-9)

    def _left(self) -> float:
        """Seconds to go, at the pace of recent steps with their evaluations and checkpoints."""
        (then, oldest), (now, newest) = self._recent[0], self._recent[-1]
        pace = (now - then) / (newest.step - oldest.step) if newest.step > oldest.step else newest.duration
        return pace * (newest.steps - newest.step)

    def _show(self, label: str, done: int, total: int | None, status: str) -> None:
        if self._live:
            row = Table.grid(padding=(0, 2))
            room = self._live.console.width - len(label) - len(status) - 5
            row.add_row(Text(label), ProgressBar(total, done, width=max(4, min(30, room))), Text(status))
            self._bar = [row]
            self._redraw()

    def _redraw(self, now: bool = False) -> None:
        if self._live:
            self._live.update(Group(*self._bar, *self._wait), refresh=now)


@contextmanager
def job_display(stream: TextIO | None = None) -> Iterator[JobDisplay]:
    """A display on `stream`, by default standard output. Meanwhile warnings print as one line each."""
    stream = stream or sys.stdout
    console = Console(file=stream, highlight=False)
    live = None
    if stream.isatty() and console.is_interactive:
        live = Live(Text(), console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    display = JobDisplay(stream, live)
    with warnings.catch_warnings():
        warner = display if live else JobDisplay(sys.stderr, None)
        warnings.showwarning = warner.warn
        if live is None:
            yield display
            return
        with waits_shown_by(display.waiting), live:
            yield display


def _steps(count: int) -> str:
    return f"{count:,} step" + "s" * (count != 1)


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
