"""What `verbose=` prints."""

import logging
import math
import sys
import time
from collections.abc import Sequence

from potluck.devices.sizes import format_size
from potluck.system.terminal import obeys_escapes
from potluck.training.records import DeviceSummary, StepRecord
from potluck.training.settings import whole_number


class Console:
    """A number prints every that many steps. True prints every few seconds, in place on a terminal."""

    def __init__(self, verbose: bool | int) -> None:
        self._on = bool(verbose)
        self._every = None if isinstance(verbose, bool) else whole_number("verbose", verbose, least=0)
        self._live = verbose is True and sys.stdout is not None and sys.stdout.isatty() and obeys_escapes(1)
        self._printed = -math.inf
        self._line_open = False

    def say(self, text: str) -> None:
        if self._on:
            print("\r\x1b[K" * self._line_open + text, flush=True)
            self._line_open = False

    def announce(self, text: str) -> None:
        """A choice that the caller must hear of. Without `verbose` it is logged."""
        if self._on:
            self.say(text)
        else:
            logging.getLogger(__name__).warning(text)

    def step(self, record: StepRecord) -> None:
        if not self._on:
            return
        now = time.monotonic()
        lasting = record.evaluation is not None or record.step == record.steps
        if self._every:
            due = record.step % self._every == 0
        else:
            due = now - self._printed >= (0.1 if self._live else 5.0)
        if not (due or lasting):
            return
        self._printed = now
        if self._live and not lasting:
            print(f"\r\x1b[K{describe_step(record)}", end="", flush=True)
            self._line_open = True
        else:
            self.say(describe_step(record))

    def summary(self, devices: Sequence[DeviceSummary]) -> None:
        for part in devices:
            self.say(
                f"{part.device}: {part.samples} samples, {part.computing:.2f} s computing, "
                f"{part.exchanging:.2f} s exchanging, {part.waiting:.2f} s waiting, "
                f"{format_size(part.optimizer_bytes)} of optimizer state"
            )
            if part.fallbacks:
                self.say(f"{part.device} lacks these, so they ran on the CPU: {', '.join(part.fallbacks)}")


def describe_step(record: StepRecord) -> str:
    text = f"step {record.step}/{record.steps}  loss {record.loss:.4f}  {record.seconds:.1f} s"
    if record.evaluation is not None:
        loss, losses = record.evaluation.loss, record.evaluation.metrics
        if str(loss) not in map(str, losses.values()):  # Else it is there under its set's name.
            losses = {"held-out loss": loss} | losses
        text += "".join(f"  {name} {value:.4f}" for name, value in losses.items())
    return text
